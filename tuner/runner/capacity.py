"""Measure a load with an SLO on a running server: run the steps that the rate search asks for."""

import functools
import math
import uuid
from collections.abc import Callable, Set
from dataclasses import dataclass

from msgspec.structs import replace

from tuner.engine.api import Api
from tuner.engine.metrics import wait_until_idle
from tuner.replay.loads import plan_loads
from tuner.replay.protocol import Target
from tuner.replay.rate_search import STEPS_UNAIDED, RateSearch
from tuner.replay.rate_step import Step, Watch, observe, sends_of
from tuner.replay.run import Transcript, most_processes, processes_for, replay
from tuner.runner.measure import answer_counts, measure_load, target_of
from tuner.study.metrics import SUSTAINED, RateStep, Timing
from tuner.study.results import LoadResult
from tuner.study.schema import MIN_DRAIN_S, Load
from tuner.trace.request import LoadPlan, Request, Send
from tuner.trace.spool import Spool
from tuner.trace.trace import Trace

# The last requests of a step get at least this many mean latencies to end in.
_DRAIN_LATENCIES = 10
_LAG_SHARE = 0.05


@dataclass(frozen=True)
class _Measured:
    step: RateStep
    load: LoadResult
    answers: Transcript


def measure_capacity(
    load: Load,
    plan: LoadPlan,
    bodies: Spool,
    search: RateSearch,
    *,
    seed: str,
    salt: str,
    before_step: Callable[[Step], tuple[Target, Set[int]]],
    on_progress: Callable[[Step, int], None],
    after_step: Callable[[list[Send], LoadResult], None] = lambda sent, result: None,
    processes: int | None = None,
    answers: Transcript | None = None,
) -> LoadResult:
    """Search the load's sustained rate on the plan's requests.

    `before_step` gives the server, and the lines that it must not get. The result has the metrics of the step nearest
    to the sustained rate, and one timing and one answer for each request that any step sent.
    """
    slo, requests, measured, least = load.slo or {}, [send.request for send in plan.sends], list[_Measured](), 1
    while step := search.ask():
        target, skipped = before_step(step)
        history, sends = sends_of(step, requests, seed, skipped)
        own, watch, transcript = _plan_of(load, step, sends), Watch(step, slo, sends), Transcript()
        # No step finds another's prompts in the prefix cache.
        own_salt, progress = f"{salt}:{len(measured)}", functools.partial(on_progress, step)
        if history:
            waiting = functools.partial(_not_begun, progress)
            before = LoadPlan(history, math.ceil(step.in_flight), deadline_s=own.deadline_s)
            replay(target, before, bodies, salt=own_salt, processes=1, limits={}, on_progress=waiting)
        result = measure_load(
            target,
            own,
            bodies,
            salt=own_salt,
            processes=processes or max(least, processes_for(own, step.in_flight)),
            limits=slo,
            on_progress=progress,
            leave_out_too_long=True,
            answers=None if answers is None else transcript,
            enough=watch.is_clear,
        )
        after_step([*history, *(sends[timing.position] for timing in result.timings)], result)
        if result.metrics.timeouts:
            wait_until_idle(Api(target.url, target.api_key))
        if slo.keys() & (result.metrics.lagged or {}):
            least = min(2 * result.metrics.client_processes, most_processes())
        search.tell(step, seen := observe(step, slo, sends, result.timings, watch.missed))
        measured.append(_Measured(seen.summary, result, transcript))

    rate, capacity = search.result()
    measured.sort(key=lambda each: _distance(each.step, rate))
    nearest = measured[0].load
    metrics = replace(nearest.metrics, sustained_requests_per_s=rate, capacity=capacity)
    # The client's lag is in the latency that binds, and so in the rate.
    lagged, limit = dict(metrics.lagged or {}), capacity.limit or ""
    if limit in slo and (share := lagged.get(limit, 0) / slo[limit] * (capacity.sensitivity - 1)) > _LAG_SHARE:
        metrics.lagged = lagged | {SUSTAINED: share * rate}
    timings = _one_for_each_request(requests, measured, answers)
    if answers is not None:
        metrics = metrics.updated(answer_counts(plan, bodies, answers))
    return LoadResult(metrics, nearest.segments, timings)


def capacity_of(
    api: Api, load: Load, trace: Trace, *, seed: int, processes: int | None, on_progress: Callable[[Step, int], None]
) -> LoadResult:
    """The same on a server that someone else has started."""
    target = target_of(api)
    return measure_capacity(
        load,
        plan_loads([load], trace.requests, seed)[0][load.name],
        trace.bodies,
        RateSearch(load, None, STEPS_UNAIDED),
        seed=str(seed),
        # The server may have seen this trace before.
        salt=uuid.uuid4().hex,
        before_step=lambda step: (target, set()),
        on_progress=on_progress,
        processes=processes,
    )


def _not_begun(progress: Callable[[int], None], _history_sent: int) -> None:
    progress(0)


def _plan_of(load: Load, step: Step, sends: list[Send]) -> LoadPlan:
    if step.rate is None:
        return LoadPlan(sends, concurrency=1, send_for_s=load.duration_s, deadline_s=load.deadline_s)
    drain_s = load.drain_s or max(MIN_DRAIN_S, sends[-1].due_s, _DRAIN_LATENCIES * step.latency_s)
    return LoadPlan(sends, deadline_s=sends[-1].due_s + drain_s)


def _distance(step: RateStep, rate: float) -> tuple[bool, bool, float]:
    """Orders steps by how well they show the server at `rate`. For a rate of 0 that is one request at a time."""
    if not rate or not step.rate:
        return bool(rate or step.rate), False, -step.requests
    return False, step.outcome != "met", abs(math.log(step.rate / rate))


def _one_for_each_request(
    requests: list[Request], measured: list[_Measured], answers: Transcript | None
) -> list[Timing]:
    """Each request's first timing that completed, or else its first. Fills `answers` to match.

    Their positions are the load's, so that configs can be compared request by request whatever steps they took.
    """
    positions = {request.line: position for position, request in enumerate(requests)}
    chosen: dict[int, tuple[Timing, Transcript]] = {}
    sent = [(timing, each.answers) for each in measured for timing in each.load.timings]
    for timing, transcript in sorted(sent, key=lambda each: each[0].outcome != "completed"):
        chosen.setdefault(positions[timing.line], (timing, transcript))
    for position, (timing, transcript) in chosen.items():
        if answers is not None and timing.position in transcript:
            answers.add({position: transcript[timing.position]})
    return [replace(chosen[position][0], position=position) for position in sorted(chosen)]
