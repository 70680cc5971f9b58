"""Tell which requests are the turns of one conversation, where the trace names no session.

A request continues an earlier one if it holds that one's messages, an answer, and more. Only the opening and the latest
messages are compared, since agents rewrite their system prompt, their cache marks and old tool results on every turn.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

Message = dict[str, Any]

COLUMNS = ("turn", "previous_turn", "previous_call", "call")
"""Hashes, valid within one process: of a request, of the one that it continues, and of the call that answered each."""
_UNIQUE_ID = 9


def turn_keys(messages: list[Message]) -> tuple[int, int, int]:
    """The first three of `COLUMNS`. The last two of those are 0 for a first turn."""
    if len(messages) == 1 and type(content := messages[0].get("content")) is str:
        return hash(content), 0, 0
    opening, answers, answer = list[str](), 0, list[Message]()
    latest = before = call = None
    for message in messages:
        if (role := message["role"]) == "assistant":
            answer.append(message)
        elif answer:
            answers, before, latest, call, answer = answers + 1, latest, message, answer, []
        elif role == "user" and not answers:
            opening.append(_text(message))
    begins = hash("".join(opening))
    if not call:
        return begins, 0, 0
    previous = _key(begins, answers - 1, before) if before else begins
    return _key(begins, answers, latest or {}), previous, next(filter(None, map(call_key, call)), 0)


def call_key(answer: Message | None) -> int:
    calls = answer.get("tool_calls") if answer else None
    return hash(str(calls[0].get("id") or "")) if type(calls) is list and calls and type(calls[0]) is dict else 0


def _key(begins: int, answers: int, reply: Message) -> int:
    if not (call := str(reply.get("tool_call_id") or "")):
        return hash((begins, answers, _text(reply)))
    # An agent may drop its oldest turns, so a call is counted only where its id, such as `call_0`, may repeat.
    return hash((begins, answers * (len(call) < _UNIQUE_ID), call))


def _text(message: Message) -> str:
    if type(content := message.get("content")) is list:
        return "".join(str(part.get("text") or part.get("image_url")) for part in content if type(part) is dict)
    return str(content or "")


def first_turns(rows: Iterable[tuple[int, int, int, int, int]]) -> dict[int, int]:
    """For each request of a conversation with several turns, its first one. A row is a number and its `COLUMNS`.

    Rows come in order of arrival. Each is continued once, so that branches and shared examples stay side by side.
    """
    waiting: defaultdict[int, dict[object, int]] = defaultdict(dict)
    firsts: dict[int, int] = {}
    for row, turn, previous_turn, previous_call, call in rows:
        if previous_turn and (equal := waiting.get(previous_turn)):
            # Equal tasks that run side by side differ in the id of their tool call. Without one, take the latest.
            before = equal.pop(previous_call) if previous_call in equal else equal.popitem()[1]
            firsts[row] = firsts.setdefault(before, before)
        waiting[turn][call if call and call not in waiting[turn] else (row,)] = row
    return firsts
