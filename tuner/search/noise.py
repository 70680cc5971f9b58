"""The two kinds of noise in a figure: between starts of one config, and from which requests were drawn."""

import functools
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tuner.study.latency import PER_CHUNK, Floats, samples_ms, within_limits
from tuner.study.metrics import LATENCY_METRICS, OBJECTIVE_METRICS, PERCENTILES, SUSTAINED, Metrics, Timing
from tuner.study.results import Trial, baseline_of
from tuner.study.wording import counted

# Standard deviations per start: the least that is ever taken, and what is taken until starts have been compared.
FLOOR, PRIOR = 0.01, 0.03

MIN_PAIRS = 5
# Each is a sum over requests, divided by another.
_SHARES: dict[str, Callable[[Timing], tuple[int, int]]] = {
    "error_rate": lambda each: (each.outcome != "completed", 1),
    "acceptance_rate": lambda each: (each.accepted_tokens or 0, each.draft_tokens or 0),
    "acceptance_length": lambda each: ((each.accepted_tokens or 0) + (each.drafts or 0), each.drafts or 0),
}
RESAMPLED = (*OBJECTIVE_METRICS, *_SHARES)
_RESAMPLES = 1000
_DRAWS_AT_ONCE = 2_000_000
_BINS = 200
_LEAST_PARTS, _MANY_PARTS = 4, 60
# A resample can hold no good request at all.
_TINY = 1e-12
# A rate search that never missed may have stopped this far short, in logs.
_UNBOUNDED = math.log(2)

Estimator = Callable[[NDArray[np.int64]], Floats]
"""From rows of drawn requests to the metric of each row, up to a constant factor."""


@dataclass(frozen=True)
class StartNoise:
    deviation: float = PRIOR
    freedom: int = 1
    """The degrees of freedom of `deviation`."""

    def margin(self, starts: int, rounds: int = 1) -> float:
        """In logs, for a figure that rests on this many starts in each round."""
        # Student's t for one degree, 12.7, would make every first round useless.
        return _student_t(max(self.freedom, 2)) * self.deviation * math.sqrt(starts / rounds)


@functools.cache
def _student_t(freedom: int) -> float:
    """How many deviations a 95% interval spans on each side. From mpmath, since SciPy is far larger."""
    from mpmath import betainc, findroot

    def both_tails(t: float) -> float:
        return float(betainc(freedom / 2, 0.5, 0, freedom / (freedom + t**2), regularized=True))

    return float(findroot(lambda t: both_tails(t) - 0.05, (1.9, 4.5), solver="illinois", tol=1e-12))


def measured_noise(trials: list[Trial]) -> StartNoise:
    """The noise between starts, from the step time of each config that had several, the baseline included."""
    baseline, starts = baseline_of(trials), defaultdict[str, list[Trial]](list)
    for trial in trials:
        if trial.state in ("complete", "pruned") and not unequal_conditions(trial, baseline):
            starts[trial.candidate.key].append(trial)
    spreads = [_spread(each) for each in starts.values()]
    # The prior counts as one observation: two starts that agree by chance must not pass for a quiet machine.
    squares, freedom = PRIOR**2 + sum(each[0] for each in spreads), 1 + sum(each[1] for each in spreads)
    return StartNoise(max(FLOOR, math.sqrt(squares / freedom)), freedom)


def _spread(starts: list[Trial]) -> tuple[float, int]:
    """The sum of squares in logs, and its degrees of freedom.

    The step time at the lightest load depends least on the requests. The baseline's built-in requests do not at all,
    but miss a disturbance later in the start, so the larger spread counts.
    """
    # A load with an SLO runs at other rates in each start.
    steady = (name for name, load in starts[0].loads.items() if not load.metrics.capacity)
    shared = [name for name in steady if all(name in each.loads for each in starts)]
    lightest = sorted(shared, key=lambda name: starts[0].loads[name].metrics.mean_in_flight)[:1]
    series = [[each.server.anchor_step_ms for each in starts]]
    series += [[each.loads[name].metrics.chunk_gap_p50_ms for each in starts] for name in lightest]
    logs = [[math.log(value) for value in each if value] for each in series]
    found = [(statistics.variance(each) * (len(each) - 1), len(each) - 1) for each in logs if len(each) > 1]
    return max(found, default=(0.0, 0))


