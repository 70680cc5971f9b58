"""Values in a form that both SQLite and PostgreSQL take."""

import json
import re
from typing import Any

import msgspec
import sqlalchemy as sa

_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_STRING_OR_CONSTANT = re.compile(r'"(?:[^"\\]|\\.)*"|Infinity|NaN')
# PostgreSQL takes only strict JSON. This number is too large for a float, so it reads back as infinity.
_STRICT = {"Infinity": "1e999", "NaN": "null"}


class StorableText(sa.TypeDecorator[str]):
    """An engine's messages may hold NUL characters and lone surrogates, which would fail the whole trial's write."""

    impl = sa.Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: sa.Dialect) -> str | None:
        return value and _NOT_TEXT.sub("\ufffd", value)


def write_json(value: Any) -> str:
    try:
        return json.dumps(value, allow_nan=False)
    except ValueError:
        return _STRING_OR_CONSTANT.sub(lambda found: _STRICT.get(found[0], found[0]), json.dumps(value))


def read_json(text: str | bytes) -> Any:
    """msgspec is faster, but refuses NaN, infinities and lone surrogates."""
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError:
        return json.loads(text)
