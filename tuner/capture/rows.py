"""Turn the bytes of a request and its answer, streamed or not, into a row of the native trace."""

import json
import zlib
from collections.abc import Iterator
from typing import Any

from tuner.capture.exchange import MAX_REQUEST_BYTES, MAX_RESPONSE_BYTES, RESPONSES, Exchange, Headers, Skipped, header
from tuner.capture.masks import Masker, credentials_of, is_credential_header
from tuner.capture.sessions import History, is_drawn, opening
from tuner.capture.settings import Settings
from tuner.replay.events import EventSplitter
from tuner.replay.replies import ODD_EVENTS, Part, Reply, is_count

_TAG_PREFIX = "x-tag-"
_NUMBERS = ("temperature", "top_p", "max_tokens", "max_completion_tokens", "max_output_tokens", "n")
_MAX_LINE_BYTES = 60 * 2**20
_MAX_DEPTH = 60
_MAX_NUMBER = 1e15


class Rows:
    """Builds masked rows. `secret` is the key of the masks."""

    def __init__(self, settings: Settings, secret: bytes) -> None:
        self._settings, self._secret = settings, secret
        self._history = History()

    def build(self, exchange: Exchange) -> dict[str, Any]:
        settings = self._settings
        body, session = _body(exchange), None
        if (settings.masks or settings.patterns) and _has_token_ids(body):
            raise Skipped("token_ids")
        if continues := exchange.route == RESPONSES and body.get("previous_response_id"):
            if not (resolved := self._history.resolved(body)):
                raise Skipped("not_sampled" if exchange.undrawn else "no_history")
            body, session = resolved
        elif exchange.undrawn and not is_drawn(opening(body), settings.sample):
            raise Skipped("not_sampled")
        if exchange.route == RESPONSES and body.get("conversation"):
            raise Skipped("no_history")
        headers = [(name.decode("latin-1"), value.decode(errors="replace")) for name, value in exchange.headers]
        reply = Reply() if exchange.route else None
        response = _response(exchange, body, reply)
        calls = response.get("message", {}).get("tool_calls", [])
        arguments = [call["function"]["arguments"] for call in calls]
        credentials = credentials_of(headers, exchange.query.decode("latin-1"), body, arguments)
        masker = Masker(self._secret, settings.masks, settings.patterns, credentials)
        session = self._session(headers, body, masker) or session
        if reply and reply.id and "text" in response and exchange.route == RESPONSES and body.get("store") is not False:
            self._history.add(reply.id, body, reply.items, session, str(continues or ""))
        row = {
            "time": exchange.time,
            **({"route": exchange.route} if exchange.route else {}),
            "body": masker.body(body),
        }
        if "text" in response:
            response["text"] = masker.text(response["text"])
        if "message" in response:
            response["message"] = masker.body({"messages": [response["message"]]})["messages"][0]
        if exchange.duration_s is not None and not (reply and reply.in_background):
            response["duration_s"] = exchange.duration_s
        if response:
            row["response"] = response
        if session:
            row["session"] = session
        if tags := self._tags(headers, masker):
            row["tags"] = tags
        return row

    def _session(self, headers: list[tuple[str, str]], body: dict[str, Any], masker: Masker) -> str | None:
        name = self._settings.session_header
        if given := next((value for key, value in headers if key == name), None):
            return masker.mask("id", given) if is_credential_header(name) else masker.identifier(given)
        for holder in (body, body.get("vllm_xargs"), body.get("metadata")):
            if isinstance(holder, dict) and type(found := holder.get("session_id")) in (str, int) and found != "":
                return masker.identifier(str(found))
        return None

    def _tags(self, headers: list[tuple[str, str]], masker: Masker) -> dict[str, str]:
        tags: dict[str, str] = {}
        for name, value in headers:
            tag = self._settings.tag_headers.get(name) or (name.startswith(_TAG_PREFIX) and name[len(_TAG_PREFIX) :])
            if tag and value:
                tags.setdefault(tag, masker.mask("key", value) if is_credential_header(name) else masker.text(value))
        return tags


