"""Read vLLM's /metrics, and derive a load's figures from a reading before it and one after."""

import itertools
import math
import threading
import time
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Self

from prometheus_client.parser import text_string_to_metric_families

from tuner.engine.api import Api
from tuner.study.metrics import Metrics

_IDLE_WAIT_S = 30
COMPLETION_ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages")

_PREFIX = "vllm:"
_STARTED, _HTTP = "process_start_time_seconds", "http_requests_total"
_PER_POSITION = "spec_decode_num_accepted_tokens_per_pos_total"
# Each scrape takes the server's time, so the pause grows to a second.
_FIRST_PAUSE_S = 0.2
_LONGEST_PAUSE_S = 1.0


@dataclass
class Reading:
    """A server's /metrics at one moment."""

    totals: dict[str, float] = field(default_factory=dict)
    """Each series, summed over the server's engines."""
    accepted_by_position: dict[int, float] = field(default_factory=dict)
    kv_usage: float | None = None
    kv_cache_tokens: int | None = None
    kv_cache_dtype: str | None = None
    finished: dict[str, float] = field(default_factory=dict)
    """Requests by their finish reason."""
    refused: float = 0.0
    """Requests for a completion that got an HTTP error."""
    started_at: float | None = None

    @property
    def speculates(self) -> bool:
        return "spec_decode_num_accepted_tokens_total" in self.totals

    @property
    def open_requests(self) -> float:
        return self.totals.get("num_requests_running", 0) + self.totals.get("num_requests_waiting", 0)


def parse_reading(text: str | None) -> Reading:
    """Whatever is missing or malformed is left out."""
    totals: defaultdict[str, float] = defaultdict(float)
    positions: defaultdict[int, float] = defaultdict(float)
    reading = Reading()
    capacities: dict[str, int] = {}
    for line in (text or "").splitlines():
        # Histogram buckets are most of the page, and parsing them would cost the server's machine time.
        if not line.startswith((_PREFIX, _STARTED, _HTTP)) or "_bucket{" in line or "_created{" in line:
            continue
        try:
            sample = next(iter(text_string_to_metric_families(line))).samples[0]
            name, labels = sample.name.removeprefix(_PREFIX), sample.labels
            if not math.isfinite(sample.value):
                continue
            if name == _PER_POSITION:
                positions[int(labels["position"])] += sample.value
        except (ValueError, LookupError):
            continue
        if not line.startswith(_PREFIX):
            if name == _STARTED:
                reading.started_at = sample.value
            elif labels.get("handler") in COMPLETION_ROUTES and labels.get("status", "").startswith(("4", "5")):
                reading.refused += sample.value
            continue
        totals[name] += sample.value
        if name in ("kv_cache_usage_perc", "gpu_cache_usage_perc"):
            reading.kv_usage = max(reading.kv_usage or 0.0, sample.value)
        elif name == "request_success_total":
            reason = labels.get("finished_reason", "")
            reading.finished[reason] = reading.finished.get(reason, 0.0) + sample.value
        elif name == "cache_config_info":
            reading.kv_cache_dtype = labels.get("cache_dtype")
            capacities |= _capacity(labels)
    reading.totals, reading.accepted_by_position = dict(totals), dict(positions)
    reading.kv_cache_tokens = sum(capacities.values()) or None
    return reading


def _capacity(labels: dict[str, str]) -> dict[str, int]:
    """Tokens by engine, since each API server repeats every engine's series. The blocks are all engines' sum."""
    tokens, blocks, size = (labels.get(key, "") for key in ("kv_cache_size_tokens", "num_gpu_blocks", "block_size"))
    if tokens.isdecimal():
        return {labels.get("engine", ""): int(tokens)}
    return {"all": int(blocks) * int(size)} if blocks.isdecimal() and size.isdecimal() else {}


def server_metrics(before: Reading, after: Reading) -> Metrics:
    def delta(name: str) -> float | None:
        if name not in after.totals or not before.totals:
            return None
        change = after.totals[name] - before.totals.get(name, 0.0)
        # A counter that fell was reset, and says nothing about this load.
        return change if change >= 0 else None

    def count(name: str) -> int | None:
        return None if (change := delta(name)) is None else round(change)

    def ratio(top: float | None, bottom: float | None, scale: float = 1) -> float | None:
        return scale * top / bottom if top is not None and bottom else None

    def mean_ms(histogram: str) -> float | None:
        return ratio(delta(f"{histogram}_seconds_sum"), delta(f"{histogram}_seconds_count"), 1000)

    drafts, accepted = delta("spec_decode_num_drafts_total"), delta("spec_decode_num_accepted_tokens_total")
    proposed = delta("spec_decode_num_draft_tokens_total")
    per_draft = ratio(accepted, drafts)
    prefill_s, decode_s = delta("request_prefill_time_seconds_sum"), delta("request_decode_time_seconds_sum")
    positions = None
    if drafts and after.accepted_by_position:
        totals = sorted(after.accepted_by_position.items())
        positions = [(total - before.accepted_by_position.get(position, 0.0)) / drafts for position, total in totals]
    return Metrics(
        acceptance_rate=ratio(accepted, proposed),
        acceptance_length=None if per_draft is None else 1 + per_draft,
        acceptance_per_position=positions,
        # A position is accepted only if all before it were, so neighbours differ by the steps that stopped there.
        accepted_length_distribution=positions and [a - b for a, b in itertools.pairwise([1.0, *positions, 0.0])],
        step_rejection_rate=_rejection_rate(positions, ratio(proposed, drafts)),
        step_mean_ms=mean_ms("inter_token_latency"),
        queue_mean_ms=mean_ms("request_queue_time"),
        prefill_share=None if decode_s is None else ratio(prefill_s, (prefill_s or 0.0) + decode_s),
        prefix_cache_hit_rate=ratio(delta("prefix_cache_hits_total"), delta("prefix_cache_queries_total")),
        preemptions=count("num_preemptions_total"),
        kv_cache_tokens=after.kv_cache_tokens or before.kv_cache_tokens,
        server_output_tokens=count("generation_tokens_total"),
    )


def _rejection_rate(positions: list[float] | None, mean_depth: float | None) -> float | None:
    """Only for drafts of one length: the counters cannot tell a short draft from one that was cut by a rejection."""
    if not positions or not mean_depth:
        return None
    depth = min(math.ceil(mean_depth), len(positions))
    return 1 - positions[depth - 1] if mean_depth >= 0.98 * depth and not any(positions[depth:]) else None


class Scraper:
    """Inside its `with` block it samples KV usage; afterwards `metrics` holds the load's figures."""

    def __init__(self, api: Api) -> None:
        self.metrics = Metrics()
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
            self.metrics = server_metrics(self._before, after)
            self.metrics.kv_usage_peak = max(self._usage, default=None)

    def _sample(self) -> None:
        pause_s = _FIRST_PAUSE_S
        while not self._stop.wait(pause_s):
            if (usage := _read(self._api).kv_usage) is not None:
                self._usage.append(usage)
            pause_s = min(pause_s * 1.3, _LONGEST_PAUSE_S)


def wait_until_idle(api: Api) -> None:
    """Let the server drop the requests that a load abandoned, so that they do not slow the next."""
    deadline = time.monotonic() + _IDLE_WAIT_S
    while _read(api).open_requests and time.monotonic() < deadline:
        time.sleep(0.2)


def _read(api: Api) -> Reading:
    return parse_reading(api.get("/metrics"))
