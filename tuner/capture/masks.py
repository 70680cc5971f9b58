"""Replace private values with masks. A value always gets the same mask, so that repetition survives."""

import hmac
import json
import re
from typing import Any, Literal

from tuner.capture.credentials import is_credential_field
from tuner.capture.patterns import CREDENTIALS, OPTIONAL, Pattern

# To replace a placeholder key such as EMPTY inside a prompt would garble it and hide nothing.
_SHORTEST_CREDENTIAL = 8
# An id this long could be a login token.
_LONG_ID = 20

Place = Literal["request", "schema", "data"]
"""In `data`, names mean nothing to the server, and may be as private as values."""
_SCHEMAS = ("parameters", "schema", "json", "guided_json", "structural_tag")
_DATA = ("arguments", "metadata", "documents", "chat_template_kwargs")
_BINARY = ("input_audio", "prompt_embeds", "image_embeds", "audio_embeds")
_KEYWORDS = {
    "request": ("role", "type", "model", "tool_choice", "reasoning_effort", "detail", "format"),
    # The last three repeat a schema's own keys, which stay as they are.
    "schema": ("type", "format", "$schema", "$ref", "required", "propertyName"),
    "data": (),
}
_MEDIA = re.compile(r"data:[\w.+/;=-]{0,100};base64,[A-Za-z0-9+/=\r\n]*")


class Masker:
    def __init__(self, secret: bytes, masks: tuple[str, ...], patterns: tuple[str, ...], credentials: set[str]) -> None:
        self._secret, self._credentials = secret, credentials
        self._literals = [each for each in credentials if len(each) >= _SHORTEST_CREDENTIAL]
        self._patterns = [
            *(("key", pattern) for pattern in CREDENTIALS),
            *((kind, pattern) for kind in OPTIONAL if kind in masks for pattern in OPTIONAL[kind]),
            *(("masked", Pattern(pattern)) for pattern in patterns),
        ]

    def mask(self, kind: str, value: str) -> str:
        # Keyed, because a plain hash of a phone number is undone by trying them all.
        digest = hmac.digest(self._secret, value.encode(errors="replace"), "sha256").hex()
        return f"<{kind}:{digest[: 16 if kind == 'id' else 8]}>"

    def identifier(self, value: str) -> str:
        """A session id: as it is, if it is plainly harmless."""
        harmless = len(value) < _LONG_ID and value not in self._credentials and self.text(value) == value
        return value if harmless else self.mask("id", value)

    def text(self, text: str) -> str:
        # All patterns look at the original, so that none matches inside another's mask.
        spans = [(*span, kind) for kind, pattern in self._patterns for span in pattern.spans(text)]
        for literal in self._literals:
            end = 0
            while (start := text.find(literal, end)) >= 0:
                spans.append((start, end := start + len(literal), "key"))
        pieces, done = [], 0
        for start, end, kind in sorted(spans, key=lambda span: (span[0], -span[1])):
            if end > (start := max(start, done)):
                pieces += [text[done:start], self.mask(kind, text[start:end])]
                done = end
        return "".join([*pieces, text[done:]])

    def body(self, value: Any, name: str = "", place: Place = "request") -> Any:
        """A request that the server still accepts."""
        if place == "request":
            if name in _BINARY:
                return value
            place = "schema" if name in _SCHEMAS else "data" if name in _DATA else place
            if place != "request" and isinstance(value, str):
                return self._embedded(value, place)
        # A schema only describes its `password`.
        secret = is_credential_field(name) and (place != "schema" or isinstance(value, str))
        if isinstance(value, dict):
            return {
                self.text(key) if place == "data" else key: self.body(each, name if secret else key, place)
                for key, each in value.items()
            }
        if isinstance(value, list):
            return [self.body(each, name, place) for each in value]
        if place == "data" and type(value) is int:
            masked = self.body(str(value), name, place)
            return value if masked == str(value) else masked
        if not (isinstance(value, str) and value):
            return value
        if secret:
            return self.mask("key", value)
        if name == "session_id":
            return self.identifier(value)
        if (name in _KEYWORDS[place] and value not in self._literals) or _MEDIA.fullmatch(value):
            return value
        return self.text(value)

    def _embedded(self, text: str, place: Place) -> str:
        """JSON in a string, which vLLM parses: a tool call's arguments, or a schema."""
        try:
            parsed = json.loads(text)
            masked = self.body(parsed, place=place)
        except (ValueError, RecursionError):
            return self.text(text)
        return text if masked == parsed else json.dumps(masked, ensure_ascii=False)
