"""A study's stored trials under another question, judged and decided by the code that gave its verdict."""

import copy
import math
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Self

import pydantic
from msgspec.structs import replace

from tuner.errors import InputError
from tuner.report.figures import shared_load
from tuner.report.fleet import fleet_load
from tuner.search.confirmation import judge_round
from tuner.search.constraints import check_constraints, feasibility
from tuner.search.contenders import to_confirm
from tuner.search.noise import measured_noise
from tuner.search.ranking import gain_of, judge, objective_value, oriented_ratio
from tuner.search.standing import rival_gains, searched_gain, standing
from tuner.search.verdict import decide
from tuner.store.reader import Store
from tuner.study.metrics import SUSTAINED, Capacity, Metrics, RateStep
from tuner.study.names import at_load, limit_name, metric_at, metric_name, sentence
from tuner.study.results import Study, Trial, Verdict, VerdictName, baseline_of, current_of
from tuner.study.schema import Constraint, Fleet, StudySpec
from tuner.study.space import BASELINE
from tuner.study.wording import candidate_label, number_text

# Intervals take a bootstrap for each limit and load, so only this many of the search's best trials get them.
_WITH_INTERVALS = 40
# A step that served less than this share of its arrivals had a growing queue, whatever its latencies.
_KEPT_UP = 0.9
_NAMED = 4
_UNFINISHED = "Nothing that was measured qualifies, but the search did not finish."


class Limit(NamedTuple):
    """One limit of one constraint."""

    metric: str
    load: str | None
    kind: str
    value: float


class Question(NamedTuple):
    """The parts of a study file that can be changed without measuring again."""

    metric: str
    load: str | None
    """None keeps the objective's loads where it can."""
    min_gain: float
    limits: list[Limit]
    slo: dict[str, float]
    """Of the load that replicas are counted at."""
    requests_per_s: float | None
    gpu_hour_usd: float | None

    @classmethod
    def of(cls, study: Study) -> Self:
        """The question that the study itself asked."""
        spec, fleet = study.spec, study.spec.fleet or Fleet()
        limits = [Limit(each.metric, each.load, *limit) for each in spec.constraints for limit in each.limits.items()]
        slo, objective = spec.slo_loads.get(fleet_load(study) or "", {}), spec.objective
        return cls(objective.metric, None, objective.min_gain, limits, slo, fleet.requests_per_s, fleet.gpu_hour_usd)


@dataclass(frozen=True)
class WhatIf:
    """The answer to a `Question`."""

    basis: Literal["verdict", "fresh starts", "search", "nothing"]
    """What it rests on. `verdict` is the study's own, and with `nothing` the trials cannot tell."""
    study: Study
    """As it would be stored, had it asked this and measured the same."""
    gaps: list[str] = field(default_factory=list)
    """Sentences on what was not measured, or could be noise."""


def what_if(store: Store, study: Study, question: Question) -> WhatIf:
    """It leaves `study` as it is. A question that no study file could ask raises InputError."""
    if (baseline := baseline_of(study.trials)) is None:
        return WhatIf("nothing", replace(study, verdict=None), ["The baseline has not been measured."])
    spec, own = _spec_for(study, baseline, question), Question.of(study)
    same_goal = (spec.objective.metric, spec.objective_weights) == (own.metric, study.spec.objective_weights)
    same_rules = (question.min_gain, question.limits, question.slo) == (own.min_gain, own.limits, own.slo)
    if study.verdict and same_goal and same_rules:
        return WhatIf("verdict", replace(study, spec=spec))

    is_searched = study.verdict is not None and study.verdict.name != "inconclusive"
    study = replace(study, spec=spec, verdict=None, trials=copy.deepcopy(study.trials))
    if question.slo != own.slo and (load := fleet_load(study)):
        for trial in study.trials:
            _move_slo(trial, load, own.slo, question.slo)
        if load not in study.trials[baseline.number].loads:
            tried = _lowest_rate(baseline.loads[load].metrics)
            gap = f"The baseline misses this SLO at {tried}, and was not tried below that. Run a study with it."
            return WhatIf("nothing", replace(study, trials=[]), [gap])
    _judge_again(store, study)
    return _decided(study, is_searched=is_searched)


