"""A study's search: measure the baseline and the current config, try configs, tune flags, and confirm the winner."""

from collections.abc import Callable, Collection, Sequence

from msgspec.structs import replace

from tuner.errors import SpectuneError
from tuner.search.budget import REQUEST_SETS, confirmation_starts_left, round_starts, search_starts_left, starts_left
from tuner.search.carry_over import CarryOver
from tuner.search.confirmation import is_unusable, judge_round, latest_baseline, rounds_of
from tuner.search.contenders import family_of, to_confirm
from tuner.search.guided.guide import GuidedSampler
from tuner.search.messages import TrialPlan, TrialResult
from tuner.search.noise import measured_noise
from tuner.search.outlook import more_starts_could_settle
from tuner.search.ranking import judge
from tuner.search.samplers import Sampler, TpeSampler
from tuner.search.soundness import apply_scores, disqualify, lacks_scores, resemblance
from tuner.search.standing import rival_gains, standing, starts_of, unbeaten_rivals
from tuner.search.tuning import FlagTuner
from tuner.search.verdict import baseline_problem, decide
from tuner.study.answers import SCORED_IN_CONFIRMATION, SCORED_IN_SEARCH, Answer, Differing, differing
from tuner.study.results import Trial, Verdict, baseline_of, current_of
from tuner.study.schema import StudySpec
from tuner.study.space import BASELINE, Branch, Candidate, SpeculativeConfig

_MAX_SCORED = 5
# The confirmation gives up after this many starts that measured nothing, or failures to score.
_MAX_UNUSABLE, _MAX_UNSCORED = 2, 2


def sampler_for(
    spec: StudySpec, branches: list[Branch], schedulable: Collection[str] = (), probeable: Collection[str] = ()
) -> Sampler:
    """The sampler of the study's `strategy`, given the methods that can have a depth schedule, and the probe."""
    if spec.strategy == "guided":
        return GuidedSampler(spec, branches, schedulable, probeable)
    return (Sampler if spec.strategy == "grid" else TpeSampler)(spec, branches)


