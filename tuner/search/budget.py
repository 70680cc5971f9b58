"""How many more starts a study can afford."""

import statistics

from tuner.study.results import Trial
from tuner.study.schema import Budget


def typical_duration_s(trials: list[Trial]) -> float | None:
    durations = [trial.duration_s for trial in trials if trial.state == "complete"]
    return statistics.fmean(durations) if durations else None


def starts_left(budget: Budget, trials: list[Trial]) -> int:
    """Interrupted trials, and baselines that had to be repeated, are not charged."""
    charged = [
        trial
        for trial in trials
        if trial.state != "interrupted" and (trial.role != "baseline" or trial.state == "complete")
    ]
    left = budget.starts - len(charged)
    if budget.minutes and (typical_s := typical_duration_s(trials)):
        left = min(left, int((budget.minutes * 60 - sum(trial.duration_s for trial in charged)) / typical_s))
    return max(0, left)