def _spec_for(study: Study, baseline: Trial, question: Question) -> StudySpec:
    spec, metric, load = study.spec, question.metric, question.load
    if not load and not spec.is_measured_at(metric, spec.main_load):
        load = fleet_load(study) if metric == SUSTAINED else shared_load(study, baseline)
    for used, where in [(metric, load or spec.main_load), *((each.metric, each.load) for each in question.limits)]:
        if not any(spec.is_measured_at(used, each.name) for each in spec.loads if where in (None, each.name)):
            subject = metric_at(spec, used, where) if where else metric_name(used)
            rule = "configs compare by their sustained rate at a load with an SLO, and by other metrics at other loads"
            raise InputError(f"{subject} cannot be compared: {rule}")
    if spec.slo_loads and not question.slo:
        raise InputError("an SLO needs at least one latency")
    if not all(each is None or each > 0 for each in (*question.slo.values(), question.requests_per_s)):
        raise InputError("a latency of the SLO and the peak rate must be above 0")
    if question.min_gain < 0:
        raise InputError("the gain required cannot be below 0")
    goal = {"metric": metric, "min_gain": question.min_gain} | ({"load": load, "weights": {}} if load else {})
    sized = {"requests_per_s": question.requests_per_s, "gpu_hour_usd": question.gpu_hour_usd}
    try:
        fleet = Fleet.model_validate((spec.fleet or Fleet()).model_dump() | sized)
    except pydantic.ValidationError:
        raise InputError("the price and the peak rate must be above 0, and at most a billion") from None
    loads = [e.model_copy(update={"slo": question.slo}) if e.name == fleet_load(study) else e for e in spec.loads]
    changes = {"objective": spec.objective.model_copy(update=goal), "loads": loads, "fleet": fleet}
    return spec.model_copy(update=changes | {"constraints": [_constraint(spec, each) for each in question.limits]})


def _constraint(spec: StudySpec, limit: Limit) -> Constraint:
    try:
        return Constraint.model_validate({"metric": limit.metric, "load": limit.load, limit.kind: limit.value})
    except pydantic.ValidationError as error:
        cause = error.errors()[0]["msg"].removeprefix("Value error, ").replace("Input", "it")
        raise InputError(f"{limit_name(spec, *limit[:3])}: {cause}") from None


def _move_slo(trial: Trial, load: str, old: dict[str, float], new: dict[str, float]) -> None:
    """Give the trial the rate that its steps show for another SLO, or take the load from it if they show none."""
    if load not in trial.loads or not (capacity := (metrics := trial.loads[load].metrics).capacity):
        return
    steps, found = [_step_at(step, capacity, new) for step in capacity.steps], metrics.value(SUSTAINED) or 0.0
    looser, tighter = (
        all(a.get(m, math.inf) >= b.get(m, math.inf) for m in a | b) for a, b in ((new, old), (old, new))
    )
    if (crossing := _crossing(steps, new)) is None:
        if steps[-1].rate is None and steps[-1].outcome == "missed":
            metrics.sustained_requests_per_s = 0.0
            metrics.capacity = replace(capacity, low=0.0, high=0.0, limit=steps[-1].limit, steps=steps)
        elif not (looser and found):
            del trial.loads[load]
            if trial.state in ("complete", "pruned"):
                trial.state = "interrupted" if trial.role == "confirmation" else "pruned"
        return
    met, rate, missed = crossing
    reach = (missed.rate or 0.0) if missed else rate
    # The rate search's own estimate stays the reference, so that a small change of the SLO moves it little.
    if found and (before := _crossing(capacity.steps, old)):
        rate = min(rate * found / before[1], max(reach, found))
    # Single steps are noisy, and must not turn a looser SLO into a lower rate.
    rate = max(rate, found) if looser else min(rate, found) if tighter and found else rate
    low = min(met, rate * (capacity.low / found if found else 1.0))
    high = max(reach, rate * ((capacity.high or found) / found if found else 1.0)) if missed else None
    metrics.sustained_requests_per_s = rate
    metrics.capacity = replace(capacity, low=low, high=high, limit=missed.limit if missed else None, steps=steps)