def encode(row: dict[str, Any]) -> bytes:
    try:
        text = json.dumps(row, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except ValueError:
        raise Skipped("not_a_request") from None
    # Some readers end a line at these.
    for character in "\x85\u2028\u2029":
        text = text.replace(character, f"\\u{ord(character):04x}")
    # Half a surrogate pair is not UTF-8.
    line = text.encode(errors="replace") + b"\n"
    if len(line) > _MAX_LINE_BYTES:
        raise Skipped("too_large")
    return line


def _body(exchange: Exchange) -> dict[str, Any]:
    """The request, if a trace can hold it: one bad row would keep the whole file from being read."""
    try:
        body = json.loads(_decompressed(exchange.request, exchange.headers, MAX_REQUEST_BYTES) or b"")
        if not isinstance(body, dict) or not _has_prompt(body, exchange.route) or _depth(body) > _MAX_DEPTH:
            raise ValueError
        for key in _NUMBERS:
            # vLLM takes "0.7" for 0.7.
            if body.get(key) is not None and type(body[key]) not in (int, float):
                number = float(body[key])
                body[key] = int(number) if number.is_integer() else number
            if abs(body.get(key) or 0) > _MAX_NUMBER:
                raise ValueError
    except (ValueError, TypeError, RecursionError):
        raise Skipped("not_a_request") from None
    return body


def _has_prompt(body: dict[str, Any], route: str | None) -> bool:
    if route == RESPONSES:
        given = body.get("input")
        is_input = isinstance(given, str) or (isinstance(given, list) and all(isinstance(each, dict) for each in given))
        return is_input and bool(given or body.get("previous_response_id"))
    if "messages" not in body:
        return not route and isinstance(body.get("prompt"), str | list) and bool(body["prompt"])
    messages = body["messages"]
    return bool(messages) and all(isinstance(each, dict) and isinstance(each.get("role"), str) for each in messages)


def _depth(body: dict[str, Any]) -> int:
    depth, level = 0, list[Any]([body])
    while level:
        children = (each.values() if isinstance(each, dict) else each for each in level)
        depth, level = depth + 1, [child for each in children for child in each if isinstance(child, dict | list)]
    return depth


def _has_token_ids(body: dict[str, Any]) -> bool:
    return isinstance(prompt := body.get("prompt"), list) and not all(isinstance(each, str) for each in prompt)


def _response(exchange: Exchange, body: dict[str, Any], reply: Reply | None) -> dict[str, Any]:
    """A row's `response`, not yet masked. `reply` takes in an answer of the Responses or the Messages API."""
    # The server's own message is left out: it may quote the request.
    if exchange.status >= 300:
        return {"error": f"HTTP {exchange.status}"}
    data = _decompressed(exchange.response, exchange.response_headers, MAX_RESPONSE_BYTES)
    if data is None:
        return {"error": exchange.error} if exchange.error else {}
    streamed = not data.lstrip().startswith(b"{")
    events = EventSplitter().feed(data + (b"" if exchange.error else b"\n\n")) if streamed else [data]
    try:
        if reply:
            return _read_reply(events, reply, exchange.error)
        return _read_answer(events, body, exchange.error, streamed=streamed)
    except ODD_EVENTS:
        return {"error": exchange.error or "the answer is not a completion"}


def _decompressed(data: bytearray, headers: Headers, limit: int) -> bytes | None:
    """None if the encoding is one that the standard library lacks, or the data is damaged."""
    encoding = header(headers, b"content-encoding").strip().lower()
    if encoding in (b"", b"identity"):
        return bytes(data)
    # With a gzip or zlib header, or as the bare stream that some servers call deflate.
    for window in (32 + zlib.MAX_WBITS, -zlib.MAX_WBITS) if encoding in (b"gzip", b"x-gzip", b"deflate") else ():
        try:
            plain = zlib.decompressobj(window).decompress(data, limit + 1)
        except zlib.error:
            continue
        if len(plain) > limit:
            raise Skipped("too_large")
        return plain
    return None


def _documents(events: list[bytes]) -> Iterator[Any]:
    return (json.loads(event.decode(errors="replace")) for event in events if event.strip() not in (b"", b"[DONE]"))


def _read_reply(events: list[bytes], reply: Reply, broken: str | None) -> dict[str, Any]:
    for document in _documents(events):
        reply.add(document)
    if reply.error:
        return {"error": "the server sent an error"}
    if not reply.finish_reason:
        return {} if reply.in_background else {"error": broken or "the answer has no finish reason"}
    answered = _answered(reply.text("reasoning"), reply.text("content"), reply.calls)
    return answered | _counts(reply.prompt_tokens, reply.output_tokens)


def _answered(reasoning: str, content: str, calls: list[Part]) -> dict[str, Any]:
    """An answer as `text`, and also as a chat `message` where it is more than content."""
    text = "\n".join(filter(None, (reasoning, content, *(each for call in calls for each in (call.name, call.text)))))
    if not (reasoning or calls):
        return {"text": text}
    functions = [{"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.text}} for c in calls]
    extra = {key: value for key, value in (("reasoning", reasoning), ("tool_calls", functions)) if value}
    return {"text": text, "message": {"role": "assistant", "content": content} | extra}


def _counts(prompt_tokens: int | None, output_tokens: int | None) -> dict[str, int]:
    counts = {"prompt_tokens": prompt_tokens, "output_tokens": output_tokens}
    return {key: count for key, count in counts.items() if count is not None}


def _read_answer(events: list[bytes], request: dict[str, Any], broken: str | None, *, streamed: bool) -> dict[str, Any]:
    """`broken` says why the HTTP response was cut, if it was."""
    answer = _Answer()
    for document in _documents(events):
        answer.add(document)
    done = any(event.strip() == b"[DONE]" for event in events)
    if not (answer.error or answer.finished):
        answer.error = broken or "the answer is not a completion"
    # Many clients hang up as soon as they have the last token.
    if streamed and not (done or sum(answer.finished.values()) >= max(len(answer.finished), request.get("n") or 1)):
        answer.error = answer.error or broken or "the stream ended without a finish reason"
    if answer.error:
        return {"error": answer.error}
    return answer.response(_echo(request))


def _echo(request: dict[str, Any]) -> str:
    """The prompt that `echo` puts before the answer. It was not generated, and would look like perfect acceptance."""
    if not request.get("echo"):
        return ""
    if "messages" not in request:
        first = prompt[0] if isinstance(prompt := request["prompt"], list) else prompt
        return first if isinstance(first, str) else ""
    last = request["messages"][-1]
    continued = last["role"] == "assistant" or request.get("add_generation_prompt") is False
    return content if continued and isinstance(content := last.get("content"), str) else ""


class _Answer:
    """Collects the text and the token counts of an answer from its chunks."""

    def __init__(self) -> None:
        self.error: str | None = None
        self.finished: dict[int, bool] = {}
        self._reasoning: list[str] = []
        self._content: list[str] = []
        self._calls: dict[int, Part] = {}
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
        if is_count(tokens := usage.get("prompt_tokens")):
            self._prompt_tokens = tokens
        if is_count(tokens := usage.get("completion_tokens")):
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
            part = self._calls.setdefault(call.get("index", position), Part("call"))
            function = call.get("function") or {}
            # Some of vLLM's parsers repeat the whole name in every piece.
            if (name := _text(function.get("name"))) != part.name:
                part.name += name
            part.id = part.id or _text(call.get("id"))
            part.pieces.append(_text(function.get("arguments")))

    def response(self, echo: str) -> dict[str, Any]:
        """The first choice's reasoning, content and tool calls, and the counts of all choices."""
        output_tokens = sum(self._running.values()) if self._total is None and self._running else self._total
        content = "".join(self._content).removeprefix(echo)
        answered = _answered("".join(self._reasoning), content, list(self._calls.values()))
        return answered | _counts(self._prompt_tokens, output_tokens)


def _text(value: object) -> str:
    if isinstance(value, list):
        return "".join(_text(part.get("text")) for part in value)
    return value if isinstance(value, str) else ""
