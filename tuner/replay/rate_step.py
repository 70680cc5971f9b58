"""One step of the search for the highest rate that meets an SLO: its requests, when to leave it, and what it shows."""

import itertools
import math
import random
import zlib
from collections.abc import Set
from dataclasses import dataclass
from statistics import fmean, median

import numpy as np
from msgspec.structs import replace

from tuner.replay.sessions import sessions_of
from tuner.study.latency import Floats, samples_ms, statistics
from tuner.study.metrics import LATENCY_METRICS, PERCENTILES, RateStep, Timing
from tuner.trace.request import Request, Send

QUEUE, ERRORS = "queue", "error_rate"

# Each step begins at the next of this many places in the load's requests.
_SLICES = 6
# The share of requests that may fail, where the SLO's percentiles would allow more.
_MOST_FAILED = 0.05
# In mean latencies: how long an empty server takes to fill, and how long a step must then run to pass early.
_FILLING, _SETTLED = 2.5, 3.0
# A queue grows if it keeps this share of the arrivals, and that is this many times the swing of a steady one.
_GROWTH, _SWINGS = 0.04, 3.0
# A step is left with this many times the expected requests in flight.
_BACKLOG = 4
# To pass early, the misses must be this many times likelier with a fifth of the allowed share than with all of it.
_ODDS = 100
# Misses come in bursts, so that test is against this share of each limit, and waits for this many requests.
_ROOM, _LEAST_TO_PASS = 0.85, 100
# A step is left with this many times the misses that it may have in all. A near miss is worth measuring to its end.
_CURTAIL = 1.5
_SHOWN = [f"{latency}_{statistic}_ms" for latency in ("ttft", "tpot", "e2e") for statistic in ("p50", "p95")]


@dataclass(frozen=True)
class Step:
    """A rate to try."""

    number: int
    rate: float | None
    """None for one request at a time."""
    requests: int
    latency_s: float = 0.0
    """The mean end-to-end latency that is expected."""
    may_pass_early: bool = False

    @property
    def label(self) -> str:
        return f"step {self.number + 1} at {self.rate:.3g}/s" if self.rate else "one at a time"

    @property
    def in_flight(self) -> float:
        return self.rate * self.latency_s if self.rate else 1.0


def allowed_share(metric: str) -> float:
    """The share of samples that may exceed a limit. A mean is treated as a median."""
    return 1 - PERCENTILES.get(LATENCY_METRICS[metric][1], 50) / 100