def _step_at(step: RateStep, capacity: Capacity, slo: dict[str, float]) -> RateStep:
    """The step with its outcome under this SLO."""
    if step.outcome == "missed" and step.limit in ("queue", "error_rate"):
        return step
    worst = max(slo, key=lambda metric: step.latencies.get(metric, math.inf) / slo[metric])
    if step.latencies.get(worst, math.inf) > slo[worst]:
        return replace(step, outcome="missed", limit=worst)
    # A step that missed a latency does not say whether its queue grew as well.
    if step.outcome == "missed" and step.rate:
        served = (step.output_tokens_per_s or 0) / (capacity.output_tokens_per_request or math.inf)
        if served < _KEPT_UP * step.rate:
            return replace(step, limit="queue")
    return replace(step, outcome="met", limit=worst)


def _crossing(steps: list[RateStep], slo: dict[str, float]) -> tuple[float, float, RateStep | None] | None:
    """The highest rate that met the SLO below any miss, where the limit is reached above it, and that miss."""
    rated = sorted((step for step in steps if step.rate), key=lambda step: step.rate or 0)
    missed = next((step for step in rated if step.outcome == "missed"), None)
    if not (met := rated[: rated.index(missed)] if missed else rated):
        return None
    low, reach = met[-1].rate or 0.0, 0.0
    if missed and missed.rate and missed.limit in slo:
        spans = [(met[-1].latencies.get(m), missed.latencies.get(m), limit) for m, limit in slo.items()]
        shares = [math.log(limit / a) / math.log(b / a) for a, b, limit in spans if a and b and a <= limit < b]
        reach = min(shares, default=0.0) * math.log(missed.rate / low)
    return low, low * math.exp(reach), missed


def _lowest_rate(metrics: Metrics) -> str:
    rates = [step.rate for step in metrics.capacity.steps if step.rate] if metrics.capacity else []
    return f"{number_text(min(rates))} requests a second" if rates else "every rate that was tried"


def _skipped_loads(spec: StudySpec, trial: Trial) -> list[str]:
    """The loads that the question needs and the trial lacks. KV capacity is the same at every load."""
    limited = {
        load.name for load in spec.loads for e in spec.constraints_at(load.name) if e.metric != "kv_cache_tokens"
    }
    return [e.name for e in spec.loads if e.name in {*spec.objective_weights, *limited} and e.name not in trial.loads]


def _judge_again(store: Store, study: Study) -> None:
    """Judge each trial as the search did when it ended."""
    spec, trials, first = study.spec, study.trials, baseline_of(study.trials)
    assert first

    def merit(trial: Trial) -> float:
        return oriented_ratio(spec.objective.metric, objective_value(spec, trial), objective_value(spec, first)) or 0

    confirmed = [each.candidate for each in trials if each.role in ("confirmation", "current")]
    searched = sorted((e for e in trials if e.candidate not in [BASELINE, *confirmed]), key=merit, reverse=True)
    also_rans = {each.number for each in searched[_WITH_INTERVALS:]}
    for trial in trials:
        earlier, baseline = trials[: trial.number], first if trial.against is None else trials[trial.against]
        trial.gain, trial.rival_gains, trial.checks = None, {}, []
        if trial.state in ("complete", "pruned") and baseline.state != "complete":
            trial.state = "interrupted"
        if trial.state not in ("complete", "pruned"):
            continue
        if trial.role != "confirmation":
            trial.state, trial.reason = "pruned" if _skipped_loads(spec, trial) else "complete", None
        if trial.number in also_rans:
            trial.checks, trial.gain = check_constraints(spec, trial, baseline), gain_of(spec, trial, baseline)
            trial.feasible, trial.reason = feasibility(trial.checks)
            trial.feasible = None if trial.feasible and trial.state == "pruned" else trial.feasible
            continue
        store.with_timings(study, trial)
        if trial.candidate == BASELINE:
            judge(spec, trial, trial, measured_noise([*earlier, trial]) if trial.role == "confirmation" else None)
        elif trial.role in ("confirmation", "current"):
            judge_round(spec, earlier, trial, baseline)
            trial.rival_gains = rival_gains(spec, earlier, trial) if trial.role == "confirmation" else {}
        else:
            judge(spec, trial, baseline)
    for trial in (each for each in trials if each.state in ("complete", "pruned")):
        if trial.feasible is False:
            trial.reason = trial.reason or feasibility(trial.checks)[1]
        elif skipped := _skipped_loads(spec, trial):
            # Such a confirmation confirms nothing that is asked now.
            trial.state = "interrupted" if trial.role == "confirmation" else trial.state
            trial.feasible, trial.reason = None, _not_measured(spec, skipped)


