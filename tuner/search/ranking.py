"""Judge a finished trial, and put trials in order."""

from tuner.search.constraints import check_constraints, feasibility
from tuner.search.gain import gain_of
from tuner.study.metrics import lower_is_better
from tuner.study.results import Trial
from tuner.study.schema import StudySpec


def judge(spec: StudySpec, trial: Trial, baseline: Trial) -> None:
    """Fill in a complete trial's constraint checks, feasibility and gain. Both trials need their timings."""
    trial.checks = check_constraints(spec, trial, baseline)
    trial.feasible, trial.reason = feasibility(trial.checks)
    if trial is baseline:
        return
    trial.gain = gain_of(spec, trial, baseline)
    for name, load in trial.loads.items():
        ours, theirs = load.metrics, baseline.loads[name].metrics
        # The server's own step time where both have it; a chunk is one step unless the server merges them.
        for step in ("chunk_gap_mean_ms", "step_mean_ms"):
            if ours.get(step) is not None and theirs.get(step) is not None:
                ours["proposer_overhead_estimate_ms"] = ours[step] - theirs[step]


def objective_value(spec: StudySpec, trial: Trial) -> float | None:
    if trial.state != "complete":
        return None
    value: float | None = trial.loads[spec.objective_load].metrics[spec.objective.metric]
    return value


def ranked(spec: StudySpec, trials: list[Trial]) -> list[Trial]:
    """Feasible trials from best to worst, then the other measured ones likewise, then the rest."""
    sign = 1 if lower_is_better(spec.objective.metric) else -1

    def order(trial: Trial) -> tuple[bool, bool, float, int]:
        value = objective_value(spec, trial)
        return value is None, not trial.feasible, sign * (value or 0), trial.number

    return sorted(trials, key=order)
