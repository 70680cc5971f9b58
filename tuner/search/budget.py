"""How many more starts a study can afford."""

import statistics
from collections import defaultdict
from collections.abc import Sequence

from tuner.engine.tuned_flags import flag_sets
from tuner.study.results import Trial
from tuner.study.schema import Budget, StudySpec
from tuner.study.space import BASELINE

# The baseline and the winner, each in a fresh start.
CONFIRMATION_STARTS = 2
# The most such pairs that one config gets, and how many sets of unused requests are kept for them.
MAX_ROUNDS, REQUEST_SETS = 5, 3


def round_starts(spec: StudySpec) -> int:
    """The most starts that a round takes: also the current config, the tuned baseline, and the winner untuned."""
    return CONFIRMATION_STARTS + bool(spec.current) + 2 * bool(spec.engine.tune)


def tuning_starts(sets: int, starts: int) -> int:
    """The part of a study's starts that is kept for its sets of flags: a third. A set takes two."""
    return 2 * min(sets, max(1, starts // 6))


def typical_duration_s(trials: list[Trial]) -> float | None:
    """Of a start without the probe, as those for tuning and the confirmation are. A probed one asks `has_time`."""
    durations = _durations_s([each for each in trials if not each.server.probed])
    return statistics.fmean(durations) if durations else None


def _durations_s(trials: list[Trial]) -> list[float]:
    """Of each start that got through all its loads."""
    starts = defaultdict[int, list[Trial]](list)
    for trial in trials:
        starts[trial.server.start_of or trial.number].append(trial)
    complete = (own for own in starts.values() if any(each.state == "complete" for each in own))
    return [sum(each.duration_s for each in own) for own in complete]


def starts_left(budget: Budget, trials: list[Trial]) -> int:
    """Interrupted trials, and the starts before them that had to be repeated, are not charged."""
    repeated = _cut_off(trials)
    charged = [
        trial
        for trial in trials
        if trial.state != "interrupted"
        and (trial.role != "baseline" or trial.state == "complete")
        and trial.number not in repeated
    ]
    left = budget.starts - sum(trial.has_own_start for trial in charged)
    if budget.minutes and (typical_s := typical_duration_s(trials)):
        # Candidates that start together must not spend the confirmation's time, and may load longer than the baseline.
        known = any(trial.role == "search" and trial.state == "complete" for trial in trials)
        running_s = max(_durations_s(trials)) * (1 if known else 2)
        spent_s = sum(running_s if trial.state == "running" else trial.duration_s for trial in charged)
        left = min(left, int((budget.minutes * 60 - spent_s) / typical_s))
    return max(0, left)


def _cut_off(trials: list[Trial]) -> set[int]:
    """The baselines and rivals of the rounds that an interruption left without their last start."""
    has_rivals = any(each.role in ("current", "tuning") for each in trials)
    cut, begun = set[int](), list[int]()
    for trial in trials:
        if trial.role == "confirmation" and trial.state == "interrupted":
            cut.update(begun if trial.candidate != BASELINE or len(begun) == 1 else [])
        if trial.role != "confirmation" or trial.state == "interrupted":
            begun = []
        elif trial.candidate == BASELINE:
            begun = [trial.number]
        else:
            begun = [*begun, trial.number] if begun and has_rivals else []
    return cut


def search_starts_left(budget: Budget, trials: list[Trial], kept: int = CONFIRMATION_STARTS) -> int:
    """What is left beside the starts `kept` for later. A budget too small for both still measures one candidate."""
    left = starts_left(budget, trials)
    searched = any(trial.role == "search" and trial.state != "interrupted" for trial in trials)
    return max(left - kept, 0 if searched else min(left, 1))


def confirmation_starts_left(budget: Budget, trials: list[Trial], rivals: Sequence[Trial] = ()) -> int:
    """The room that the search kept is not lost because its last trial took longer than expected."""
    by_starts = starts_left(Budget(starts=budget.starts), trials)
    made = [trial for trial in trials if trial.role == "confirmation" and trial.state != "interrupted"]
    spent_s = sum(trial.duration_s for trial in trials if trial.state != "interrupted")
    in_time = not budget.minutes or spent_s < budget.minutes * 60
    openers = [BASELINE, *(each.candidate for each in rivals)]
    # A round that has begun is finished.
    owed = len(openers) if made and made[-1] is trials[-1] and made[-1].candidate in openers else 0
    first = all(trial.candidate in openers for trial in made) and in_time
    return max(starts_left(budget, trials), min(by_starts, len(openers) + 1 if first else owed))


def has_time(spec: StudySpec, trials: list[Trial]) -> bool:
    """Whether a running start may measure more, and still leave tuning and the confirmation their minutes."""
    kept = tuning_starts(len(flag_sets(spec.engine)), spec.budget.starts) + round_starts(spec)
    kept_s = kept * (typical_duration_s(trials) or 0.0)
    spent_s = sum(each.duration_s for each in trials if each.state != "interrupted")
    return not spec.budget.minutes or spent_s + kept_s < spec.budget.minutes * 60
