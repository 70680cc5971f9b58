"""Let a study go on that was stored before loads had the trace's mix and its tool time, and rates were plain counts."""

import dataclasses

from msgspec import UNSET
from msgspec.structs import replace

from tuner.plan.loads import plan_schedule
from tuner.plan.prepare import Plan
from tuner.replay.rates import stream_seconds
from tuner.search.confirmation import judge_round
from tuner.search.ranking import judge
from tuner.store.reader import Store
from tuner.study.metrics import RATE_METRICS
from tuner.study.results import LoadResult, Study, Trial, baseline_of
from tuner.study.schema import StudySpec
from tuner.trace.request import Send


def is_from_before(stored: Study) -> bool:
    return (
        any(map(_has_estimated_rates, baseline.loads.values())) if (baseline := baseline_of(stored.trials)) else False
    )


def _as_stated(plan: Plan) -> Plan:
    """The plan of a release whose turns did not wait for tools, and had a session only where the trace names one."""
    trace = plan.trace
    if not (trace.inferred or any(request.tool_s for request in trace.requests)):
        return plan
    requests = [replace(each, tool_s=0.0, session=trace.stated_session(each)) for each in trace.requests]
    trace = dataclasses.replace(trace, requests=requests)
    return dataclasses.replace(plan, trace=trace, schedule=plan_schedule(plan.spec, trace)[1])


def as_stored(plan: Plan, stored: Study) -> Plan:
    """The plan, less its tool time and its inferred sessions if the study's baseline was measured without."""
    if stored.setup.schedule_sha256 == plan.schedule.sha256 or not baseline_of(stored.trials):
        return plan
    older = _as_stated(plan)
    return older if stored.setup.schedule_sha256 == older.schedule.sha256 or is_from_before(stored) else plan


def as_measured(plan: Plan, stored: Study, store: Store) -> Plan:
    """With the loads and the requests that its baseline got, which the same file no longer gives."""
    baseline, requests = baseline_of(stored.trials), {each.line: each for each in plan.trace.requests}
    assert baseline is not None
    loads = store.with_timings(stored, baseline).loads
    sends = {
        name: [Send(t.position, requests[t.line], 0.0 if load.metrics.concurrency else t.due_s) for t in load.timings]
        for name, load in loads.items()
    }
    spec, schedule, _ = plan_schedule(plan.spec.model_copy(update={"loads": stored.spec.loads}), plan.trace, sends)
    return dataclasses.replace(plan, spec=spec, schedule=schedule)


def recounted(spec: StudySpec, trials: list[Trial]) -> list[Trial]:
    """Count such trials' rates as new ones will be counted, and judge them again. Returns those that changed."""
    old = [trial for trial in trials if any(map(_has_estimated_rates, trial.loads.values()))]
    for trial in old:
        for load in trial.loads.values():
            _recount(load)
        if trial.state in ("complete", "pruned"):
            baseline = trial if trial.against is None else trials[trial.against]
            if trial.role == "confirmation" and trial.speculative_config:
                judge_round(spec, trials[: trial.number], trial, baseline)
            else:
                judge(spec, trial, baseline)
    return old


def _has_estimated_rates(load: LoadResult) -> bool:
    return load.metrics.answers is UNSET


def _recount(load: LoadResult) -> None:
    """Safe to repeat."""
    if load.metrics.concurrency and load.metrics.completed:
        seconds = stream_seconds(load.metrics.peak_in_flight, load.timings)
        scale = load.metrics.completed / seconds / load.metrics.requests_per_s
        for metrics in (load.metrics, *(each for named in load.segments.values() for each in named.values())):
            for name in RATE_METRICS:
                setattr(metrics, name, getattr(metrics, name) * scale)
