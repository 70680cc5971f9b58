"""A candidate's gain on the objective, with a 95% interval."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from tuner.study.latency import PER_CHUNK, Floats, samples_ms, statistics, within_limits
from tuner.study.metrics import LATENCY_METRICS, lower_is_better
from tuner.study.results import Gain, Trial
from tuner.study.schema import StudySpec
from tuner.study.timing import Timing

MIN_PAIRS = 5
# Resampling requests cannot see the difference between two starts of one config. This much is assumed.
START_NOISE = 0.02
_RESAMPLES = 1000
_MAX_CHUNKS = 20_000

Estimator = Callable[[NDArray[np.int64]], float]
"""From how often each request was drawn to the metric, up to a constant factor."""


def oriented_ratio(metric: str, candidate: float | None, baseline: float | None) -> float | None:
    """Above 1 is better than the baseline."""
    if candidate is None or baseline is None:
        return None
    top, bottom = (baseline, candidate) if lower_is_better(metric) else (candidate, baseline)
    return top / bottom if bottom else None


def gain_of(spec: StudySpec, trial: Trial, baseline: Trial) -> Gain | None:
    metric, load = spec.objective.metric, spec.objective_load
    ours, theirs = trial.loads[load], baseline.loads[load]
    ratio = oriented_ratio(metric, ours.metrics[metric], theirs.metrics[metric])
    if ratio is None:
        return None
    others = {timing.position: timing for timing in theirs.timings if _usable(timing, metric)}
    mine = [timing for timing in ours.timings if timing.position in others and _usable(timing, metric)]
    if len(mine) < MIN_PAIRS:
        return Gain(metric, load, ratio, None, None)
    limits = spec.latency_limits(load)
    candidate = _estimator(mine, metric, limits)
    reference = _estimator([others[timing.position] for timing in mine], metric, limits)

    def log_ratio(draws: NDArray[np.int64]) -> float:
        # A resample can hold no good request at all.
        return math.log(max(oriented_ratio(metric, candidate(draws), max(reference(draws), 1e-12)) or 0, 1e-12))

    random, count = np.random.default_rng(spec.seed), len(mine)
    resampled = [log_ratio(np.bincount(random.integers(count, size=count), minlength=count)) for _ in range(_RESAMPLES)]
    below, above = np.percentile(resampled, [2.5, 97.5]) - log_ratio(np.ones(count, dtype=np.int64))
    low = ratio * math.exp(-math.hypot(min(below, 0), START_NOISE))
    return Gain(metric, load, ratio, low, ratio * math.exp(math.hypot(max(above, 0), START_NOISE)))


def _usable(timing: Timing, metric: str) -> bool:
    if metric not in LATENCY_METRICS:
        return timing.outcome in ("completed", "timeout")
    latency = LATENCY_METRICS[metric][0]
    has_sample = bool(timing.gaps) if latency in PER_CHUNK else latency != "tpot" or timing.tpot_s is not None
    return timing.outcome == "completed" and has_sample


def _estimator(timings: list[Timing], metric: str, limits: dict[str, float]) -> Estimator:
    if metric not in LATENCY_METRICS:
        # Little's law: at a fixed concurrency, a rate is work over the time that requests take.
        work = np.array([_work(timing, metric, limits) for timing in timings], dtype=np.float64)
        seconds = np.array([timing.end_s - timing.start_s for timing in timings])
        return lambda draws: float((draws * work).sum() / max((draws * seconds).sum(), 1e-9))
    latency, statistic = LATENCY_METRICS[metric]
    values, weights = samples_ms(timings, latency)
    if weights is None:
        return lambda draws: statistics(np.repeat(values, draws), None)[statistic]
    # A request's chunks are drawn together, since they are not independent.
    counts = np.array([len(timing.gaps) // 8 for timing in timings])
    owners = np.repeat(np.arange(len(timings)), counts)
    kept = np.arange(len(values))
    if len(kept) > _MAX_CHUNKS:
        kept = np.random.default_rng(0).choice(kept, _MAX_CHUNKS, replace=False)
    kept = kept[np.argsort(values[kept])]
    chunk_values, chunk_weights, owners = values[kept], weights[kept], owners[kept]

    def estimate(draws: NDArray[np.int64]) -> float:
        drawn: Floats = chunk_weights * draws[owners]
        return statistics(chunk_values, drawn if drawn.any() else chunk_weights)[statistic]

    return estimate


def _work(timing: Timing, metric: str, limits: dict[str, float]) -> float:
    if timing.outcome != "completed":
        return 0
    if metric == "output_tokens_per_s":
        return timing.output_tokens
    return metric == "requests_per_s" or within_limits(timing, limits)
