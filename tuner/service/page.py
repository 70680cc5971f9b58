"""The OpenAPI document as a page. FastAPI's own page would load scripts from a public CDN."""

from typing import Any

import jinja2

_PAGE = jinja2.Environment(autoescape=True, trim_blocks=True).from_string("""\
<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<title>{{ info.title }} API</title>
<style>
  :root { color-scheme: light dark }
  body { font: 16px/1.5 system-ui, sans-serif; max-width: 50rem; margin: 2rem auto; padding: 0 1rem }
  h2 { font: bold 1.05rem monospace; border-top: 1px solid #8886; margin-top: 2rem; padding-top: 1rem }
  th { font-family: monospace; padding-right: 1rem; text-align: left; vertical-align: top }
</style>
<h1>{{ info.title }} {{ info.version }}</h1>
<p>{{ info.description }} For programs: <a href="openapi.json">openapi.json</a>.</p>
{% for path, methods in paths.items() %}
{% for method, route in methods.items() %}
<h2>{{ method | upper }} {{ path }}</h2>
<p>{{ route.description }}{{ "" if route.security else " It needs no token." }}</p>
<table>
{% for each in route.parameters if each.in == "query" %}
<tr><th>?{{ each.name }}<td>{{ each.description }}
{% endfor %}
{% for body in route.get("requestBody", {}).get("content", {}).values() %}
{% for name, part in body.schema.properties.items() %}
<tr><th>{{ name }}<td>{{ part.description }}
{% endfor %}
{% endfor %}
{% for status, response in route.responses.items() %}
<tr><th>{{ status }}<td>{{ response.description }}
{% endfor %}
</table>
{% endfor %}
{% endfor %}
</html>
""")


def openapi_page(document: dict[str, Any]) -> str:
    return _PAGE.render(document)
