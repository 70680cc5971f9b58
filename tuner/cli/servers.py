"""A running server, as the user names it."""

import os
import urllib.parse

from tuner.engine.api import Api
from tuner.errors import InputError


def api_of(given: str, flag: str) -> Api:
    """From any of the forms that people paste."""
    try:
        parts = urllib.parse.urlsplit(given if "://" in given else f"http://{given}")
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and " " not in given
    except ValueError:
        usable = False
    if not usable:
        raise InputError(f"{flag}: not an HTTP address; write it like http://localhost:8000")
    if "@" in parts.netloc or parts.query:
        raise InputError(f"{flag}: leave out credentials and queries; put the server's key in VLLM_API_KEY")
    path = parts.path.rstrip("/")
    for route in ("/metrics", "/completions", "/chat", "/v1"):
        path = path.removesuffix(route)
    return Api(f"{parts.scheme}://{parts.netloc}{path}", _api_key())


def _api_key() -> str | None:
    for name in ("VLLM_API_KEY", "OPENAI_API_KEY"):
        if key := os.environ.get(name, "").strip():
            if not (key.isascii() and key.isprintable()):
                raise InputError(f"{name} has characters that a header cannot carry; set it to the key alone")
            return key
    return None
