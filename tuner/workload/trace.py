"""Read the native trace: JSON Lines, one request to a line."""

import hashlib
import json
import math
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from tuner.errors import InputError, resembles, suggest
from tuner.study.textfile import read_lines
from tuner.workload.request import Request
from tuner.workload.spool import Spool

_KEYS = ("time", "body", "response", "session", "tags")
# As seconds this is the year 5138; as milliseconds, 1973.
_NOT_SECONDS = 1e11

Tags = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Trace:
    requests: list[Request]
    """In order of arrival."""
    bodies: Spool
    sha256: str
    notes: tuple[str, ...] = ()
    """What was dropped, assumed or selected on the way."""

    @property
    def timed(self) -> bool:
        return self.requests[0].time is not None


def read_trace(path: Path) -> Trace:
    requests: list[Request] = []
    bodies, digest = Spool(), hashlib.sha256()
    tag_sets: dict[Tags, Tags] = {}
    first_clock = None
    for number, line in enumerate(read_lines(path), start=1):
        if not (line := line.strip()):
            continue
        try:
            row = _row(line)
            body, tags = _body(row), _tags(row.get("tags"))
            clock, time = _time(row.get("time"))
            first_clock = first_clock or clock
            if clock != first_clock:
                raise ValueError(
                    f"`time` is {clock} here but {first_clock} on line {requests[0].line}; "
                    "write it the same way in every row"
                )
            response = row["response"] if isinstance(row.get("response"), dict) else {}
            text = response.get("text")
            request = Request(
                line=number,
                body=bodies.append(msgspec.json.encode(body)),
                chat="messages" in body,
                time=time,
                session=_session(row.get("session")),
                temperature=body.get("temperature"),
                tags=tag_sets.setdefault(tags, tags),
                answer=bodies.append(text.encode()) if isinstance(text, str) else None,
                prompt_tokens=response.get("prompt_tokens"),
                output_tokens=response.get("output_tokens"),
            )
        except ValueError as error:
            raise InputError(f"{path}, line {number}: {error}") from None
        requests.append(request)
        digest.update(line.encode() + b"\n")
    if not requests:
        raise InputError(f'{path}: the trace has no requests; add lines like {{"body": {{"messages": [...]}}}}')
    return Trace(_in_arrival_order(requests), bodies, digest.hexdigest())


def _row(line: str) -> dict[str, Any]:
    try:
        row = msgspec.json.decode(line)
    except RecursionError:
        raise ValueError("the JSON is nested too deeply; check that this line is a request") from None
    except msgspec.DecodeError as error:
        if line.startswith("version https://git-lfs"):
            raise ValueError("this is a Git LFS pointer, not the trace; run `git lfs pull`") from None
        if line.startswith("["):
            raise ValueError("this starts a JSON array; write one object on each line, as `jq -c '.[]'` does") from None
        raise ValueError(f"not valid JSON ({error}); put one whole JSON object on each line") from None
    if not isinstance(row, dict):
        raise ValueError("not a JSON object; a trace has one object on each line, with no array around them")
    # Other tools' extra keys are harmless, but a misspelt `time` or `session` would change the replay unseen.
    for key in row.keys() - _KEYS:
        if key.lower() == "timestamp" and "time" not in row:
            raise ValueError(f"unknown key `{key}`; did you mean `time`?")
        if resembles(key, [known for known in _KEYS if known not in row]):
            raise ValueError(f"unknown key `{key}`; {suggest(key, _KEYS)}")
    return row


def _body(row: dict[str, Any]) -> dict[str, Any]:
    body = row.get("body")
    if not isinstance(body, dict):
        problem = "is missing" if body is None else "is not a JSON object"
        raise ValueError(f'`body` {problem}; write the request as {{"body": {{"messages": [...]}}}}')
    if "messages" in body:
        messages = body["messages"]
        if not (isinstance(messages, list) and messages and all(_is_message(each) for each in messages)):
            raise ValueError('`body.messages` must be a non-empty list like [{"role": "user", "content": "..."}]')
    elif not (isinstance(body.get("prompt"), str | list) and body["prompt"]):
        raise ValueError("`body` has no text; give it `messages` (chat) or `prompt` (completions)")
    for key in ("temperature", "top_p", "max_tokens", "max_completion_tokens", "n"):
        if body.get(key) is not None and type(body[key]) not in (int, float):
            raise ValueError(f"`body.{key}` must be a number, without quotes")
    return body


def _is_message(message: object) -> bool:
    return isinstance(message, dict) and "role" in message


def _time(value: object) -> tuple[str, float | None]:
    """The kind of clock, which all rows must share, and the time in seconds."""
    if value is None:
        return "missing", None
    seconds = math.nan
    if isinstance(value, str | int | float) and not isinstance(value, bool):
        try:
            seconds = float(value)
        except (ValueError, OverflowError):
            if date := _date(str(value)):
                clock = "a date with a time zone" if date.tzinfo else "a date without a time zone"
                return clock, date.replace(tzinfo=date.tzinfo or UTC).timestamp()
    if not math.isfinite(seconds):
        raise ValueError(f"`time` is {json.dumps(value)[:40]}; give seconds or a date like 2026-03-01T12:00:00Z")
    if abs(seconds) >= _NOT_SECONDS:
        raise ValueError(f"`time` is {value}, which looks like milliseconds or finer; give seconds")
    return "a number", seconds


def _date(text: str) -> datetime | None:
    try:
        return datetime.fromisoformat(text.strip().upper())
    except ValueError:
        return None


def _session(value: object) -> str | None:
    if isinstance(value, dict | list):
        raise ValueError("`session` must be text or a number")
    return None if value in (None, "") else str(value)


def _tags(value: object) -> Tags:
    if value is None:
        return ()
    if not isinstance(value, dict) or any(isinstance(each, dict | list) for each in value.values()):
        raise ValueError('`tags` must be a flat object like {"task": "sql"}')
    return tuple((key, each if isinstance(each, str) else json.dumps(each)) for key, each in sorted(value.items()))


def _in_arrival_order(requests: list[Request]) -> list[Request]:
    if requests[0].time is not None:
        requests.sort(key=lambda request: request.time or 0.0)
        start = requests[0].time or 0.0
        for position, request in enumerate(requests):
            requests[position] = replace(request, time=round((request.time or 0.0) - start, 6))
    return requests
