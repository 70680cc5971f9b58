"""Watch a server's /metrics over one load."""

import threading
import time
from typing import Self

from tuner.engine.api import Api
from tuner.engine.counters import Reading, parse_reading, server_metrics
from tuner.study.results import Metrics

# Each scrape takes the server's time, so the pause grows to a second.
_FIRST_PAUSE_S = 0.2
_LONGEST_PAUSE_S = 1.0


class Scraper:
    """Inside its `with` block it samples KV usage; afterwards `metrics` holds the load's figures."""

    def __init__(self, api: Api) -> None:
        self.metrics: Metrics = {}
        self._api = api
        self._usage: list[float] = []
        self._stop = threading.Event()

    def __enter__(self) -> Self:
        self._before = _read(self._api)
        if self._before.totals:
            threading.Thread(target=self._sample, daemon=True).start()
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self._stop.set()
        if error is None:
            after = _read(self._api)
            self.metrics = server_metrics(self._before, after) | {"kv_usage_peak": max(self._usage, default=None)}

    def _sample(self) -> None:
        pause_s = _FIRST_PAUSE_S
        while not self._stop.wait(pause_s):
            if (usage := _read(self._api).kv_usage) is not None:
                self._usage.append(usage)
            pause_s = min(pause_s * 1.3, _LONGEST_PAUSE_S)


def wait_until_idle(api: Api, timeout_s: float) -> None:
    """Let the server drop the requests that a load abandoned, so that they do not slow the next."""
    deadline = time.monotonic() + timeout_s
    while _read(api).open_requests and time.monotonic() < deadline:
        time.sleep(0.2)


def _read(api: Api) -> Reading:
    return parse_reading(api.get("/metrics"))
