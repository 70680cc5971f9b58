"""A study's trials: measure the baseline, then choose, run and record until the search and its confirmation end."""

import functools
from typing import TYPE_CHECKING, Any, Protocol

from tuner.engine.versions import release_of
from tuner.errors import SpectuneError
from tuner.plan.prepare import Plan
from tuner.runner.earlier import carry_over
from tuner.runner.job import Order, Outcome, Phase
from tuner.runner.time_left import TimeLeft
from tuner.search.budget import CONFIRMATION_STARTS, typical_duration_s
from tuner.search.carry_over import CarryOver
from tuner.search.course import Course, Step
from tuner.search.optimizer import Optimizer, strategy_of
from tuner.search.ranking import judge
from tuner.search.verdict import baseline_problem, decide
from tuner.store.answers import AnswerFiles
from tuner.store.reader import Store
from tuner.store.writer import StudyWriter
from tuner.study.answers import differing, greedy_match_rate
from tuner.study.configs import LOOKUP_METHODS
from tuner.study.results import Fidelity, Progress, Study, Trial, baseline_of
from tuner.study.wording import trial_label

if TYPE_CHECKING:
    from tuner.runner.remote import RemoteWorker


class Observer(Protocol):
    def say(self, message: str) -> None: ...
    def progress(self, progress: Progress) -> None: ...
    def finished(self, trial: Trial) -> None: ...


class _Stopped(SpectuneError):
    """No further trial could be compared with a baseline."""


class Loop:
    def __init__(
        self,
        plan: Plan,
        setup: dict[str, Any],
        store: Store,
        worker: "RemoteWorker",
        observer: Observer,
        earlier: Study | None,
    ):
        self._spec, self._setup, self._worker, self._observer = plan.spec, setup, worker, observer
        self._writer = StudyWriter(store, plan.spec, setup, plan.notes)
        study = store.study(plan.spec.name)
        self._trials = [store.with_timings(study, trial) for trial in study.trials]
        self._files, self._earlier = AnswerFiles(study), earlier
        self._carried: CarryOver | None = None
        schedulable = release_of(setup["engine_version"]).schedulable
        self._sampler, self._guide = strategy_of(plan.spec, plan.branches, schedulable)

    def run(self) -> None:
        try:
            self._baseline()
            if not baseline_problem(self._spec, self._trials):
                self._search()
        except _Stopped as error:
            self._writer.close("failed", reason=str(error))
        except Exception as error:
            self._writer.close("failed", reason=str(error).partition("\n")[0])
            raise
        except BaseException:
            self._writer.close("interrupted")
            raise
        else:
            verdict = self._carried.verdict(self._spec, self._trials) if self._carried else None
            verdict = verdict or decide(self._spec, self._trials, self._sampler.pending(self._trials))
            self._writer.close("finished", verdict=verdict)

    def _baseline(self) -> None:
        if not baseline_of(self._trials):
            more = min(self._sampler.likely_more([]) + CONFIRMATION_STARTS, self._spec.budget.starts - 1)
            self._run(Step(Trial(len(self._trials), "baseline", None), more=more), None)
            return
        self._observer.say(f"Going on with {self._spec.name} from trial {len(self._trials)}.")

    def _search(self) -> None:
        # Only the baseline's start has completed the set-up.
        if self._earlier:
            self._carried, note = carry_over(self._earlier, self._spec, self._setup)
            self._sampler.first = self._carried.configs
            self._observer.say(note)
        optimizer = Optimizer(self._spec, self._sampler, self._writer.optuna_storage(), self._trials)
        course = Course(self._spec, optimizer, self._trials, self._carried)
        while step := course.next_step():
            self._run(step, course)
            optimizer.tell(self._trials[-1])

    def _run(self, step: Step, course: Course | None) -> None:
        trial, order = step.trial, self._order(step)
        self._writer.start_trial(trial)
        loads_s = sum(load.duration_s for load in self._spec.loads)
        clock = TimeLeft(typical_duration_s(self._trials), step.more, loads_s)
        planned, label = trial.number + 1 + step.more, trial_label(trial)

        def on_phase(phase: Phase, log: str | None) -> None:
            progress = Progress(trial.number, planned, label, phase.name, phase.done, phase.total, clock.left_s(phase))
            self._observer.progress(progress)
            if log is not None:
                self._writer.heartbeat(progress, log)

        on_phase(Phase("starting"), "")
        self._worker.run(order, on_phase, lambda outcome: self._record(step, outcome, course))
        trial = self._trials[-1]
        if trial.state == "interrupted":
            raise _Stopped(trial.reason)
        if trial.state == "failed" and trial.speculative_config is None:
            raise _Stopped(f"the baseline failed: {trial.reason}")

    def _order(self, step: Step) -> Order:
        order, first = Order(step.trial, step.baseline), baseline_of(self._trials)
        if self._guide and step.trial.role == "baseline":
            order.lookups = [each for each in self._sampler.space.configs.values() if each["method"] in LOOKUP_METHODS]
        if self._guide and step.trial.role == "search":
            order.hopeless = functools.partial(self._guide.hopeless, self._trials)
        if first and step.to_score and (theirs := self._files.read(first.number)):
            found = {number: self._files.read(number) for number in step.to_score}
            order.to_score = {number: differing(ours, theirs) for number, ours in found.items() if ours}
        return order

    def _record(self, step: Step, outcome: Outcome, course: Course | None) -> None:
        trial, rejudged = outcome.trial, []
        if course:
            rejudged = course.judge(step, trial, outcome.scores)
        else:
            self._setup |= {key: trial.server.get(key) for key in ("model_revision", "tokenized", "kv_cache_dtype")}
            if trial.state == "complete":
                judge(self._spec, trial, trial)
        if trial.state in ("complete", "pruned"):
            self._files.write(trial.number, outcome.answers)
        if trial.loads and step.baseline and (theirs := self._files.read(step.baseline.number)):
            trial.fidelity = Fidelity(greedy_match_rate(outcome.answers, theirs))
        self._writer.finish_trial(trial, outcome.log, self._setup, rejudged)
        self._trials.append(trial)
        for each in [trial, *(each for each in rejudged if each.state == "disqualified")]:
            self._observer.finished(each)
