"""Choose the requests that each load sends, and when they are due.

A stored study resumes only if its loads still get the same requests, so the choice must not change between versions.
"""

import bisect
import itertools
import math
import random
from collections import Counter
from collections.abc import Collection, Iterator
from typing import TypeVar

from msgspec.structs import replace

from tuner.replay.rate_search import least_requests, requests_without_repeats, usual_seconds
from tuner.replay.sessions import Session, SessionQueue
from tuner.study.document import PlacedError
from tuner.study.schema import MIN_DRAIN_S, Load
from tuner.trace.request import LoadPlan, Request, Send
from tuner.trace.rows import Labels

Turn = TypeVar("Turn")
Rounds = dict[tuple[int, str], LoadPlan]
"""The confirmation's loads, by round and name."""

# Bounds what is shipped to a worker for a closed loop that only its duration limits.
_MAX_CLOSED_REQUESTS = 20_000
_MIN_CLOSED_REQUESTS = 10
# Once a closed loop has this many requests for each stream, the rest are saved for the confirmation's rounds.
_ENOUGH_PER_STREAM = 32
# Percentiles need requests, so a load with fewer streams than this is weighted as if it had this many.
_LEAST_WEIGHT = 3
# Away from the recorded times, the GPUs do not wait out a long build, or a user who is asked for permission.
_MAX_TOOL_S = 10.0
# A load with an SLO takes its part of the trace as a closed loop of this many streams would.
_SLO_WEIGHT = 64


def plan_loads(
    loads: list[Load],
    requests: list[Request],
    seed: int,
    confirmed: Collection[str] = (),
    rounds: int = 1,
    measured: dict[str, list[Send]] | None = None,
) -> tuple[dict[str, LoadPlan], Rounds]:
    """The plans of a study's loads, and of each confirmation round of the `confirmed` ones.

    Each plan gets its own part of the trace, while that lasts. Loads named in `measured` keep the sends given there.
    """
    sends = dict(measured or _recorded_loads(loads, requests))
    queue = SessionQueue(requests, {send.request.line for each in sends.values() for send in each}, seed)
    due_times = {name: [send.due_s for send in each] for name, each in sends.items()}
    sampled = [load for load in loads if load.name not in sends]
    due_times |= {load.name: _poisson_load_times(load, len(requests), seed) for load in sampled if load.rate}
    due_times |= {
        load.name: [0.0] * min(load.requests, len(requests)) for load in sampled if load.concurrency and load.requests
    }
    spare = queue.unused - sum(len(times) for name, times in due_times.items() if name not in sends)
    per_round = sum(len(times) for name, times in due_times.items() if name in confirmed)
    unbounded = [load for load in sampled if load.name not in due_times]
    for load in unbounded:
        for_all_rounds = _share(load, unbounded, confirmed, spare - rounds * per_round, rounds)
        for_one_round = _share(load, unbounded, confirmed, spare - per_round, 1)
        enough = _ENOUGH_PER_STREAM * _weight(load)
        share = for_all_rounds if for_all_rounds >= enough else min(for_one_round, enough)
        least = max(_MIN_CLOSED_REQUESTS, 2 * (load.concurrency or 1))
        if load.slo:
            # A small sample would put the same error into every step, which is worse than a confirmation that reuses.
            unshared = _share(load, unbounded, confirmed, spare, 0)
            least = max(least_requests(load.slo), min(unshared, requests_without_repeats(load)))
        due_times[load.name] = [0.0] * min(len(requests), max(least, min(share, _MAX_CLOSED_REQUESTS)))

    sends |= {load.name: _take_sends(queue, load, due_times[load.name]) for load in sampled}
    plans = {
        load.name: LoadPlan(
            sends[load.name],
            concurrency=load.concurrency,
            send_for_s=usual_seconds(load) if load.slo else load.duration_s if load.concurrency else None,
            deadline_s=load.deadline_s,
        )
        for load in loads
    }
    return plans, {
        (number, load.name): replace(plans[load.name], sends=_take_sends(queue, load, due_times[load.name]))
        for number in range(rounds)
        for load in loads
        if load.name in confirmed
    }


def _weight(load: Load) -> int:
    return _SLO_WEIGHT if load.slo else max(load.concurrency or 1, _LEAST_WEIGHT)


