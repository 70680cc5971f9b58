"""The time that a load's rates are taken over, free of its ramp-up and drain."""

import numpy as np

from tuner.replay.collect import Replayed
from tuner.study.latency import Floats, chunks_of
from tuner.study.timing import Timing
from tuner.workload.request import LoadPlan

_MIN_OWN_GAPS = 8
_MIN_STEP_S = 0.001


def steady_seconds(plan: LoadPlan, replayed: Replayed, timings: list[Timing]) -> float | None:
    """How long a closed loop's work would take with every stream always busy; None if it is too short to tell.

    From the first completion until a stream runs dry, all streams are busy. The share of the work that was done in
    that window scales it up to the whole. Counting the window's completions instead would favour short requests.
    """
    if plan.concurrency == 1:
        return duration_s(timings)
    # Decided by the plan, not by the timings, so that every config of a study is measured the same way.
    sent = {timing.position for timing in timings}
    conversations = len({send.conversation for send in plan.sends if send.position in sent})
    if replayed.idle_s is None or conversations < 2 * (plan.concurrency or 1):
        return None
    completed = [timing for timing in timings if timing.outcome == "completed"]
    end_s = replayed.idle_s
    start_s = min((timing.end_s for timing in completed if timing.end_s >= replayed.full_s), default=end_s)
    if start_s >= end_s:
        return None
    # A request's work is its time from first to last token, and one step for the first token.
    first = np.array([timing.first_token_s for timing in completed], dtype=np.float64)
    last = np.array([timing.last_token_s for timing in completed], dtype=np.float64)
    busy_gaps = np.concatenate([np.empty(0), *(_split_gaps(timing, end_s)[0] for timing in completed if timing.gaps)])
    step_s = max(float(busy_gaps.mean()) if len(busy_gaps) else 0.0, _MIN_STEP_S)
    inside = np.clip(np.minimum(last, end_s) - np.maximum(first, start_s), 0, None).sum()
    inside += step_s * np.count_nonzero((first > start_s) & (first <= end_s))
    whole = sum(step_s + _decode_s_at_full_load(timing, end_s, step_s) for timing in completed)
    return float((end_s - start_s) * whole / inside) if inside else None


def _split_gaps(timing: Timing, moment_s: float) -> tuple[Floats, Floats]:
    """The gaps that ended by this moment, and the later ones, scaled to fill the time from first to last token."""
    first_s, last_s = timing.first_token_s or 0.0, timing.last_token_s or 0.0
    gaps = chunks_of(timing.gaps)[0]
    # The gaps of several choices overlap in time.
    gaps *= (last_s - first_s) / (gaps.sum() or 1)
    count = len(gaps) if last_s <= moment_s else int(np.searchsorted(first_s + np.cumsum(gaps), moment_s, "right"))
    return gaps[:count], gaps[count:]


def _decode_s_at_full_load(timing: Timing, idle_s: float, step_s: float) -> float:
    """Steps get faster as the batch drains, so those after `idle_s` count at the earlier pace."""
    first_s, last_s = timing.first_token_s or 0.0, timing.last_token_s or 0.0
    if last_s <= idle_s or not timing.gaps:
        return last_s - first_s
    before, after = _split_gaps(timing, idle_s)
    return float(before.sum() + len(after) * (before.mean() if len(before) >= _MIN_OWN_GAPS else step_s))


def unsaturated_seconds(plan: LoadPlan, timings: list[Timing]) -> float:
    """An open loop that keeps up completes requests as they arrive, and the wait for the last answers is no work lost.

    That wait is forgiven up to the length of the arrivals; a mere burst shows no rate of arrival.
    """
    arrivals_s = plan.sends[-1].due_s * len(plan.sends) / max(1, len(plan.sends) - 1)
    return max(arrivals_s, duration_s(timings) - arrivals_s)


def duration_s(timings: list[Timing]) -> float:
    return max((timing.end_s for timing in timings), default=0.0)


def peak_in_flight(timings: list[Timing]) -> int:
    starts = np.sort([timing.sent_s for timing in timings if timing.sent_s is not None])
    ends = np.sort([timing.end_s for timing in timings if timing.sent_s is not None])
    return int(np.max(np.arange(1, len(starts) + 1) - np.searchsorted(ends, starts, side="right"), initial=0))
