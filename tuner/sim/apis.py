"""vLLM's three APIs. A Responses or Messages request becomes a chat request, and its answer is translated back."""

import json
import os
import secrets
from abc import ABC, abstractmethod
from typing import Any

import msgspec

from tuner.sim.calls import ApiError
from tuner.sim.replies import Json

_SHARED = ("model", "temperature", "cache_salt", "stream")
_USAGE = {"include_usage": True, "continuous_usage_stats": True}
_ERROR_TYPES = {400: "invalid_request_error", 404: "not_found_error", 500: "api_error"}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class Chat:
    """How one request and its answer are written. Chat and completions need no translation."""

    def __init__(self, document: Any) -> None:
        self._document = document

    def request(self) -> Any:
        return self._document

    def whole(self, completion: Json) -> Json:
        return completion

    def start(self) -> bytes:
        """What is sent before the engine has a token."""
        return b""

    def events(self, chunks: list[Json]) -> bytes:
        return b"".join(b"data: %b\n\n" % msgspec.json.encode(chunk) for chunk in chunks)

    def end(self, chunks: list[Json]) -> bytes:
        return self.events(chunks) + b"data: [DONE]\n\n"

    def refusal(self, error: ApiError) -> Json:
        return error.body

    def failure(self, error: ApiError) -> bytes:
        """What ends a stream that has failed."""
        return self.end([error.body])


class _Translated(Chat, ABC):
    """An answer in parts, each of which is opened, extended and closed by events that count no tokens."""

    def __init__(self, document: Any) -> None:
        super().__init__(document)
        self._parts: list[Json] = []
        self._finish_reason = ""
        self._usage: Json = {}

    def request(self) -> Json:
        try:
            shared = {key: self._document[key] for key in _SHARED if key in self._document}
            return shared | self._chat() | ({"stream_options": _USAGE} if shared.get("stream") else {})
        except (LookupError, TypeError, AttributeError) as error:
            raise ApiError(400, f"Field required or of the wrong type: {error}") from None

    def whole(self, completion: Json) -> Json:
        self.events([completion | {"choices": [each | {"delta": each["message"]} for each in completion["choices"]]}])
        return self._answer()

    def events(self, chunks: list[Json]) -> bytes:
        events = []
        for chunk in chunks:
            self._usage = chunk.get("usage") or self._usage
            for choice in chunk["choices"]:
                delta, self._finish_reason = choice["delta"], choice["finish_reason"]
                functions = [call["function"] for call in delta.get("tool_calls", ())]
                pieces = [(kind, None, delta.get(kind)) for kind in ("reasoning", "content")]
                pieces += [("call", each["name"], each["arguments"]) for each in functions]
                for kind, name, text in (each for each in pieces if each[2]):
                    if not self._parts or self._parts[-1]["kind"] != kind:
                        events += self._closed() if self._parts else []
                        self._parts.append({"kind": kind, "name": name, "text": "", "id": secrets.token_hex(8)})
                        events += self._opened()
                    self._parts[-1]["text"] += text
                    events.append(self._extended(text))
        return _named(events)

    def end(self, chunks: list[Json]) -> bytes:
        return self.events(chunks) + _named([*(self._closed() if self._parts else []), *self._ended()])

    def _counts(self) -> Json:
        names = {"input_tokens": "prompt_tokens", "output_tokens": "completion_tokens"}
        return {name: self._usage[chats] for name, chats in names.items() if chats in self._usage}

    @abstractmethod
    def _chat(self) -> Json: ...

    @abstractmethod
    def _answer(self) -> Json: ...

    @abstractmethod
    def _opened(self) -> list[Json]: ...

    @abstractmethod
    def _extended(self, text: str) -> Json: ...

    @abstractmethod
    def _closed(self) -> list[Json]: ...

    @abstractmethod
    def _ended(self) -> list[Json]: ...


class Messages(_Translated):
    """Anthropic's API, at /v1/messages."""

    def __init__(self, document: Any) -> None:
        super().__init__(document)
        self._id = f"chatcmpl-{secrets.token_hex(8)}"

    def events(self, chunks: list[Json]) -> bytes:
        opening = []
        if chunks and chunks[0]["choices"] and "role" in chunks[0]["choices"][0]["delta"]:
            self._usage = chunks[0].get("usage") or {}
            opening = [{"type": "message_start", "message": self._answer()}]
        return _named(opening) + super().events(chunks)

    def refusal(self, error: ApiError) -> Json:
        return {"type": "error", "error": {"type": _ERROR_TYPES[error.status], "message": str(error)}}

    def failure(self, error: ApiError) -> bytes:
        return _named([self.refusal(error)])

    def _chat(self) -> Json:
        body = self._document
        system = [{"role": "system", "content": body["system"]}] if body.get("system") else []
        turns = [{"role": each["role"], "content": _flat(each["content"])} for each in body["messages"]]
        choice, form = body.get("tool_choice") or {}, (body.get("output_config") or {}).get("format")
        return {
            "model": body["model"],
            "messages": system + turns,
            "max_tokens": body["max_tokens"],
            "tools": [{"function": each | {"parameters": each["input_schema"]}} for each in body.get("tools") or []],
            "tool_choice": {"function": choice} if "name" in choice else choice.get("type"),
            "response_format": form and {"type": "json_schema", "json_schema": form},
        }

    def _block(self, part: Json) -> Json:
        if part["kind"] == "call":
            arguments = json.loads(part["text"] or "{}")
            return {"type": "tool_use", "id": f"chatcmpl-tool-{part['id']}", "name": part["name"], "input": arguments}
        if part["kind"] == "reasoning":
            return {"type": "thinking", "thinking": part["text"], "signature": part["id"]}
        return {"type": "text", "text": part["text"]}

    def _answer(self) -> Json:
        head = {"id": self._id, "type": "message", "role": "assistant", "model": self._document["model"]}
        ending = {"stop_reason": _STOP_REASONS.get(self._finish_reason), "usage": self._counts()}
        return head | {"content": list(map(self._block, self._parts))} | ending

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"content_block_{kind}", "index": len(self._parts) - 1, **fields}

    def _opened(self) -> list[Json]:
        return [self._event("start", content_block=self._block(self._parts[-1]))]

    def _extended(self, text: str) -> Json:
        kind = {"call": "input_json", "reasoning": "thinking", "content": "text"}[self._parts[-1]["kind"]]
        return self._event("delta", delta={"type": f"{kind}_delta", kind.replace("input", "partial"): text})

    def _closed(self) -> list[Json]:
        return [self._event("stop")]

    def _ended(self) -> list[Json]:
        delta = {"stop_reason": _STOP_REASONS[self._finish_reason], "stop_sequence": None}
        return [{"type": "message_delta", "delta": delta, "usage": self._counts()}, {"type": "message_stop"}]