class Search:
    """`ask` for a trial, run it, and `tell` its result. Once `ask` has no more and none runs, take the `verdict`."""

    def __init__(
        self,
        spec: StudySpec,
        sampler: Sampler,
        trials: list[Trial],
        *,
        current: SpeculativeConfig | None = None,
        stored_answers: Callable[[int], list[Answer] | None] = lambda number: None,
        carry_over: Callable[[], CarryOver | None] = lambda: None,
    ) -> None:
        """`trials` are those of earlier runs of the study, with their timings.

        `current` is the study's, as completed for the engine's release. `stored_answers` reads a trial's sample of
        answers. `carry_over` is called once the baseline is measured, and gives what the study takes over from the one
        in `start_from`.
        """
        self.trials = trials
        """By number, with those that are running."""
        self._spec, self._sampler, self._tuner = spec, sampler, FlagTuner(spec)
        self._current = current or spec.current
        self._stored_answers, self._carry_over = stored_answers, carry_over
        self._carried: CarryOver | None = None
        self._searching = False
        # An earlier run may have had another worker, so its baselines pair with nothing new.
        self._resumed_at = len(trials)
        self._plans: dict[int, TrialPlan] = {}
        self._scored: set[int] = set()
        # The answers that a verdict rests on must not depend on a file.
        self._answers: dict[int, list[Answer]] = {}

    def ask(self) -> TrialPlan | None:
        """The next trial, which counts as running from now on. None while others run means: wait for them."""
        for trial in self.trials[self._resumed_at :]:
            if trial.state == "failed" and trial.candidate == BASELINE:
                raise SpectuneError(f"the baseline failed: {trial.reason}")
        if self._running() and not self.room():
            return None
        plan = self._after_baseline() if baseline_of(self.trials) else self._baseline()
        if plan:
            plan.earlier = _latest_like(self.trials, plan.trial.candidate)
            self.trials.append(plan.trial)
            self._plans[plan.trial.number] = plan
        return plan

    def tell(self, result: TrialResult) -> list[Trial]:
        """Judge a trial that has ended. Returns the earlier trials whose judgement that changed."""
        trial = result.trial
        plan = self._plans[trial.number if trial.has_own_start else trial.server.start_of or 0]
        if not trial.has_own_start:
            trial.number = len(self.trials)
            self.trials.append(trial)
        if trial.loads and plan.baseline and (theirs := self._answers_of(plan.baseline.number)):
            trial.fidelity = resemblance(result.answers, theirs)
        if trial.role != "search":
            self._answers[trial.number] = result.answers
        changed = self._judge(plan, result)
        self.trials[trial.number] = trial
        return [each for each in changed if each is not trial]

    def verdict(self, refused: Sequence[SpeculativeConfig] = ()) -> Verdict:
        """`refused` are the configs of the study's space that the engine cannot run."""
        rechecked = self._carried.verdict(self._spec, self.trials) if self._carried else None
        sampler, trials = self._sampler, self.trials
        return rechecked or decide(self._spec, trials, sampler.pending(trials), refused, sampler.passed_over(trials))

    def room(self) -> int:
        """How many more trials could start beside those that are running. Only search trials run side by side."""
        if not self._searching or any(each.role != "search" or self._is_recheck(each) for each in self._running()):
            return 0
        return min(self._search_starts_left(), self._sampler.side_by_side(self.trials))

    def _running(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.state == "running"]

    def _search_starts_left(self) -> int:
        return search_starts_left(self._spec.budget, self.trials, self._kept_starts(self.trials))

    def _is_recheck(self, trial: Trial) -> bool:
        """Whether the trial repeats the winner of the study in `start_from`, which alone may end this one."""
        return self._carried is not None and self._carried.is_recheck(self.trials, trial)

    def _baseline(self) -> TrialPlan | None:
        if any(trial.state != "interrupted" for trial in self.trials[self._resumed_at :]):
            return None
        more = bool(self._current) + self._sampler.likely_more([]) + self._kept_starts([])
        more = min(more, self._spec.budget.starts - 1)
        return TrialPlan(Trial(len(self.trials), "baseline", BASELINE), more=more, lookups=self._sampler.lookups())

    def _after_baseline(self) -> TrialPlan | None:
        if not self._searching:
            if baseline_problem(self._spec, self.trials):
                return None
            self._carried, self._searching = self._carry_over(), True
        if self._carried and self._carried.verdict(self._spec, self.trials):
            return None
        if self._current and not current_of(self.trials):
            return self._first_of_current()
        return self._candidate() or (None if self._running() else self._tuning() or self._confirmation())

    def _first_of_current(self) -> TrialPlan | None:
        """Nothing can be recommended without it, so it starts whatever the budget, and the search waits for it."""
        trials = self.trials
        lost = sum(each.role == "current" and each.state != "interrupted" for each in trials[self._resumed_at :])
        if lost >= _MAX_UNUSABLE or (lost and not starts_left(self._spec.budget, trials)):
            return None
        trial = Trial(len(trials), "current", Candidate(self._current))
        more = min(self._sampler.likely_more(trials) + self._kept_starts(trials), self._spec.budget.starts - 2)
        return self._scoring_itself(TrialPlan(trial, baseline_of(trials), more=more))

    def _candidate(self) -> TrialPlan | None:
        trials, baseline = self.trials, baseline_of(self.trials)
        if baseline is None or not (left := self._search_starts_left()):
            return None
        if (trial := self._sampler.propose(trials, self._carried.configs if self._carried else [])) is None:
            return None
        plan = self._sampler.plan(trials, trial, baseline, may_probe=not self._is_recheck(trial))
        if self._is_recheck(trial):
            return self._scoring_itself(plan)
        plan.more = min(left - 1, self._sampler.likely_more([*trials, trial])) + self._kept_starts(trials)
        return plan

    def _tuning(self) -> TrialPlan | None:
        trials = self.trials
        confirming = any(each.role == "confirmation" for each in trials[self._resumed_at :])
        if (trial := self._tuner.propose(trials, new_flags=not confirming)) is None:
            return None
        return TrialPlan(trial, baseline_of(trials), more=self._kept_starts([*trials, trial]))

    def _kept_starts(self, trials: list[Trial]) -> int:
        """The starts that are kept for tuning and for one round of the confirmation."""
        return self._tuner.starts_owed(trials) + round_starts(self._spec)

    def _confirmation(self) -> TrialPlan | None:
        """A round is a fresh baseline, then any rivals, and then the config, all on the same new requests."""
        spec, trials, number = self._spec, self.trials, len(self.trials)
        current = current_of(trials)
        contenders = to_confirm(spec, trials)
        if (best := contenders[0] if contenders else current) is None or not self._needs_a_round(best):
            return None
        if sum(map(is_unusable, trials[self._resumed_at :])) >= _MAX_UNUSABLE:
            return None
        rivals, baseline = unbeaten_rivals(spec, trials, best), self._unpaired_baseline(best)
        left = confirmation_starts_left(spec.budget, trials, rivals)
        due = [each for each in [*rivals, best] if not (baseline and _has_paired(trials, each, baseline))]
        unscored = self._unscored(starts_of(trials, best))
        only_scores = bool(unscored) and standing(spec, trials, best) == "unscored"
        if baseline and left >= len(due) and not only_scores:
            trial = Trial(number, "confirmation", due[0].candidate)
            return self._scoring_itself(
                TrialPlan(trial, baseline, round=self._round(baseline.number), more=len(due) - 1)
            )
        more = 0 if only_scores else len(rivals) + 1
        if left < 1 + more:
            return None
        # The likely runners-up are scored too, so that one with unsound answers costs no start.
        leaders = {family_of(each): each.number for each in reversed(contenders)}.values()
        likely = [each.number for place, each in enumerate(contenders) if place < 2 or each.number in leaders]
        unscored += [each for each in likely[:_MAX_SCORED] if each not in self._scored]
        unscored += self._unscored([current] if current and current is not best else [])
        return TrialPlan(
            Trial(number, "confirmation", BASELINE),
            round=self._round(number),
            more=more,
            to_score=unscored,
            differing={each: found for each in unscored if (found := self._differing(trials[each])) is not None},
        )

    def _scoring_itself(self, plan: TrialPlan) -> TrialPlan:
        """The plan, with the trial's own server to score its answers."""
        plan.to_score = [plan.trial.number]
        plan.baseline_answers = self._answers_of(plan.baseline.number if plan.baseline else None)
        return plan

    def _unscored(self, starts: list[Trial]) -> list[int]:
        complete = (each for each in starts if each.state == "complete" and each.number not in self._scored)
        return [each.number for each in complete if lacks_scores(self.trials, each)]

    def _needs_a_round(self, candidate: Trial) -> bool:
        spec, trials = self._spec, self.trials
        if (found := standing(spec, trials, candidate)) == "unscored":
            return sum(each.number in self._scored for each in starts_of(trials, candidate)) < _MAX_UNSCORED
        return found in ("unconfirmed", "open", "doubt") and more_starts_could_settle(spec, trials, candidate)

    def _round(self, baseline: int) -> int:
        """Which set of unused requests the round gets that begins with this baseline."""
        earlier = [each for each in self.trials[:baseline] if each.role == "confirmation" and each.state == "complete"]
        return len({each.against for each in earlier if each.against is not None}) % REQUEST_SETS

    def _unpaired_baseline(self, candidate: Trial) -> Trial | None:
        """The confirmation's latest baseline, if the candidate can still be measured against it."""
        latest = latest_baseline(self.trials)
        if latest is None or latest.role != "confirmation" or latest.number < self._resumed_at:
            return None
        # After an interruption, or more search, the next start may get another worker.
        if any(each.state == "interrupted" or each.role != "confirmation" for each in self.trials[latest.number :]):
            return None
        return None if _has_paired(self.trials, candidate, latest) else latest

    def _answers_of(self, number: int | None) -> list[Answer] | None:
        return None if number is None else self._answers.get(number) or self._stored_answers(number)

    def _differing(self, trial: Trial) -> list[Differing] | None:
        ours, theirs = self._answers_of(trial.number), self._answers_of(trial.against)
        most = SCORED_IN_CONFIRMATION if trial.role in ("confirmation", "current") else SCORED_IN_SEARCH
        return differing(ours, theirs, most) if ours and theirs else None

    def _judge(self, plan: TrialPlan, result: TrialResult) -> list[Trial]:
        spec, trial = self._spec, result.trial
        earlier = self.trials[: trial.number]
        if result.unsound and trial.role == "confirmation":
            return disqualify(earlier, trial, trial.reason or "")
        if trial.state not in ("complete", "pruned"):
            return []
        changed = []
        if trial.role == "baseline":
            judge(spec, trial, trial)
        elif plan.baseline is None:
            # A confirmation's own baseline.
            judge(spec, trial, trial, measured_noise([*earlier, trial]))
            self._scored.update(plan.to_score)
        elif trial.role == "confirmation":
            changed = judge_round(spec, earlier, trial, plan.baseline)
            trial.rival_gains = rival_gains(spec, earlier, trial)
        elif self._carried and self._is_recheck(trial):
            changed = judge_round(spec, earlier, trial, plan.baseline, self._carried.noise)
        elif trial.role == "current":
            changed = judge_round(spec, earlier, trial, plan.baseline)
        elif trial.loads:
            judge(spec, trial, plan.baseline)
        return changed + apply_scores([*earlier, trial], result.scores)


def _has_paired(trials: list[Trial], candidate: Trial, baseline: Trial) -> bool:
    """Whether the candidate had its start in the round that this baseline began."""
    return any(each.number > baseline.number for each in rounds_of(trials, candidate))


def _latest_like(trials: list[Trial], candidate: Candidate) -> Trial | None:
    measured = (each for each in trials if each.state in ("complete", "pruned"))
    alike = [each for each in measured if each.speculative_config == candidate.speculative_config]
    if (trial := max(alike, key=lambda each: (each.candidate == candidate, each.number), default=None)) is None:
        return None
    return replace(trial, loads={name: replace(load, timings=[]) for name, load in trial.loads.items()})