def _share(load: Load, unbounded: list[Load], confirmed: Collection[str], spare: int, rounds: int) -> int:
    """A closed loop's part of the spare requests, in proportion to its streams."""
    return spare * _weight(load) // sum(_weight(each) * (1 + rounds * (each.name in confirmed)) for each in unbounded)


def _take_sends(queue: SessionQueue, load: Load, due_times: list[float]) -> list[Send]:
    if load.slo:
        # Each step of its search takes its own part of these, at its own times.
        requests = [request for session in queue.take(len(due_times)) for request in session]
    elif load.concurrency:
        requests = _one_after_another(queue.take(len(due_times), streams=load.concurrency), load.concurrency)
    else:
        requests = _interleaved(queue.take(len(due_times), span_s=load.duration_s * (load.speed or 1)))
    sends = [
        Send(position, request, due_times[position], tool_s=_tool_s(request, load.speed))
        for position, request in enumerate(requests)
    ]
    # Sessions differ in length, so their requests have no fixed shares.
    if any(request.session for request in requests):
        return sends
    strata = Labels(())
    return [replace(send, stratum=strata[queue.tags_of(send.request)]) for send in sends]


def _tool_s(request: Request, speed: float | None) -> float:
    return request.tool_s / speed if speed else min(request.tool_s, _MAX_TOOL_S)


def _one_after_another(sessions: list[Session], streams: int) -> list[Request]:
    """The last sessions go longest first, so that the streams finish together."""
    last = sorted(sessions[-2 * streams :], key=len, reverse=True)
    return [request for session in (*sessions[: -2 * streams], *last) for request in session]


def _interleaved(sessions: list[list[Turn]]) -> list[Turn]:
    """A session's turns are spread over the whole load, since each must wait for the answer before."""
    placed = [
        ((turn + (number + 0.5) / len(sessions)) / len(session), request)
        for number, session in enumerate(sessions)
        for turn, request in enumerate(session)
    ]
    return [request for _, request in sorted(placed, key=lambda each: each[0])]


def repeated_requests(plans: dict[str, LoadPlan]) -> int:
    """How many sends repeat a request of another load."""
    lines = [send.request.line for plan in plans.values() for send in plan.sends]
    return len(lines) - len(set(lines))


def _poisson_load_times(load: Load, available: int, seed: int) -> list[float]:
    times = _poisson_times(load.rate or 1.0, f"{seed}:{load.name}")
    in_time = itertools.takewhile(lambda time: time < load.duration_s, times)
    return list(itertools.islice(in_time, min(load.requests or available, available)))


def _recorded_loads(loads: list[Load], requests: list[Request]) -> dict[str, list[Send]]:
    """The sends of the loads that replay a window of the trace at its recorded times."""
    times = [request.time or 0.0 for request in requests]
    sends, cursor = {}, 0
    for number, load in enumerate(loads):
        if load.speed is None:
            continue
        if requests[0].time is None:
            message = "`speed` replays arrival times, and the trace has no `time`; use `rate` or `concurrency`"
            raise PlacedError(("loads", number, "speed"), message)
        width = load.duration_s * load.speed
        if load.start_s is None:
            whole = len(_window(times, times[0], width, load.requests))
            # What is left must hold a whole window; else the load starts over.
            left = len(times) - cursor
            fits = left > 0 and (times[cursor] + width <= times[-1] or left >= whole)
            window = _window(times, times[cursor if fits else 0], width, load.requests, cursor if fits else 0)
        else:
            window = _window(times, load.start_s, width, load.requests)
        if not window:
            message = f"no request arrives in this window; the trace's arrivals end at {times[-1]:g} s"
            raise PlacedError(("loads", number, "start_s"), message)
        cursor = max(cursor, window.stop)
        sends[load.name] = list(_recorded_sends(requests[window.start : window.stop], load.speed))
    return sends


def _window(times: list[float], start_s: float, width: float, most: int | None, earliest: int = 0) -> range:
    first = bisect.bisect_left(times, start_s, earliest)
    return range(first, max(first, bisect.bisect_left(times, start_s + width)))[:most]


