"""What a study concludes from its trials."""

from tuner.search.gain import MIN_PAIRS
from tuner.search.ranking import objective_value, ranked
from tuner.study.results import Gain, Trial, Verdict, baseline_of
from tuner.study.schema import StudySpec
from tuner.study.wording import config_label, counted, gain_text


def baseline_problem(spec: StudySpec, trials: list[Trial]) -> str | None:
    """Why no candidate could be judged against this baseline, so that none need be started."""
    baseline = baseline_of(trials)
    if baseline is None:
        return f"the baseline cannot be used: {trials[-1].reason}"
    if objective_value(spec, baseline) is None:
        return f"{_objective(spec)} was not measured on the baseline; choose another objective"
    if unknown := [check for check in baseline.checks if check.met is None]:
        return f"{unknown[0].text} on the baseline; remove that constraint, or make the engine report it"
    return None


def decide(spec: StudySpec, trials: list[Trial]) -> Verdict:
    baseline, problem = baseline_of(trials), baseline_problem(spec, trials)
    if baseline is None or problem:
        return Verdict("inconclusive", None, f"No answer: {problem}.")
    candidates = [trial for trial in ranked(spec, trials) if trial.role != "baseline"]
    measured = [trial for trial in candidates if objective_value(spec, trial) is not None]
    feasible = [trial for trial in measured if trial.feasible]
    if feasible and not baseline.feasible:
        best = feasible[0]
        result = f" and is {gain_text(best.gain)} the baseline on {_objective(spec)}" if best.gain else ""
        summary = f"Enable {_label(best)}: it meets every constraint{result}. Without speculation {baseline.reason}."
        return Verdict("enable", best.number, summary)
    if verdict := _by_gain(spec, feasible):
        return verdict
    if unjudged := [trial for trial in measured if trial.feasible is None and _may_win(spec, trial, baseline)]:
        summary = f"No answer: for {_label(unjudged[0])}, {unjudged[0].reason}. Remove that constraint to judge it."
        return Verdict("inconclusive", unjudged[0].number, summary)
    # A config that sheds requests was measured; one that never started, or that the client throttled, was not.
    rejected = [trial for trial in candidates if trial.state == "disqualified" and not _throttled(trial)]
    if not measured and not rejected:
        return _nothing_measured(candidates)
    if not baseline.feasible:
        nearest = min([baseline, *measured], key=lambda trial: max((c.violation for c in trial.checks), default=0))
        summary = f"Nothing meets the constraints. The nearest miss is {_label(nearest)}: {nearest.reason}."
        return Verdict("infeasible", nearest.number, summary)
    verdict = _leave_off(spec, measured, rejected)
    # "Leave it off" speaks only for the configs that were measured.
    return Verdict(verdict.name, verdict.trial, f"{verdict.summary} {unmeasured_text(trials) or ''}".rstrip())


def unmeasured_text(trials: list[Trial]) -> str | None:
    tried = [trial for trial in trials if trial.role != "baseline" and trial.state not in ("running", "interrupted")]
    lost = [trial for trial in tried if trial.state == "failed" or _throttled(trial)]
    methods = ", ".join(dict.fromkeys((trial.speculative_config or {})["method"] for trial in lost))
    return f"{len(lost)} of {counted(len(tried), 'candidate')} could not be measured ({methods})." if lost else None


def _by_gain(spec: StudySpec, feasible: list[Trial]) -> Verdict | None:
    gaining = [(trial, trial.gain) for trial in feasible if trial.gain and _enough(spec, trial.gain)]
    for trial, gain in gaining:
        if gain.low is not None and gain.low > 1:
            meets = " and meets every constraint" if spec.constraints else ""
            summary = f"Enable {_label(trial)}: it is {gain_text(gain)} the baseline on {_objective(spec)}{meets}."
            return Verdict("enable", trial.number, summary)
    if gaining:
        trial, gain = gaining[0]
        doubt = "which noise could explain" if gain.low is not None else f"from fewer than {MIN_PAIRS} requests"
        summary = (
            f"No answer yet: {_label(trial)} is {gain_text(gain)} the baseline on {_objective(spec)}, {doubt}. "
            "Run a new study with more requests at that load."
        )
        return Verdict("inconclusive", trial.number, summary)
    if unscaled := [trial for trial in feasible if trial.gain is None and objective_value(spec, trial)]:
        summary = f"No answer: the baseline's {_objective(spec)} is 0, so there is no ratio. Choose another objective."
        return Verdict("inconclusive", unscaled[0].number, summary)
    return None


def _leave_off(spec: StudySpec, measured: list[Trial], rejected: list[Trial]) -> Verdict:
    faster = [trial for trial in measured if not trial.feasible and trial.gain and _enough(spec, trial.gain)]
    trial = (faster or measured or rejected)[0]
    if trial.feasible and trial.gain:
        why = (
            f"the best feasible config, {_label(trial)}, is {gain_text(trial.gain)} the baseline on "
            f"{_objective(spec)}, short of the {spec.objective.min_gain * 100:g}% gain required"
        )
    elif faster and trial.gain:
        why = f"{_label(trial)} is {gain_text(trial.gain)} the baseline on {_objective(spec)}, but {trial.reason}"
    else:
        why = f"no config qualifies; for {_label(trial)}, {trial.reason}"
    return Verdict("leave_off", trial.number, f"Leave speculation off: {why}.")


def _nothing_measured(candidates: list[Trial]) -> Verdict:
    tried = [trial for trial in candidates if trial.state != "interrupted"]
    if not tried:
        return Verdict(
            "inconclusive", None, "No answer: the budget ended before any candidate. Raise it and run again."
        )
    summary = (
        f"No answer: {counted(len(tried), 'candidate')} started and none gave a usable measurement. "
        f"For {_label(tried[0])}: {tried[0].reason}."
    )
    return Verdict("inconclusive", None, summary)


def _may_win(spec: StudySpec, trial: Trial, baseline: Trial) -> bool:
    return not baseline.feasible or (trial.gain is not None and _enough(spec, trial.gain))


def _enough(spec: StudySpec, gain: Gain) -> bool:
    return gain.ratio >= 1 + spec.objective.min_gain


def _throttled(trial: Trial) -> bool:
    return any(load.metrics["throttled"] for load in trial.loads.values())


def _objective(spec: StudySpec) -> str:
    return f"{spec.objective.metric} at {spec.objective_load}"


def _label(trial: Trial) -> str:
    return config_label(trial.speculative_config) if trial.speculative_config else "the baseline"
