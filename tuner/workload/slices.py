"""Give each load of a study its own slice of the trace, where the trace is long enough."""

import bisect
import itertools
from collections.abc import Collection

from msgspec.structs import replace

from tuner.study.document import PlacedError
from tuner.study.schema import Load
from tuner.workload.arrivals import poisson_times, recorded_sends
from tuner.workload.request import LoadPlan, Request, Send

# Bounds what is shipped to a worker for a closed loop that only its duration limits.
_MAX_CLOSED_REQUESTS = 20_000
_MIN_CLOSED_REQUESTS = 10


def plan_loads(
    loads: list[Load], requests: list[Request], seed: int, confirmed: Collection[str] = ()
) -> dict[str, LoadPlan]:
    """Closed loops without a bound leave enough of the trace to run the `confirmed` loads again."""
    sends = _recorded_loads(loads, requests)
    used = {send.request.line for each in sends.values() for send in each}
    unused = [request for request in requests if request.line not in used]
    # Once the unused requests run out, a load takes those that were used longest ago.
    pool = itertools.cycle(unused + [request for request in requests if request.line in used])

    due_times = {load.name: _poisson(load, len(requests), seed) for load in loads if load.rate}
    due_times |= {
        load.name: [0.0] * min(load.requests, len(requests)) for load in loads if load.concurrency and load.requests
    }
    unbounded = [load for load in loads if load.concurrency and not load.requests]
    spare = len(unused) - sum(len(times) for times in due_times.values())
    spare -= sum(len(each) for name, each in (sends | due_times).items() if name in confirmed)
    for load in unbounded:
        least = max(_MIN_CLOSED_REQUESTS, 2 * (load.concurrency or 1))
        share = spare // sum(1 + (each.name in confirmed) for each in unbounded)
        count = min(len(requests), max(least, min(share, _MAX_CLOSED_REQUESTS)))
        due_times[load.name] = [0.0] * count

    order = {request.line: position for position, request in enumerate(requests)}
    for load in loads:
        if times := due_times.get(load.name):
            taken = sorted(itertools.islice(pool, len(times)), key=lambda request: order[request.line])
            sends[load.name] = [Send(position, each, times[position]) for position, each in enumerate(taken)]
    return {
        load.name: LoadPlan(
            sends[load.name],
            concurrency=load.concurrency,
            send_for_s=load.duration_s if load.concurrency else None,
            deadline_s=load.deadline_s,
        )
        for load in loads
    }


def plan_confirmation(plans: dict[str, LoadPlan], names: list[str], requests: list[Request]) -> dict[str, LoadPlan]:
    """The named loads on the same schedule, with the unused requests that follow each one's own in the trace."""
    order = {request.line: position for position, request in enumerate(requests)}
    searched = {send.request.line for plan in plans.values() for send in plan.sends}
    again: set[int] = set()
    confirmation = {}
    for name in names:
        sends = plans[name].sends
        after = order[sends[-1].request.line] + 1
        # Where the trace runs out, requests of the search come before those that this server has seen.
        pool = sorted(requests[after:] + requests[:after], key=lambda each: (each.line in again, each.line in searched))
        taken = sorted(pool[: len(sends)], key=lambda request: order[request.line])
        again.update(request.line for request in taken)
        fresh = [replace(send, request=request) for send, request in zip(sends, taken, strict=True)]
        confirmation[name] = replace(plans[name], sends=fresh)
    return confirmation


def repeated_requests(plans: dict[str, LoadPlan]) -> int:
    """How many sends repeat a request of another load."""
    lines = [send.request.line for plan in plans.values() for send in plan.sends]
    return len(lines) - len(set(lines))


def _poisson(load: Load, available: int, seed: int) -> list[float]:
    times = poisson_times(load.rate or 1.0, f"{seed}:{load.name}")
    in_time = itertools.takewhile(lambda time: time < load.duration_s, times)
    return list(itertools.islice(in_time, min(load.requests or available, available)))


def _recorded_loads(loads: list[Load], requests: list[Request]) -> dict[str, list[Send]]:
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
        sends[load.name] = list(recorded_sends(requests[window.start : window.stop], load.speed))
    return sends


def _window(times: list[float], start_s: float, width: float, most: int | None, earliest: int = 0) -> range:
    first = bisect.bisect_left(times, start_s, earliest)
    return range(first, max(first, bisect.bisect_left(times, start_s + width)))[:most]
