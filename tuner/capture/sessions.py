"""Sample whole conversations, and keep the history that a Responses request only refers to."""

import hashlib
import json
from collections import OrderedDict
from typing import Any

from tuner.replay.replies import Json

_MAX_HISTORY_BYTES = 128 * 2**20


def is_drawn(key: bytes, share: float) -> bool:
    """Whether a key is in a sample. It gets the same answer in every process and on every machine."""
    return int.from_bytes(hashlib.sha256(key).digest()[:6]) / 2**48 < share


def opening(body: Json) -> bytes:
    """What the user wrote before the first answer, which every turn of a conversation repeats."""
    texts: list[str] = []
    for item in _items(body):
        if item.get("role") not in ("user", "system", "developer"):
            break
        # Agents change their system prompt and their cache marks from turn to turn.
        if item["role"] == "user":
            content = item.get("content")
            texts += [content] if isinstance(content, str) else [str(each.get("text")) for each in _dicts(content)]
    return "".join(texts).encode(errors="replace")


def _items(body: Json) -> list[Json]:
    given = body.get("messages", body.get("input"))
    return [{"role": "user", "content": given}] if isinstance(given, str) else _dicts(given)


def _dicts(value: Any) -> list[Json]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


class History:
    """The conversations of the latest Responses answers, by id. A replay's server has stored none of them."""

    def __init__(self) -> None:
        self._stored: OrderedDict[str, tuple[str, str | None]] = OrderedDict()
        self._size = 0

    def resolved(self, body: Json) -> tuple[Json, str | None] | None:
        """The request with its history in place of `previous_response_id`, and its session. None if that is unknown."""
        if (previous := str(body["previous_response_id"])) not in self._stored:
            return None
        items, session = self._stored[previous]
        rest = {key: value for key, value in body.items() if key != "previous_response_id"}
        return rest | {"input": [*json.loads(items), *_items(body)]}, session

    def add(self, id: str, body: Json, output: list[Json], session: str | None, continues: str) -> None:
        # vLLM carries over neither system messages nor reasoning.
        asked = [item for item in _items(body) if item.get("role") != "system"]
        items = json.dumps([*asked, *(_as_input(item) for item in output if item.get("type") != "reasoning")])
        if continues in self._stored:
            # Few answers are continued twice.
            self._stored.move_to_end(continues, last=False)
        self._size += len(items) - len(self._stored.pop(id, ("", ""))[0])
        self._stored[id] = items, session
        while self._size > _MAX_HISTORY_BYTES:
            self._size -= len(self._stored.popitem(last=False)[1][0])


def _as_input(item: Json) -> Json:
    if item.get("type") == "message":
        return {"role": "assistant", "content": "".join(each.get("text") or "" for each in _dicts(item.get("content")))}
    return {key: value for key, value in item.items() if value is not None}