def _not_measured(spec: StudySpec, loads: list[str]) -> str:
    return f"not measured {' or '.join(at_load(spec, name) for name in loads)}"


def _decided(study: Study, *, is_searched: bool) -> WhatIf:
    """`is_searched` says that the study ran until it could rule out the configs that it did not try."""
    spec, trials = study.spec, study.trials
    partial = [each for each in trials if each.state == "pruned" and each.feasible is not False]
    if spec.current and not current_of(trials):
        gaps = _gaps(spec, [each for each in partial if each.role == "current"])
        return WhatIf("nothing", study, gaps or ["The current config has not been measured."])
    order = to_confirm(spec, trials)
    if order and order[0] in partial:
        whole = next((each for each in order if each not in partial), None)
        instead = [f"Of the configs that were measured in full, {_label(whole)} would lead."] if whole else []
        return WhatIf("nothing", study, [*_gaps(spec, [each for each in order if each in partial]), *instead])
    gaps = _gaps(spec, [each for each in partial if objective_value(spec, each) is None])
    if order and standing(spec, trials, order[0]) == "unconfirmed":
        return WhatIf("search", replace(study, verdict=_as_if_confirmed(study, order[0])), gaps)
    verdict = decide(spec, trials)
    if verdict.name == "inconclusive" and order and standing(spec, trials, order[0]) == "open":
        return WhatIf("search", replace(study, verdict=_as_if_confirmed(study, order[0])), [_finding(verdict), *gaps])
    if verdict.name == "inconclusive":
        return WhatIf("nothing", study, gaps or [_finding(verdict) if study.state == "finished" else _UNFINISHED])
    if verdict.name == "enable" or verdict.engine_args:
        return WhatIf("fresh starts", replace(study, verdict=verdict), gaps)
    # The rest say that nothing else qualifies.
    if verdict.name == "infeasible":
        gaps = _gaps(spec, partial)
    if gaps or not is_searched:
        return WhatIf("nothing", study, gaps or [_UNFINISHED])
    return WhatIf("search", replace(study, verdict=verdict))


def _as_if_confirmed(study: Study, leader: Trial) -> Verdict:
    current, config = current_of(study.trials), leader.speculative_config
    name: VerdictName = "keep" if current and config == current.speculative_config else "enable"
    over_current = searched_gain(study.spec, leader, current) if current else None
    flags = leader.candidate.engine_args
    return Verdict(name if config else "leave_off", leader.number, "", False, flags, over_current, remarks=())


def _finding(verdict: Verdict) -> str:
    """Why there is no answer, without the advice, which is for a study that did ask this."""
    return sentence(verdict.summary.partition(f" {verdict.next_step}")[0].partition(": ")[2])


def _gaps(spec: StudySpec, partial: list[Trial]) -> list[str]:
    """A sentence for each set of loads that some of these trials lack."""
    groups: dict[str, list[str]] = {}
    for trial in partial:
        groups.setdefault(_not_measured(spec, _skipped_loads(spec, trial)), []).append(_label(trial))
    sentences = []
    for where, labels in groups.items():
        named = ", ".join(labels[:_NAMED]) + f" and {len(labels) - _NAMED} more" * (len(labels) > _NAMED)
        sentences.append(sentence(f"could be better, but {where}: {named}"))
    return sentences


def _label(trial: Trial) -> str:
    return candidate_label(trial.candidate)