def plan_single_load(
    trace: list[Request],
    *,
    concurrency: int | None,
    speed: float | None,
    rate: float | None,
    requests: int | None,
    duration_s: float | None,
    drain_s: float | None,
    timeout_s: float,
    seed: int,
) -> LoadPlan:
    """The one load of `spectune replay`: `requests` sends, or else the trace once. A short trace is repeated."""
    count = requests or len(trace)
    if rate and duration_s:
        in_time = itertools.takewhile(lambda time: time < duration_s, _poisson_times(rate, str(seed)))
        count = sum(1 for _ in itertools.islice(in_time, count))
    if rate and (requests or duration_s) and any(request.tool_s for request in trace):
        sent = _fitting_sessions(trace, count, count / rate, seed)
    else:
        sent = _laps(trace, count, seed, is_recorded=bool(speed), may_stop_early=bool(concurrency and duration_s))
    timed = zip(sent, _due_times(trace, speed, rate, seed), strict=False)
    sends = (
        Send(position, request, due_s, lap, _tool_s(request, speed))
        for position, ((request, lap), due_s) in enumerate(timed)
    )
    if concurrency:
        deadline_s = duration_s + (drain_s or max(duration_s, MIN_DRAIN_S)) if duration_s else None
        return LoadPlan(list(sends), concurrency, send_for_s=duration_s, deadline_s=deadline_s, timeout_s=timeout_s)
    due = list(itertools.takewhile(lambda send: duration_s is None or send.due_s < duration_s, sends))
    last_s = _last_due_s(due)
    return LoadPlan(due, deadline_s=last_s + (drain_s or max(last_s, MIN_DRAIN_S)), timeout_s=timeout_s)


def _laps(
    trace: list[Request], count: int, seed: int, *, is_recorded: bool, may_stop_early: bool
) -> list[tuple[Request, int]]:
    """Requests and their laps: the whole trace as often as it fits, and then a part."""
    whole, rest = divmod(count, len(trace))
    laps = [trace] * whole + [trace[:rest]]
    if not is_recorded and (rest or may_stop_early):
        # A file may be sorted by kind, so its beginning does not stand for it.
        mixed = [request for session in SessionQueue(trace, set(), seed).take(len(trace)) for request in session]
        chosen = {request.line for request in mixed[:rest]}
        laps[-1] = [request for request in trace if request.line in chosen]
        laps = [mixed] * whole + [mixed[:rest]] if may_stop_early else laps
    return [(request, lap) for lap, each in enumerate(laps) for request in each]


def _fitting_sessions(trace: list[Request], count: int, span_s: float, seed: int) -> list[tuple[Request, int]]:
    """Requests and their laps, from parts of sessions that fit the time. Whole ones would hold up the rate."""
    queue, laps, parts = SessionQueue(trace, set(), seed), Counter[object](), []
    while count:
        for session in queue.take(count, span_s=span_s):
            name = session[0].session or session[0].line
            parts.append([(request, laps[name]) for request in session])
            laps[name] += 1
            count -= len(session)
    return _interleaved(parts)


def _last_due_s(sends: list[Send]) -> float:
    """When the last request of an open loop would go if answers took no time, and only tools did."""
    latest: dict[object, float] = {}
    for send in sends:
        latest[send.conversation] = max(send.due_s, latest.get(send.conversation, -math.inf) + send.tool_s)
    return max(latest.values())


def _due_times(trace: list[Request], speed: float | None, rate: float | None, seed: int) -> Iterator[float]:
    if rate:
        return _poisson_times(rate, str(seed))
    if not speed:
        return itertools.repeat(0.0)
    recorded = [send.due_s for send in _recorded_sends(trace, speed)]
    # The next lap starts one mean gap after this one's last request.
    period = recorded[-1] * len(trace) / max(1, len(trace) - 1)
    return (lap * period + time for lap in itertools.count() for time in recorded)


def _poisson_times(rate: float, seed: str) -> Iterator[float]:
    draws = random.Random(seed)
    return itertools.accumulate((draws.expovariate(rate) for _ in itertools.count()), initial=0.0)


def _recorded_sends(requests: list[Request], speed: float) -> Iterator[Send]:
    start = requests[0].time or 0.0
    for position, request in enumerate(requests):
        yield Send(position, request, ((request.time or 0.0) - start) / speed, tool_s=_tool_s(request, speed))
