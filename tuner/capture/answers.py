"""The text and the token counts of an answer, streamed or not."""

import json
from typing import Any

from tuner.replay.events import EventSplitter


def read_answer(data: bytes, request: dict[str, Any], broken: str | None) -> dict[str, Any]:
    """A row's `response`, and its tool calls' `arguments`. `broken` says why the HTTP response was cut, if it was."""
    answer = _Answer()
    streamed = not data.lstrip().startswith(b"{")
    events = EventSplitter().feed(data + (b"" if broken else b"\n\n")) if streamed else [data]
    done = False
    for event in events:
        if event.strip() == b"[DONE]":
            done = True
        elif event.strip():
            try:
                answer.add(json.loads(event.decode(errors="replace")))
            except (ValueError, TypeError, AttributeError, RecursionError):
                return {"error": broken or "the answer is not a completion"}
    if not (answer.error or answer.finished):
        answer.error = broken or "the answer is not a completion"
    # Many clients hang up as soon as they have the last token.
    if streamed and not (done or sum(answer.finished.values()) >= max(len(answer.finished), request.get("n") or 1)):
        answer.error = answer.error or broken or "the stream ended without a finish reason"
    if answer.error:
        return {"error": answer.error}
    return {"text": answer.text(_echo(request)), "arguments": answer.arguments} | answer.counts


def _echo(request: dict[str, Any]) -> str:
    """What vLLM puts before the answer. It was not generated, and would look like perfect acceptance."""
    if not request.get("echo"):
        return ""
    if "messages" not in request:
        first = prompt[0] if isinstance(prompt := request["prompt"], list) else prompt
        return first if isinstance(first, str) else ""
    last = request["messages"][-1]
    continued = last["role"] == "assistant" or request.get("add_generation_prompt") is False
    return content if continued and isinstance(content := last.get("content"), str) else ""


class _Answer:
    def __init__(self) -> None:
        self.error: str | None = None
        self.finished: dict[int, bool] = {}
        self._reasoning: list[str] = []
        self._content: list[str] = []
        self._calls: dict[int, tuple[list[str], list[str]]] = {}
        self._prompt_tokens: int | None = None
        self._total: int | None = None
        self._running: dict[int, int] = {}

    def add(self, chunk: dict[str, Any]) -> None:
        if chunk.get("error") or chunk.get("object") == "error":
            self.error = "the server sent an error"
        choices = chunk.get("choices") or []
        for choice in choices:
            index, reason = choice.get("index") or 0, choice.get("finish_reason")
            self.finished[index] = self.finished.get(index) or bool(reason)
            if reason in ("error", "abort"):
                self.error = f"the server ended the request with `{reason}`"
            if index == 0:
                self._add_output(choice)
        usage = chunk.get("usage") or {}
        if _is_count(tokens := usage.get("prompt_tokens")):
            self._prompt_tokens = tokens
        if _is_count(tokens := usage.get("completion_tokens")):
            # In mid-stream vLLM counts each choice apart.
            if len(choices) == 1:
                self._running[choices[0].get("index") or 0] = int(tokens or 0)
            else:
                self._total = tokens

    def _add_output(self, choice: dict[str, Any]) -> None:
        message = choice.get("delta") or choice.get("message") or {}
        self._reasoning.append(_text(message.get("reasoning") or message.get("reasoning_content")))
        self._content.append(_text(message.get("content") or message.get("refusal") or choice.get("text")))
        legacy = [{"function": message["function_call"]}] if message.get("function_call") else []
        for position, call in enumerate(message.get("tool_calls") or legacy):
            name, arguments = self._calls.setdefault(call.get("index", position), ([], []))
            function = call.get("function") or {}
            name.append(_text(function.get("name")))
            arguments.append(_text(function.get("arguments")))

    @property
    def arguments(self) -> list[str]:
        return ["".join(arguments) for _, arguments in self._calls.values()]

    def text(self, echo: str) -> str:
        """All that the first choice generated, in that order."""
        content = ["".join(self._content).removeprefix(echo)]
        parts = (self._reasoning, content, *(part for call in self._calls.values() for part in call))
        return "\n".join(filter(None, map("".join, parts)))

    @property
    def counts(self) -> dict[str, int]:
        output_tokens = sum(self._running.values()) if self._total is None and self._running else self._total
        counts = {"prompt_tokens": self._prompt_tokens, "output_tokens": output_tokens}
        return {key: count for key, count in counts.items() if count is not None}


def _text(value: object) -> str:
    if isinstance(value, list):
        return "".join(_text(part.get("text")) for part in value)
    return value if isinstance(value, str) else ""


def _is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**31
