"""Send one recorded request, time its answer, and describe a failure without quoting the prompt."""

import asyncio
import hashlib
import re
import time
import zlib
from collections.abc import Iterator
from typing import Any

import aiohttp
import msgspec
from aiohttp.http import HttpProcessingError

from tuner.replay.answer import Answer, RoutedAnswer
from tuner.replay.protocol import Job, Report
from tuner.replay.tap import read_stamped
from tuner.study.metrics import Outcome, Timing
from tuner.trace.request import Send
from tuner.trace.spool import read_span

_RUNNING_USAGE = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}
# For a running usage, some reasoning parsers count the whole answer again at each chunk. A server without speculation
# sends more chunks, so it would pay more and the gain would be inflated. The prompt's ids come once, in the role chunk.
_TOKEN_IDS = {"stream_options": {"include_usage": True}, "return_token_ids": True}
# vLLM drops an idle connection after 5 s, and a request that races with that would fail.
_KEEP_ALIVE_S = 2
_TOO_LONG = re.compile(
    r"maximum context length|max_model_len|maximum model length|context length is only|max_tokens must be at least 1"
)
# Validation errors echo the request under `input`; token ids and escaped text would not be found in it.
_ECHO = re.compile(r"""['"]input['"]:|input_value=|\[\d+, ?\d+|\\[ux][0-9a-f]{2}""")
_QUOTE_CHARACTERS = 16
_STRIDE = 8
_MAX_CHARACTERS = 240


def open_session(api_key: str | None) -> aiohttp.ClientSession:
    headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
    if api_key:
        headers["Authorization"] = f"Bearer {api_key}"
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_S),
        timeout=aiohttp.ClientTimeout(),
        cookie_jar=aiohttp.DummyCookieJar(),
        headers=headers,
    )


class Client:
    def __init__(self, session: aiohttp.ClientSession, job: Job, origin: float, report: Report) -> None:
        self._report = report
        self._session = session
        self._job = job
        self._origin = origin

    def now(self) -> float:
        return time.monotonic() - self._origin

    async def send(self, send: Send, due_s: float) -> Timing:
        plan = self._job.plan
        body = self._body(send)
        payload = msgspec.json.encode(body)
        sent_s = self.now()
        start_s = sent_s if plan.concurrency else due_s
        timing = Timing(send.position, send.request.line, "timeout", due_s, sent_s, start_s, end_s=sent_s)
        if session := send.request.session:
            timing.session = zlib.crc32(session.encode(errors="replace")) // 2
        timing.stratum = send.stratum
        limits = [limit for limit in (plan.deadline_s, plan.timeout_s and start_s + plan.timeout_s) if limit]
        if limits and min(limits) <= sent_s:
            timing.sent_s, timing.error = None, "not sent before the deadline"
            return timing
        answer = RoutedAnswer() if send.request.route else Answer(self._job.keep_answers)
        try:
            async with asyncio.timeout(min(limits) - sent_s if limits else None):
                status = await self._stream(send, payload, answer)
        except (aiohttp.ClientError, HttpProcessingError, OSError) as error:
            # A connection's own time-out carries an errno; ours does not.
            if type(error) is TimeoutError and error.errno is None:
                timing.error = "not finished in time"
                if answer.last_token_s is not None:
                    self._report.cut_token_s = max(self._report.cut_token_s or 0.0, answer.last_token_s - self._origin)
            else:
                timing.outcome, timing.error = classify(f"{type(error).__name__}: {error}", None, body)
        else:
            if answer.error is None:
                _complete(timing, answer, self._origin)
            else:
                timing.outcome, timing.error = classify(answer.error, status, body)
        timing.end_s = self.now()
        if timing.outcome == "completed" and timing.first_token_s is None:
            timing.first_token_s = timing.last_token_s = timing.end_s
        if timing.outcome == "completed" and self._job.keep_answers:
            self._report.answers[send.position] = answer.choices
        return timing

    async def _stream(self, send: Send, payload: bytes, answer: Answer) -> int | None:
        """Feed the response to `answer`, and return its status unless that is 200."""
        url = self._job.target.url + send.request.path
        try:
            response = await self._session.post(url, data=payload, allow_redirects=False)
        except aiohttp.ClientConnectionError as error:
            # A pooled connection that the server had closed: the request never left. Any other failure counts.
            if "Can not write request body" not in str(error) and "closing transport" not in str(error):
                raise
            response = await self._session.post(url, data=payload, allow_redirects=False)
        async with response:
            if response.status != 200:
                answer.error = _error_in(await response.read()) or "no message"
                return response.status
            await read_stamped(response, answer.feed, phase=send.position)
        answer.close(time.monotonic())
        return None

    def _body(self, send: Send) -> dict[str, Any]:
        body: dict[str, Any] = msgspec.json.decode(read_span(self._job.bodies, send.request.body))
        target = self._job.target
        # A recorded salt keeps tenants apart, so it stays a part of ours.
        salt = f"{self._job.salt}:{send.lap}:{body.get('cache_salt') or ''}"
        if send.request.route:
            # A background request needs a server that stores its answers.
            body.pop("background", None)
        else:
            body |= _TOKEN_IDS if send.request.chat and target.streams_token_ids else _RUNNING_USAGE
        return body | {
            "model": body["model"] if body.get("model") in target.models else target.models[0],
            "stream": True,
            "cache_salt": hashlib.sha256(salt.encode()).hexdigest()[:32],
        }


def _complete(timing: Timing, answer: Answer, origin: float) -> None:
    timing.outcome = "completed"
    if answer.first_token_s is not None and answer.last_token_s is not None:
        timing.first_token_s, timing.last_token_s = answer.first_token_s - origin, answer.last_token_s - origin
    timing.prompt_tokens, timing.output_tokens = answer.prompt_tokens, answer.output_tokens
    timing.tpot_s, timing.gaps, timing.counted = answer.tpot_s, answer.gaps, answer.counted
    timing.called_tool, timing.reasoned = answer.called_tool, answer.reasoned
    counts: list[Any] = [
        answer.acceptance.get(key) for key in ("num_spec_steps", "num_draft_tokens", "num_accepted_draft_tokens")
    ]
    if all(type(count) is int for count in counts):
        timing.drafts, timing.draft_tokens, timing.accepted_tokens = counts


def _error_in(response: bytes) -> Any:
    """The error object in the body of a response that is not a stream."""
    try:
        document = msgspec.json.decode(response)
    except (ValueError, RecursionError):
        return response.decode(errors="replace")
    return document.get("error", document) if isinstance(document, dict) else document


def classify(error: Any, status: int | None, body: dict[str, Any]) -> tuple[Outcome, str]:
    """The outcome and the message of a failed request. `status` is None for an error inside a stream."""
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
