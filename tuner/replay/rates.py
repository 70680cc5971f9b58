"""The stretch of a load over which rates are taken, and whether the server kept up."""

import statistics
from dataclasses import dataclass

import numpy as np

from tuner.replay.collect import Replayed
from tuner.study.latency import chunks_of, request_latency_ms
from tuner.study.timing import Timing
from tuner.workload.request import LoadPlan


@dataclass(frozen=True)
class Window:
    start_s: float
    end_s: float
    steady: bool
    """Whether ramp-up and drain lie outside it."""

    def share(self, timing: Timing) -> float:
        """How much of a completed request, counted in tokens, arrived inside the window."""
        return _share_by(timing, self.end_s) - _share_by(timing, self.start_s)


def rate_window(plan: LoadPlan, replayed: Replayed, timings: list[Timing]) -> Window:
    """For a closed loop, from its first completion until its first stream runs dry. Else the whole load.

    Both ends then find every stream busy, so the work in flight at one makes up for that at the other.
    """
    whole = Window(0.0, max((timing.end_s for timing in timings), default=0.0), steady=plan.concurrency == 1)
    if not plan.concurrency or whole.steady or replayed.idle_s is None:
        return whole
    # Decided by the plan, not by the timings, so that every config of a study is measured the same way.
    sent = {timing.position for timing in timings}
    if len({send.conversation for send in plan.sends if send.position in sent}) < 2 * plan.concurrency:
        return whole
    ends = (timing.end_s for timing in timings if timing.outcome == "completed" and timing.end_s >= replayed.full_s)
    start_s = min(ends, default=replayed.idle_s)
    return Window(start_s, replayed.idle_s, steady=True) if start_s < replayed.idle_s else whole


def _share_by(timing: Timing, moment_s: float) -> float:
    first_s, last_s = timing.first_token_s or 0.0, timing.last_token_s or 0.0
    if moment_s >= last_s:
        return 1.0
    if moment_s < first_s:
        return 0.0
    gaps, tokens = chunks_of(timing.gaps)
    if not gaps.sum():
        return (moment_s - first_s) / (last_s - first_s)
    times = np.cumsum([0.0, *gaps]) / gaps.sum() * (last_s - first_s) + first_s
    left = tokens.sum() - np.interp(moment_s, times, np.cumsum([0.0, *tokens]))
    return float(1 - left / max(timing.output_tokens, tokens.sum()))


def peak_in_flight(timings: list[Timing]) -> int:
    starts = np.sort([timing.sent_s for timing in timings if timing.sent_s is not None])
    ends = np.sort([timing.end_s for timing in timings if timing.sent_s is not None])
    return int(np.max(np.arange(1, len(starts) + 1) - np.searchsorted(ends, starts, side="right"), initial=0))


def saturated(timings: list[Timing]) -> bool:
    """Whether an open loop's backlog grew: requests timed out, or each waited longer than the one before."""
    if any(timing.outcome == "timeout" for timing in timings):
        return True
    completed = sorted((timing for timing in timings if timing.outcome == "completed"), key=lambda each: each.due_s)
    third = len(completed) // 3
    if third < 3:
        return False
    # The latency of a request of typical length, so that a run of long answers is not taken for a backlog.
    tokens = statistics.median(timing.output_tokens for timing in completed)

    def typical(part: list[Timing]) -> tuple[float, float]:
        ttft_s = statistics.median(request_latency_ms(timing, "ttft") or 0.0 for timing in part) / 1000
        tpot_s = statistics.median(timing.tpot_s or 0.0 for timing in part)
        return statistics.median(timing.due_s for timing in part), ttft_s + tpot_s * (tokens - 1)

    (early_at, early_s), (late_at, late_s) = typical(completed[:third]), typical(completed[-third:])
    return late_s > 1.5 * early_s and late_s - early_s > 0.1 * (late_at - early_at)
