"""Copy one exchange as it passes, for the proxy and the middleware alike."""

import time

from tuner.capture.exchange import MAX_REQUEST_BYTES, MAX_RESPONSE_BYTES, Exchange, Headers
from tuner.capture.recorder import Recorder
from tuner.capture.sampling import sampled

CLIENT_LEFT = "the client disconnected"
_OVERHEAD_BYTES = 2048


def begin(recorder: Recorder, method: str, path: str, query: bytes, headers: Headers) -> "Recording | None":
    if recorder.stopped or method != "POST":
        return None
    if path.endswith("/completions"):
        return Recording(recorder, Exchange(round(time.time(), 6), query, headers))
    if path.endswith(("/v1/responses", "/v1/messages")):
        recorder.count("other_api")
    return None


class Recording:
    """One exchange on its way. Once it has ended or been given up, every call does nothing."""

    def __init__(self, recorder: Recorder, exchange: Exchange) -> None:
        self._recorder = recorder
        self._exchange: Exchange | None = exchange
        self._held, self._admitted, self._began = 0, False, time.monotonic()
        self._hold(_OVERHEAD_BYTES + sum(len(name) + len(value) for name, value in exchange.headers))

    def request_body(self, piece: bytes) -> None:
        if exchange := self._exchange:
            self._add(exchange.request, piece, MAX_REQUEST_BYTES)

    def request_ended(self) -> None:
        if self._exchange and not self._admitted:
            if not sampled(self._exchange, self._recorder.settings):
                self._give_up("not_sampled")
            elif self._recorder.admit():
                self._admitted = True
            else:
                self._give_up(None)

    def response_started(self, status: int, headers: Headers) -> None:
        # Someone without the key must not be able to fill the trace.
        if status in (401, 403):
            self._give_up("unauthorized")
        elif exchange := self._exchange:
            exchange.status, exchange.response_headers = status, headers

    def response_body(self, piece: bytes) -> None:
        if exchange := self._exchange:
            self._add(exchange.response, piece, MAX_RESPONSE_BYTES)

    def end(self, error: str | None = None) -> None:
        if not self._admitted:
            self._give_up("not_a_request")
        elif exchange := self._exchange:
            self._exchange, exchange.error = None, error
            exchange.duration_s = round(time.monotonic() - self._began, 4)
            self._recorder.submit(exchange, self._held)

    def _add(self, body: bytearray, piece: bytes, limit: int) -> None:
        if len(body) + len(piece) > limit:
            self._give_up("too_large")
        elif self._hold(len(piece)):
            body += piece

    def _hold(self, size: int) -> bool:
        if fits := self._recorder.hold(size):
            self._held += size
        else:
            self._give_up("backlog")
        return fits

    def _give_up(self, reason: str | None) -> None:
        if self._exchange:
            self._exchange = None
            self._recorder.hold(-self._held)
            if reason:
                self._recorder.count(reason, admitted=self._admitted)