class Responses(_Translated):
    """OpenAI's API, at /v1/responses. `stored` has the conversation that each stored answer ends."""

    def __init__(self, document: Any, stored: dict[str, list[Json]]) -> None:
        super().__init__(document)
        self._id, self._stored = f"resp_{secrets.token_hex(8)}", stored
        self._turns: list[Json] = []

    def start(self) -> bytes:
        return _named([{"type": f"response.{each}", "response": self._answer()} for each in ("created", "in_progress")])

    def failure(self, error: ApiError) -> bytes:
        """vLLM breaks the stream off."""
        return b""

    def _chat(self) -> Json:
        body = self._document
        if (previous := body.get("previous_response_id")) and previous not in self._stored:
            raise ApiError(404, f"Response with id '{previous}' not found.", "response_id")
        items = [{"role": "user", "content": body["input"]}] if isinstance(body["input"], str) else body["input"]
        self._turns = self._stored.get(previous, []) + list(map(_turn, items))
        system = [{"role": "system", "content": body["instructions"]}] if body.get("instructions") else []
        choice, form = body.get("tool_choice"), (body.get("text") or {}).get("format")
        return {
            "messages": system + self._turns,
            "max_tokens": body.get("max_output_tokens"),
            "ignore_eos": body.get("ignore_eos", False),
            "tools": [{"function": each} for each in body.get("tools") or [] if each["type"] == "function"],
            "tool_choice": {"function": choice} if isinstance(choice, dict) else choice,
            "response_format": form and {"type": form["type"], "json_schema": form},
        }

    def _item(self, part: Json) -> Json:
        if part["kind"] == "call":
            call = {"call_id": f"chatcmpl-tool-{part['id']}", "name": part["name"], "arguments": part["text"]}
            return {"type": "function_call", "id": f"fc_{part['id']}", "status": "completed"} | call
        if part["kind"] == "reasoning":
            content = [{"type": "reasoning_text", "text": part["text"]}]
            return {"type": "reasoning", "id": f"rs_{part['id']}", "summary": [], "content": content}
        content = [{"type": "output_text", "text": part["text"], "annotations": []}]
        head = {"type": "message", "id": f"msg_{part['id']}", "role": "assistant", "status": "completed"}
        return head | {"content": content}

    def _answer(self) -> Json:
        status = {"": "in_progress", "length": "incomplete"}.get(self._finish_reason, "completed")
        output = list(map(self._item, self._parts))
        if output and self._document.get("store", True) and os.environ.get("VLLM_ENABLE_RESPONSES_API_STORE") == "1":
            self._stored[self._id] = self._turns + [_turn(item) for item in output if item["type"] == "message"]
        usage = self._counts() or None
        return {"id": self._id, "object": "response", "status": status, "output": output, "usage": usage}

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "output_index": len(self._parts) - 1, **fields}

    def _opened(self) -> list[Json]:
        return [self._event("output_item.added", item=self._item(self._parts[-1]))]

    def _extended(self, text: str) -> Json:
        kinds = {"call": "function_call_arguments", "reasoning": "reasoning_text", "content": "output_text"}
        part = self._parts[-1]
        return self._event(f"{kinds[part['kind']]}.delta", item_id=self._item(part)["id"], content_index=0, delta=text)

    def _closed(self) -> list[Json]:
        return [self._event("output_item.done", item=self._item(self._parts[-1]))]

    def _ended(self) -> list[Json]:
        answer = self._answer()
        return [{"type": f"response.{answer['status']}", "response": answer}]


def _turn(item: Json) -> Json:
    role = item.get("role") or ("tool" if "output" in item else "assistant")
    return {"role": role, "content": _flat(item.get("content") or item.get("output"))}


def _flat(content: Any) -> str:
    """The text of content blocks, with that of the tool results among them."""
    if isinstance(content, list):
        return "\n".join(filter(None, (_flat(each.get("text") or each.get("content")) for each in content)))
    return content or ""


def _named(events: list[Json]) -> bytes:
    return b"".join(b"event: %b\ndata: %b\n\n" % (each["type"].encode(), msgspec.json.encode(each)) for each in events)
