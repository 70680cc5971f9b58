"""Find the credentials that a request carries, so that they can be masked wherever else they appear."""

import base64
import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qsl

_HEADER = re.compile(r"auth(?!or\b)|cookie|token\b|key\b|secret|passw|credential|signature|jwt|assertion", re.I)
# Narrower than for headers: `eos_token` and `prompt_cache_key` are not secrets.
_FIELD = re.compile(
    r"(?:(?:api|secret|private|access|subscription)[_-]?keys?|authorization|passw(?:or)?d|secret|cookie|credentials?"
    r"|(?:^|access|auth|api|refresh|session|id|hf|bearer|security)[_-]?token|^cache_salt)$",
    re.I,
)
_CONTENT = ("messages", "prompt", "tools", "functions", "response_format", "structured_outputs", "guided_json")


def is_credential_header(name: str) -> bool:
    return bool(_HEADER.search(name))


def is_credential_field(name: str) -> bool:
    return bool(_FIELD.search(name[-40:]))


def credentials_of(headers: list[tuple[str, str]], query: str, body: dict[str, Any], answered: list[str]) -> set[str]:
    """`answered` has the arguments of the tool calls in the answer."""
    found = {os.environ.get("VLLM_API_KEY", "")}
    for name, value in (*headers, *parse_qsl(query)):
        if name == "cookie":
            found.update(cookie.partition("=")[2].strip(' "') for cookie in value.split(";"))
        elif is_credential_header(name):
            found.update(_without_scheme(value))
    holders = [{key: each for key, each in body.items() if key not in _CONTENT}]
    for arguments in (*_arguments(body.get("messages")), *answered):
        with suppress(ValueError, RecursionError):
            holders.append(json.loads(arguments))
    for value in _in_fields(holders):
        found.update(_without_scheme(value))
    return found - {""}


def _arguments(value: Any) -> Iterator[str]:
    if isinstance(value, dict) and isinstance(value.get("arguments"), str):
        yield value["arguments"]
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _arguments(each)


def _without_scheme(value: str) -> Iterator[str]:
    scheme, _, rest = value.strip().partition(" ")
    yield rest.strip() if scheme.lower() in ("bearer", "basic", "token") and rest else value.strip()
    if scheme.lower() == "basic":
        with suppress(ValueError):
            yield base64.b64decode(rest).decode().partition(":")[2]


def _in_fields(value: Any, name: str = "") -> Iterator[str]:
    if isinstance(value, dict):
        for key, each in value.items():
            # A schema only describes its `password`.
            if key != "properties":
                yield from _in_fields(each, name if is_credential_field(name) else key)
    elif isinstance(value, list):
        for each in value:
            yield from _in_fields(each, name)
    elif isinstance(value, str) and is_credential_field(name):
        yield value
