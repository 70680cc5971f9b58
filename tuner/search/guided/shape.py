"""What acceptance alone would do to a timing, if a step took as long as the baseline's."""

import numpy as np

from tuner.search.guided.acceptance import Yield
from tuner.study.latency import Floats
from tuner.study.metrics import LATENCY_METRICS, PERCENTILES
from tuner.study.results import LoadResult

# The first token waits for the step in progress, so some of its time follows the step's.
_FIRST_TOKEN_FOLLOWS = 0.3
_GAP_SPREAD = 0.08
_LOG_TIMES = np.linspace(-4.5, 1, 276)


class Shape:
    """Of one load, from the baseline's own requests."""

    def __init__(self, baseline: LoadResult) -> None:
        completed = [timing for timing in baseline.timings if timing.outcome == "completed"]
        self.positions = [timing.position for timing in completed]
        self._first = np.array([(timing.first_token_s or 0.0) - timing.start_s for timing in completed])
        self._rest = np.array([(timing.last_token_s or 0.0) - (timing.first_token_s or 0.0) for timing in completed])
        self._tpot = np.array([timing.tpot_s or 0.0 for timing in completed])
        self._closed = baseline.metrics["concurrency"] is not None

    def of(self, metric: str, accepted: Yield) -> tuple[float, float]:
        """The time as a share of the baseline's, and how much of it grows with a longer step."""
        # A closed loop's rates are the inverse of its mean latency. An open loop's follow the arrivals.
        latency, statistic = LATENCY_METRICS.get(metric, ("e2e" if self._closed else "arrivals", "mean"))
        if latency == "e2e":
            time = _statistic(self._first + self._rest / accepted.by_request, statistic)
            fixed = _statistic(self._first, statistic) / time
            return time / _statistic(self._first + self._rest, statistic), 1 - fixed * (1 - _FIRST_TOKEN_FOLLOWS)
        if latency == "tpot":
            return _statistic(self._tpot / accepted.by_request, statistic) / _statistic(self._tpot, statistic), 1.0
        if latency == "itl" and statistic == "mean":
            return 1 / accepted.tokens_per_step, 1.0
        if latency == "itl":
            level = PERCENTILES[statistic] / 100
            return _token_percentile(accepted.rates, level) / _token_percentile(np.zeros(1), level), 1.0
        return 1.0, 1.0


def _statistic(values: Floats, statistic: str) -> float:
    if statistic == "mean":
        return max(float(values.mean()), 1e-9)
    # A band around the percentile: a single request's luck would show as a bump at one depth.
    level = PERCENTILES[statistic] / 100
    band, ordered = min(level, 1 - level) / 4, np.sort(values)
    low, high = (round(each * (len(ordered) - 1)) for each in (level - band, level + band))
    return max(float(ordered[low : high + 1].mean()), 1e-9)


def _token_percentile(rates: Floats, level: float) -> float:
    """A token in a chunk of n gets 1/n of the step, so the slow tail is the steps that accepted little."""
    sizes = np.arange(1, len(rates) + 2)
    tokens = -np.diff([1.0, *rates, 0.0]) * sizes
    faster = (1 + np.tanh((_LOG_TIMES[:, None] + np.log(sizes)) / _GAP_SPREAD)) / 2 @ tokens / tokens.sum()
    return float(np.exp(np.interp(level, faster, _LOG_TIMES)))