def unequal_conditions(trial: Trial, baseline: Trial | None) -> str | None:
    """In words, what on a cluster may have slowed this search trial and not its baseline."""
    if trial.role != "search" or baseline is None:
        return None
    if neighbours := trial.server.neighbours:
        return f"shared its node with {counted(neighbours, 'other trial')}, where the baseline ran alone"
    return "ran on another host than the baseline" if trial.server.host != baseline.server.host else None


def log_deviations(
    metric: str, ours: list[Timing], theirs: list[Timing] | None, limits: dict[str, float], seed: int
) -> Floats | None:
    """A bootstrap over requests: for each resample, the log of its metric over the measured one.

    With `theirs`, it is of the ratio of ours to theirs, and both sides get the same requests. None for too few
    requests.
    """
    sides = [{each.position: each for each in side if _usable(each, metric)} for side in (ours, theirs or ours)]
    shared = [position for position in sides[0] if position in sides[1]]
    if (count := len(shared)) < MIN_PAIRS:
        return None
    estimators = [_estimator([side[each] for each in shared], metric, limits) for side in sides[: 2 if theirs else 1]]

    def log_value(drawn: NDArray[np.int64]) -> Floats:
        top, *bottom = (np.log(np.maximum(estimate(drawn), _TINY)) for estimate in estimators)
        value: Floats = top - sum(bottom)
        return value

    random, rows = np.random.default_rng(seed), min(_RESAMPLES, max(1, _DRAWS_AT_ONCE // count))
    timings = [sides[0][each] for each in shared]
    if any(each.session is not None for each in timings):
        parts = _parts_of_sessions(timings)
        # A bootstrap of few things is too narrow, by as much as the normal law is against Student's t.
        freedom = min(len(parts) - 1, _MANY_PARTS)
        draw, widening = functools.partial(_drawn_in_parts, parts), _student_t(freedom) / 1.96
        widening *= math.sqrt(len(parts) / (len(parts) - 1))
    else:
        draw, widening = functools.partial(_drawn_in_strata, _places_by([each.stratum for each in timings])), 1.0
    resampled = [log_value(draw((rows, count), random)) for _ in range(0, _RESAMPLES, rows)]
    return widening * (np.concatenate(resampled) - log_value(np.arange(count)[None]))


def _parts_of_sessions(timings: list[Timing]) -> list[list[int]]:
    """The places of each session's timings. Long ones are cut, since one or two cannot show how they vary."""
    longest = max(1, len(timings) // _LEAST_PARTS)
    sessions = _places_by([-1 - place if each.session is None else each.session for place, each in enumerate(timings)])
    return [each[at : at + longest] for each in sessions for at in range(0, len(each), longest)]


def _drawn_in_parts(parts: list[list[int]], shape: tuple[int, int], random: np.random.Generator) -> NDArray[np.int64]:
    """Rows of places, drawn in whole parts."""
    sizes = np.array(list(map(len, parts)))
    # The parts run on from row to row. Twice as many as fill the rows on average are nearly always enough.
    picked = random.integers(len(parts), size=2 * shape[0] * len(parts))
    ends = np.cumsum(sizes[picked])
    within = np.arange(ends[-1]) - np.repeat(ends, sizes[picked])
    return np.resize(np.concatenate(parts)[np.repeat(np.cumsum(sizes)[picked], sizes[picked]) + within], shape)


def _drawn_in_strata(strata: list[list[int]], shape: tuple[int, int], random: np.random.Generator) -> NDArray[np.int64]:
    """Rows of places in which each stratum keeps its share."""
    rows, count = shape
    drawn = random.integers(count, size=shape)
    if len(strata) > 1:
        # A share is kept only to within a request or so, so one draw for each is left free.
        is_free = random.random(shape) < len(strata) / count
        for places in strata:
            own = random.choice(places, (rows, len(places)))
            drawn[:, places] = np.where(is_free[:, places], drawn[:, places], own)
    return drawn


def _places_by(keys: Iterable[object]) -> list[list[int]]:
    places = defaultdict(list)
    for place, key in enumerate(keys):
        places[key].append(place)
    return list(places.values())


def capacity_margins(metrics: Metrics) -> tuple[float, float]:
    """In logs: how far below and above a start's sustained rate, which is not 0, its interval reaches."""
    capacity, rate = metrics.capacity, metrics.value(SUSTAINED)
    assert capacity and rate
    return math.log(rate / capacity.low), math.log(capacity.high / rate) if capacity.high else _UNBOUNDED


def ratio_margin(ours: Metrics, theirs: Metrics) -> float:
    """The same for the ratio of two sustained rates. Both err to the low side alike, so it is even."""
    return math.hypot(*(statistics.fmean(capacity_margins(each)) for each in (ours, theirs)))


def sensitivity(metric: str, loads: Iterable[Metrics]) -> float:
    """By how many percent a metric moves for each percent of a start's speed."""
    found = [each.capacity.sensitivity for each in loads if each.capacity and metric == SUSTAINED]
    return statistics.fmean(found or [1.0])


def distinct_rounds(rounds: list[list[Timing]]) -> float:
    """How many rounds' worth of different requests these hold. One that is sent again does not narrow an interval."""
    return len({timing.line for each in rounds for timing in each}) * len(rounds) / sum(map(len, rounds))


def _usable(timing: Timing, metric: str) -> bool:
    if metric in _SHARES:
        return True
    if metric not in LATENCY_METRICS:
        return timing.outcome in ("completed", "timeout")
    latency = LATENCY_METRICS[metric][0]
    has_sample = bool(timing.gaps) if latency in PER_CHUNK else latency != "tpot" or timing.tpot_s is not None
    return timing.outcome == "completed" and has_sample


def _estimator(timings: list[Timing], metric: str, limits: dict[str, float]) -> Estimator:
    if metric in _SHARES:
        return _ratio_of_sums(*np.array([_SHARES[metric](timing) for timing in timings], dtype=np.float64).T)
    if metric not in LATENCY_METRICS:
        # Little's law: at a fixed concurrency, a rate is work over the time that requests take.
        work = np.array([_work(timing, metric, limits) for timing in timings], dtype=np.float64)
        return _ratio_of_sums(work, np.array([each.end_s - each.start_s + each.idle_s for each in timings]))
    latency, statistic = LATENCY_METRICS[metric]
    values, weights = samples_ms(timings, latency)
    if weights is None:
        if statistic == "mean":
            return lambda drawn: values[drawn].mean(axis=1)
        return lambda drawn: np.percentile(values[drawn], PERCENTILES[statistic], axis=1)
    # A request's chunks are drawn together, since they are not independent.
    owners = np.repeat(np.arange(len(timings)), [len(timing.gaps) // 8 for timing in timings])
    if statistic == "mean":
        return _ratio_of_sums(*(np.bincount(owners, each).astype(np.float64) for each in (values * weights, weights)))
    return _chunk_percentile(values, weights, owners, PERCENTILES[statistic] / 100)


def _ratio_of_sums(top: Floats, bottom: Floats) -> Estimator:
    return lambda drawn: top[drawn].sum(axis=1) / np.maximum(bottom[drawn].sum(axis=1), _TINY)


def _chunk_percentile(values: Floats, weights: Floats, owners: NDArray[np.int64], level: float) -> Estimator:
    """Estimate a percentile of chunks from each request's histogram, whose bins are finest around that percentile."""
    spread = np.linspace(-1, 1, _BINS) ** 3
    levels = level + spread * np.where(spread < 0, level, 1 - level)
    edges = np.quantile(values, np.clip(levels, 0, 1), weights=weights, method="inverted_cdf")
    count = int(owners[-1]) + 1
    bins = np.minimum(np.searchsorted(edges, values), _BINS - 1)
    below = np.bincount(owners * _BINS + bins, weights, count * _BINS).reshape(count, _BINS).cumsum(axis=1)

    def estimate(drawn: NDArray[np.int64]) -> Floats:
        cells = (drawn + count * np.arange(len(drawn))[:, None]).ravel()
        total = np.bincount(cells, minlength=drawn.size).reshape(drawn.shape) @ below
        value: Floats = edges[(total >= level * total[:, -1:]).argmax(axis=1)]
        return value

    return estimate


def _work(timing: Timing, metric: str, limits: dict[str, float]) -> float:
    if timing.outcome != "completed":
        return 0
    if metric == "output_tokens_per_s":
        return timing.output_tokens
    return metric == "requests_per_s" or within_limits(timing, limits)
