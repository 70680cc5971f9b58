"""What a study concludes from its trials."""

from tuner.search.budget import CONFIRMATION_STARTS
from tuner.search.confirmation import (
    MAX_ROUNDS,
    contenders,
    enough,
    more_starts_could_settle,
    rounds_of,
    standing,
    unmet_baseline,
)
from tuner.search.ranking import objective_value, ranked
from tuner.search.resampling import MIN_PAIRS
from tuner.study.results import Trial, Verdict, baseline_of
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
    candidates = [trial for trial in ranked(spec, trials) if trial.role == "search"]
    measured = [trial for trial in candidates if objective_value(spec, trial) is not None]
    if order := contenders(spec, trials):
        return _by_confirmation(spec, trials, order)
    if unscaled := [
        trial for trial in measured if trial.feasible and trial.gain is None and objective_value(spec, trial)
    ]:
        summary = f"No answer: the baseline's {_objective(spec)} is 0, so there is no ratio. Choose another objective."
        return Verdict("inconclusive", unscaled[0].number, summary)
    unmet = unmet_baseline(trials)
    if unjudged := [trial for trial in measured if _unjudged(trial) and (unmet or enough(spec, trial.gain))]:
        summary = f"No answer: for {_label(unjudged[0])}, {unjudged[0].reason}. Remove that constraint to judge it."
        return Verdict("inconclusive", unjudged[0].number, summary)
    # A config that sheds requests was measured; one that never started, or that the client throttled, was not.
    rejected = [trial for trial in candidates if trial.state == "disqualified" and not _throttled(trial)]
    if not measured and not rejected:
        return _nothing_measured(candidates)
    # A config that went through a confirmation is what that showed it to be.
    measured = [(rounds_of(trials, trial) or [trial])[-1] for trial in measured]
    if unmet:
        misses = [trial for trial in [unmet, *measured] if trial.checks and trial.feasible is False]
        nearest = min(misses or [unmet], key=lambda trial: max((c.violation for c in trial.checks), default=0))
        summary = f"Nothing meets the constraints. The nearest miss is {_label(nearest)}: {nearest.reason}."
        return Verdict("infeasible", nearest.number, summary)
    verdict = _leave_off(spec, measured, rejected)
    # "Leave it off" speaks only for the configs that were measured.
    return Verdict(verdict.name, verdict.trial, f"{verdict.summary} {unmeasured_text(trials) or ''}".rstrip())


def unmeasured_text(trials: list[Trial]) -> str | None:
    tried = [trial for trial in trials if trial.role == "search" and trial.state not in ("running", "interrupted")]
    lost = [trial for trial in tried if trial.state == "failed" or _throttled(trial)]
    methods = ", ".join(dict.fromkeys((trial.speculative_config or {})["method"] for trial in lost))
    return f"{len(lost)} of {counted(len(tried), 'candidate')} could not be measured ({methods})." if lost else None


def _by_confirmation(spec: StudySpec, trials: list[Trial], order: list[Trial]) -> Verdict:
    if held := [trial for trial in order if standing(spec, trials, trial) == "holds"]:
        return _enable(spec, rounds_of(trials, held[0])[-1], unmet_baseline(trials))
    if not (rounds := rounds_of(trials, order[0])):
        found = (
            f" is {gain_text(order[0].gain)} the baseline on {_objective(spec)}," if order[0].gain else " is feasible,"
        )
        summary = (
            f"No answer yet: {_label(order[0])}{found} but the budget ended before that was confirmed. "
            f"Raise it by {CONFIRMATION_STARTS} starts and run again."
        )
        return Verdict("inconclusive", order[0].number, summary)
    trial = rounds[-1]
    assert trial.gain is not None
    doubt = "which noise could explain" if trial.gain.low is not None else f"from fewer than {MIN_PAIRS} requests"
    if more_starts_could_settle(spec, trials, trial):
        fix = f"Raise the budget by {CONFIRMATION_STARTS} starts and run again"
    elif len(rounds) < MAX_ROUNDS:
        fix = "Run a new study with more requests at that load"
    else:
        fix = "Run a new study on a quieter machine, or with more requests at that load"
    summary = f"No answer yet: {_label(trial)} is {gain_text(trial.gain)} the baseline on {_objective(spec)}, {doubt}."
    return Verdict("inconclusive", trial.number, f"{summary} {fix}.")


def _enable(spec: StudySpec, trial: Trial, unmet: Trial | None) -> Verdict:
    claims = [f"is {gain_text(trial.gain)} the baseline on {_objective(spec)}"] if trial.gain else []
    claims += ["meets every constraint"] if spec.constraints else []
    sentences = [f"Enable {_label(trial)}: in fresh starts it {' and '.join(claims)}."]
    sentences += [f"Without speculation {unmet.reason}."] if unmet else []
    sentences += [f"Marginal: {check.text} by less than its noise." for check in trial.checks if check.marginal]
    return Verdict("enable", trial.number, " ".join(sentences))


def _leave_off(spec: StudySpec, measured: list[Trial], rejected: list[Trial]) -> Verdict:
    faster = [trial for trial in measured if not trial.feasible and enough(spec, trial.gain)]
    fallen = [trial for trial in measured if trial.role == "confirmation"]
    trial = (fallen or faster or measured or rejected)[0]
    if fallen and trial.reason:
        why = f"{_label(trial)} led the search, but in its confirmation {trial.reason}"
    elif trial.feasible and trial.gain:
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


def _unjudged(trial: Trial) -> bool:
    return trial.state == "complete" and trial.feasible is None


def _throttled(trial: Trial) -> bool:
    return any(load.metrics["throttled"] for load in trial.loads.values())


def _objective(spec: StudySpec) -> str:
    return f"{spec.objective.metric} at {spec.objective_load}"


def _label(trial: Trial) -> str:
    return config_label(trial.speculative_config) if trial.speculative_config else "the baseline"
