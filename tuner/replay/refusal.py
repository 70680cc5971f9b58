"""Classify a server's error, and word it without the prompt that it may quote."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec

from tuner.study.timing import Outcome

_TOO_LONG = re.compile(
    r"maximum context length|max_model_len|maximum model length|context length is only|max_tokens must be at least 1"
)
# Validation errors echo the request under `input`; token ids and escaped text would not be found in it.
_ECHO = re.compile(r"""['"]input['"]:|input_value=|\[\d+, ?\d+|\\[ux][0-9a-f]{2}""")
_QUOTE_CHARACTERS = 16
_STRIDE = 8
_MAX_CHARACTERS = 240


def error_in(response: bytes) -> Any:
    """The error object in the body of a response that is not a stream."""
    try:
        document = msgspec.json.decode(response)
    except (ValueError, RecursionError):
        return response.decode(errors="replace")
    return document.get("error", document) if isinstance(document, dict) else document


def classify(error: Any, status: int | None, body: dict[str, Any]) -> tuple[Outcome, str]:
    """`status` is None for an error inside a stream, which may carry a code of its own."""
    if isinstance(error, dict):
        status = status or (error["code"] if isinstance(error.get("code"), int) else None)
        error = error.get("message") or error.get("detail") or "no message"
    message = " ".join(str(error).split())
    outcome: Outcome = "error"
    if status and 400 <= status < 500 and status not in (408, 429):
        outcome = "too_long" if _TOO_LONG.search(message[:_MAX_CHARACTERS]) else "refused"
    # An overlong prompt is slow to search, and every other stream would wait for that.
    message = "too long for the model's context" if outcome == "too_long" else _before_any_quote(message, body)
    return outcome, f"HTTP {status}: {message}" if status else message


def _before_any_quote(message: str, body: dict[str, Any]) -> str:
    kept = _ECHO.split(message[:_MAX_CHARACTERS])[0]
    text = " ".join(" ".join(_texts({key: value for key, value in body.items() if key != "model"})).split())
    for start in range(0, len(kept) - _QUOTE_CHARACTERS + 1, _STRIDE):
        if kept[start : start + _QUOTE_CHARACTERS] in text:
            kept = kept[: max(0, start - _STRIDE + 1)]
            break
    return kept if kept == message else f"{kept.rstrip()} [...]"


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _texts(each)