def sends_of(
    step: Step, requests: list[Request], seed: str, skipped: Set[int] = frozenset()
) -> tuple[list[Send], list[Send]]:
    """The turns that put the history of sessions under way into the prefix cache, and then the step's own sends.

    The requests are laid out as endless steady traffic, with a session's turns a few latencies and its tool's time
    apart. A step is a window on that, which begins alike for the same `seed` and number. It has no line in `skipped`.
    """
    draws, sessions, size = random.Random(f"{seed}:{step.number}"), sessions_of(requests), len(requests)
    # The load's own order spreads long requests more evenly than traffic does, which would flatter the tail.
    order = np.random.default_rng(zlib.crc32(seed.encode())).permutation(len(sessions))
    sessions = [sessions[place] for place in order.tolist()]
    apart = 2 ** math.ceil(math.log2(2 * max(step.in_flight, 2)))
    starts = itertools.accumulate(map(len, sessions), initial=-(step.number * size // _SLICES))
    placed = []
    for slot, session in zip(starts, sessions, strict=False):
        for before, request in itertools.pairwise([None, *session]):
            assert request
            gap = apart + _arrivals_in(request.tool_s, step.rate) if before else 0
            slot += gap
            if request.line not in skipped:
                placed.append((divmod(slot, size), request, before, gap))
    placed.sort(key=lambda each: each[0][1])
    # A Poisson process, given how many arrive.
    times = list(itertools.accumulate((draws.expovariate(1) for _ in range(step.requests)), initial=0.0))
    scale = step.requests / step.rate / times[-1] if step.rate else 0.0
    earlier, sends, begun = list[tuple[int, Request, int]](), list[Send](), set[object]()
    for position in range(step.requests):
        passes, place = divmod(position, len(placed))
        (wraps, _), request, before, gap = placed[place]
        send = Send(position, request, times[position] * scale, passes - wraps)
        if send.conversation in begun:
            send = replace(send, tool_s=request.tool_s if step.rate else 0.0)
        elif before and _arrivals_in(request.tool_s, step.rate) <= step.requests:
            # After a longer tool the history counts as lost, since a step has too little traffic to push it out.
            earlier.append((position - gap, before, send.lap))
        sends.append(send)
        begun.add(send.conversation)
    # Oldest first, since that is the order in which a full cache drops them.
    earlier.sort(key=lambda each: each[0])
    return [Send(position, before, lap=lap) for position, (_, before, lap) in enumerate(earlier)], sends


def _arrivals_in(seconds: float, rate: float | None) -> int:
    """One deviation more than the mean, so that a turn is seldom due before its tool is done."""
    mean = seconds * (rate or 0.0)
    return math.ceil(mean + math.sqrt(mean))


class Watch:
    """Says when a running step can be left. It may be asked as often as one likes.

    A miss is clear once the requests so far spoil the whole step, whatever the others would do. A pass is clear by
    Wald's sequential test, on a server that has filled and has stopped filling.
    """

    def __init__(self, step: Step, slo: dict[str, float], sends: list[Send]) -> None:
        self.missed: str | None = None
        """What the step has clearly missed."""
        self._step, self._slo, self._due = step, slo, np.array([send.due_s for send in sends])
        self._seen = self._failed = 0
        self._steady = 0
        # For each limit: the samples, their sum, and those over it and near it.
        self._totals = {metric: np.zeros(4) for metric in slo}
        self._latency_sum_s = 0.0

    def is_clear(self, finished: list[Timing], now_s: float) -> bool:
        """`finished` are the step's requests that have ended, in the order in which they did."""
        self._count(finished[self._seen :])
        step, share = self._step, self._seen / self._step.requests
        for metric, limit in self._slo.items():
            samples, total, over, _ = self._totals[metric]
            spent = total / limit if _is_mean(metric) else over / allowed_share(metric)
            if spent * share > _CURTAIL * samples > 0:
                self.missed = metric
        if self._failed > _CURTAIL * _most_failed(self._slo) * step.requests:
            self.missed = ERRORS
        if step.rate is None or self.missed:
            return bool(self.missed)
        in_flight = int(np.searchsorted(self._due, now_s)) - self._seen
        if in_flight > _BACKLOG * (step.in_flight + math.sqrt(step.in_flight) + 1):
            self.missed = QUEUE
            return True
        return step.may_pass_early and self._passes(now_s, in_flight)

    def _count(self, timings: list[Timing]) -> None:
        self._seen += len(timings)
        self._failed += sum(each.outcome not in ("completed", "too_long") for each in timings)
        self._latency_sum_s += sum(each.end_s - each.start_s for each in timings)
        self._steady += sum(each.start_s >= _FILLING * self._step.latency_s for each in timings)
        completed = [each for each in timings if each.outcome == "completed"]
        for metric, limit in self._slo.items() if completed else ():
            values, weights = samples_ms(completed, LATENCY_METRICS[metric][0])
            rows = np.array([np.ones_like(values), values, values > limit, values > _ROOM * limit])
            self._totals[metric] += rows.sum(axis=1) if weights is None else rows @ weights

    def _passes(self, now_s: float, in_flight: int) -> bool:
        latency_s = self._latency_sum_s / max(1, self._seen)
        # Little's law. A server that is still filling holds more than its finished requests account for.
        steady = (self._step.rate or 0) * latency_s
        if now_s < (_FILLING + _SETTLED) * latency_s or in_flight > 1.25 * steady + 2 * math.sqrt(steady):
            return False
        for metric, limit in self._slo.items():
            allowed, (samples, total, _, near) = allowed_share(metric), self._totals[metric]
            misses = near / (samples or 1) * self._seen + self._failed
            evidence = (self._steady - misses) * math.log((1 - allowed / 5) / (1 - allowed)) - misses * math.log(5)
            if evidence < math.log(_ODDS) or (_is_mean(metric) and total > _ROOM * limit * samples):
                return False
        return self._steady >= _LEAST_TO_PASS


@dataclass(frozen=True)
class Observation:
    """What a step showed, once the server had filled."""

    summary: RateStep
    ratios: dict[str, tuple[float, float]]
    """For each limit, the log of the figure over it, and the standard error of that."""
    judged: int
    """How many requests those rest on."""
    latency_s: float
    completed: int
    output_tokens: int
    """These three are of the whole step."""
    arrived: float
    served: float
    """Requests a second: the work that came, and the work that was done. A growing queue is their difference."""
    grew: bool
    waits_grew: bool
    """Whether the wait for a first token grew too, which shows that the server was full."""

    @property
    def met(self) -> bool:
        return self.summary.outcome == "met"


def observe(
    step: Step, slo: dict[str, float], sends: list[Send], timings: list[Timing], missed: str | None
) -> Observation:
    """Judge a step by the timings of those of its sends that went, in their order. `missed` is its watch's."""
    timings = [each for each in timings if each.outcome != "too_long"] or timings
    starts, ends = np.array([(each.start_s, each.end_s) for each in timings]).T
    latency_s = max(float(np.mean(ends - starts)), 1e-3)
    # The first requests meet a server that is filling, and the last answers are written on one that is emptying.
    span_s = max(sends[timings[-1].position].due_s if step.rate else float(ends.max()), 1e-3)
    from_s = min(_FILLING * latency_s, span_s / 3) if step.rate else 0.0
    until_s = span_s - min(latency_s, span_s / 6) if step.rate else span_s
    steady = [each for each in timings if each.start_s >= from_s] or timings
    whole = [each for each in steady if each.start_s <= until_s] or steady
    latencies, ratios = _latencies(slo, steady, whole)

    done, seconds = _shares_done(timings, from_s, span_s), span_s - from_s
    kept, in_flight = len(steady) - float(done.sum()), latency_s * len(timings) / max(float(ends.max()), 1e-3)
    grew = bool(step.rate) and kept > max(_GROWTH * len(steady), _SWINGS * math.sqrt(in_flight + 1))
    waits = [each.first_token_s - each.start_s for each in steady if each.first_token_s]
    third = max(1, len(waits) // 3)
    waits_grew = bool(waits) and median(waits[-third:]) - median(waits[:third]) > _GROWTH * seconds / 2

    worst = max((name for name in ratios if name != ERRORS), key=lambda name: ratios[name][0], default=ERRORS)
    broken = next((name for name in (ERRORS, worst) if ratios[name][0] > 0), QUEUE if grew else missed)
    tpots = [each.tpot_s for each in whole if each.tpot_s]
    counted = all(each.counted != "none" for each in timings)
    summary = RateStep(
        rate=step.rate,
        outcome="missed" if broken else "met",
        limit=broken or worst,
        requests=len(timings),
        duration_s=float(ends.max()),
        mean_in_flight=step.rate * fmean(each.end_s - each.start_s for each in whole) if step.rate else 1.0,
        output_tokens_per_s=float(done @ [each.output_tokens for each in timings]) / seconds if counted else None,
        tokens_per_s_per_user=1 / fmean(tpots) if tpots and counted else None,
        latencies=latencies,
    )
    return Observation(
        summary,
        ratios,
        judged=len(steady),
        latency_s=latency_s,
        completed=sum(each.outcome == "completed" and counted for each in timings),
        output_tokens=sum(each.output_tokens for each in timings if counted),
        arrived=len(steady) / seconds,
        served=max(float(done.sum()), len(steady) / 20) / seconds,
        grew=grew,
        waits_grew=waits_grew,
    )


def _shares_done(timings: list[Timing], from_s: float, until_s: float) -> Floats:
    """How much of each request's answer was written between these two moments."""
    begun, ends, ended = np.array([(t.first_token_s or t.end_s, t.end_s, t.outcome != "timeout") for t in timings]).T
    before, after = (np.clip((moment - begun) / np.maximum(ends - begun, 1e-9), 0, 1) for moment in (from_s, until_s))
    shares: Floats = (after - before) * ended
    return shares


def _latencies(
    slo: dict[str, float], steady: list[Timing], whole: list[Timing]
) -> tuple[dict[str, float], dict[str, tuple[float, float]]]:
    """A step's latencies and its ratios to the limits. TTFT is of the `steady` requests, the rest of the `whole`."""
    failed = fmean(each.outcome != "completed" for each in steady)
    ratios = {ERRORS: (math.log(max(failed / _most_failed(slo), 0.01)), 1 / math.sqrt(1 + failed * len(steady)))}
    latencies = {}
    for latency in dict.fromkeys(LATENCY_METRICS[metric][0] for metric in [*_SHOWN, *slo]):
        group = [each for each in (steady if latency == "ttft" else whole) if each.outcome == "completed"]
        values, weights = samples_ms(group, latency)
        for statistic, value in (statistics(values, weights) if len(values) else {}).items():
            if (metric := f"{latency}_{statistic}_ms") in (*_SHOWN, *slo):
                latencies[metric] = value
            if metric in slo:
                ratios[metric] = _log_ratio(metric, slo[metric], values, weights, len(group), failed)
    return latencies, ratios


def _most_failed(slo: dict[str, float]) -> float:
    return min(_MOST_FAILED, *map(allowed_share, slo))


def _is_mean(metric: str) -> bool:
    return LATENCY_METRICS[metric][1] == "mean"


def _log_ratio(
    metric: str, limit: float, values: Floats, weights: Floats | None, requests: int, failed: float
) -> tuple[float, float]:
    """The log of a latency over its limit, and its standard error if requests were independent."""
    if _is_mean(metric):
        mean = max(float(np.average(values, weights=weights)), 1e-9)
        return math.log(mean / limit), float(values.std()) / mean / math.sqrt(requests)
    # Failures take the places at the slow end.
    level = (1 - allowed_share(metric)) / max(1 - failed, 1e-9)
    reach = math.sqrt(allowed_share(metric) * (1 - allowed_share(metric)) / requests)
    levels = np.clip([level - reach, level, level + reach], 0, 1)
    low, value, high = np.log(np.maximum(np.quantile(values, levels, weights=weights, method="inverted_cdf"), 1e-9))
    return float(value) - math.log(limit), float(high - low) / 2
