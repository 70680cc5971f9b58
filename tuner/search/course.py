"""A study's course after its baseline: search while that can change the answer, then confirm the winner."""

from dataclasses import dataclass, field

from tuner.search.budget import CONFIRMATION_STARTS, confirmation_starts_left, search_starts_left
from tuner.search.carry_over import CarryOver
from tuner.search.confirmation import (
    add_noise,
    is_void,
    judge_round,
    latest_baseline,
    more_starts_could_settle,
    rounds_of,
    standing,
    to_confirm,
)
from tuner.search.fidelity import Score, apply_scores
from tuner.search.optimizer import Optimizer
from tuner.search.ranking import judge
from tuner.study.configs import drafter_of
from tuner.study.results import Trial, baseline_of
from tuner.study.schema import StudySpec

_MAX_SCORED = 5
_MAX_VOID = 2


@dataclass(frozen=True)
class Step:
    trial: Trial
    baseline: Trial | None = None
    """The start whose requests it gets. None for a start without speculation."""
    to_score: list[int] = field(default_factory=list)
    """The search trials whose answers this start is to score."""
    more: int = 0
    """How many starts are likely to follow."""


class Course:
    """`trials` is the study's own list, by number, which the caller keeps. It may hold trials that are running."""

    def __init__(
        self, spec: StudySpec, optimizer: Optimizer, trials: list[Trial], carried: CarryOver | None = None
    ) -> None:
        self._spec, self._optimizer, self._trials, self._carried = spec, optimizer, trials, carried
        # An earlier run may have had another worker, so its baselines pair with nothing new.
        self._first = len(trials)
        self._scored: set[int] = set()

    def room(self) -> int:
        """How many more trials could start beside those that are running. Only search trials run side by side."""
        trials, carried = self._trials, self._carried
        running = [trial for trial in trials if trial.state == "running"]
        if any(trial.role != "search" or (carried and carried.is_recheck(trials, trial)) for trial in running):
            return 0
        return min(search_starts_left(self._spec.budget, trials), self._optimizer.side_by_side(trials))

    def next_step(self) -> Step | None:
        """None while trials run means that their results are needed first."""
        spec, trials, carried = self._spec, self._trials, self._carried
        running = any(trial.state == "running" for trial in trials)
        if (running and not self.room()) or (carried and carried.verdict(spec, trials)):
            return None
        if (left := search_starts_left(spec.budget, trials)) and (trial := self._optimizer.ask(trials)):
            more = min(left - 1, self._optimizer.likely_more([*trials, trial])) + CONFIRMATION_STARTS
            return Step(trial, baseline_of(trials), more=0 if carried and carried.is_recheck(trials, trial) else more)
        return None if running else self._confirmation()

    def _confirmation(self) -> Step | None:
        spec, trials = self._spec, self._trials
        if not (order := to_confirm(spec, trials)) or sum(map(is_void, trials[self._first :])) >= _MAX_VOID:
            return None
        best, found = order[0], standing(spec, trials, order[0])
        if found == "holds" or (found == "open" and not more_starts_could_settle(spec, trials, best)):
            return None
        left, baseline = confirmation_starts_left(spec.budget, trials), self._partner(best)
        if baseline and left:
            return Step(Trial(len(trials), "confirmation", best.speculative_config), baseline)
        if left < CONFIRMATION_STARTS:
            return None
        # The likely runners-up are scored too, so that a winner's fall does not cost another baseline.
        leaders = {drafter_of(each.speculative_config): each.number for each in reversed(order)}.values()
        numbers = [each.number for place, each in enumerate(order) if place < 2 or each.number in leaders]
        unscored = [number for number in numbers[:_MAX_SCORED] if number not in self._scored]
        return Step(Trial(len(trials), "confirmation", None), to_score=unscored, more=1)

    def _partner(self, candidate: Trial) -> Trial | None:
        latest = latest_baseline(self._trials)
        if latest is None or latest.role != "confirmation" or latest.number < self._first:
            return None
        # After an interruption, or more search, the next start may get another worker.
        if any(each.state == "interrupted" or each.role == "search" for each in self._trials[latest.number :]):
            return None
        paired = any(each.against == latest.number for each in rounds_of(self._trials, candidate))
        return latest if candidate.number in self._scored and not paired else None

    def judge(self, step: Step, trial: Trial, scores: dict[int, list[Score]]) -> list[Trial]:
        """Judge the step's trial before it is entered. Returns the earlier trials whose judgement that changed."""
        if trial.state not in ("complete", "pruned"):
            return []
        if trial.role == "confirmation" and step.baseline:
            judge_round(self._spec, self._trials, trial, step.baseline)
        else:
            judge(self._spec, trial, step.baseline or trial)
        if step.baseline and self._carried and self._carried.is_recheck(self._trials, trial):
            add_noise(self._spec, [(trial, step.baseline)], self._carried.noise)
        self._scored.update(step.to_score)
        return apply_scores(self._trials, scores)
