"""When a load may end early, because its trial is clearly behind the leader.

The rule is a bet on each request in turn, that the trial falls short. If it does not, the chance that the stake ever
grows a hundredfold is at most 1% (Ville's inequality), however often one looks.
"""

import itertools
import math

import numpy as np

from tuner.study.latency import PER_CHUNK, Floats, request_latency_ms, statistics
from tuner.study.metrics import LATENCY_METRICS, PERCENTILES, Timing
from tuner.study.results import Gain, LoadResult
from tuner.study.schema import StudySpec
from tuner.study.wording import speed_text

_ODDS = 100
_STAKE = 0.8


class EarlyEnd:
    """Watches the objective's load of a trial that needs to gain `needed` over the baseline."""

    def __init__(self, spec: StudySpec, baseline: LoadResult, needed: float) -> None:
        self._spec, self._needed, metric = spec, needed, spec.objective.metric
        # In a closed loop a rate is the inverse of the mean latency.
        by_rate = metric in ("requests_per_s", "output_tokens_per_s") and baseline.metrics.concurrency
        self._latency, self._statistic = LATENCY_METRICS.get(metric, ("e2e", "mean"))
        is_per_request = by_rate or (metric in LATENCY_METRICS and self._latency not in PER_CHUNK)
        self._theirs = _latencies(baseline.timings, self._latency) if is_per_request else {}
        self._has_ended = False

    def is_clear(self, timings: list[Timing], _seconds: float) -> bool:
        theirs, ours = self._paired(timings)
        everything = np.array(list(self._theirs.values()))
        shortfalls = _shortfalls(self._statistic, theirs, self._needed * ours, everything) if len(ours) else ours
        self._has_ended = bool(np.log1p(_STAKE * shortfalls).sum() >= math.log(_ODDS))
        return self._has_ended

    def outcome(self, timings: list[Timing]) -> tuple[Gain, str] | None:
        """If the load did end early: the gain on the requests that it got through, and the reason in words."""
        theirs, ours = self._paired(timings)
        if not self._has_ended or len(ours) >= len(self._theirs):
            return None
        ratio = statistics(theirs, None)[self._statistic] / statistics(ours, None)[self._statistic]
        so_far = f"after {len(ours):,} of {len(self._theirs):,} requests"
        reason = f"{so_far} it was {speed_text(ratio)} as the baseline, and to win must be {speed_text(self._needed)}"
        return Gain(self._spec.objective.metric, self._spec.objective_load, ratio, None, None), reason

    def _paired(self, timings: list[Timing]) -> tuple[Floats, Floats]:
        """Both sides' latencies up to the load's first open request. Those that end first are the quick ones."""
        ended, ours = {timing.position for timing in timings}, _latencies(timings, self._latency)
        positions = [each for each in itertools.takewhile(ended.__contains__, self._theirs) if each in ours]
        return np.array([self._theirs[each] for each in positions]), np.array([ours[each] for each in positions])


def _latencies(timings: list[Timing], latency: str) -> dict[int, float]:
    values = {each.position: request_latency_ms(each, latency) for each in timings if each.outcome == "completed"}
    return {position: value for position, value in values.items() if value}


def _shortfalls(statistic: str, theirs: Floats, ours: Floats, all_theirs: Floats) -> Floats:
    """For each request a number of at least -1, whose mean is above 0 only if `ours` has the worse statistic."""
    if statistic == "mean":
        shortfalls: Floats = (ours - theirs) / all_theirs.max()
        return shortfalls
    mark = np.percentile(all_theirs, PERCENTILES[statistic])
    return (ours > mark).astype(np.float64) - (theirs > mark)
