"""A study's trials: measure the baseline, then choose, run and record until the space or the budget is spent."""

from typing import TYPE_CHECKING, Any, Protocol

from tuner.errors import SpectuneError
from tuner.plan.prepare import Plan
from tuner.runner.time_left import TimeLeft
from tuner.runner.trial import Phase
from tuner.search.budget import starts_left, typical_duration_s
from tuner.search.ranking import judge
from tuner.search.verdict import baseline_problem, decide
from tuner.store.reader import Store
from tuner.store.writer import StudyWriter
from tuner.study.results import Progress, Trial, baseline_of
from tuner.study.space import SpeculativeConfig, config_key
from tuner.study.wording import config_label

if TYPE_CHECKING:
    from tuner.runner.remote import RemoteWorker


class Observer(Protocol):
    def say(self, message: str) -> None: ...
    def progress(self, progress: Progress) -> None: ...
    def finished(self, trial: Trial) -> None: ...


class _Stopped(SpectuneError):
    """No further trial could be compared with a baseline."""


class Loop:
    def __init__(self, plan: Plan, setup: dict[str, Any], store: Store, worker: "RemoteWorker", observer: Observer):
        self._plan, self._spec, self._setup = plan, plan.spec, setup
        self._store, self._worker, self._observer = store, worker, observer
        self._writer = StudyWriter(store, plan.spec, setup, plan.notes)
        self._trials = store.study(plan.spec.name).trials

    def run(self) -> None:
        try:
            baseline = self._baseline()
            if not baseline_problem(self._spec, self._trials):
                self._search(baseline)
        except _Stopped as error:
            self._writer.close("failed", reason=str(error))
        except Exception as error:
            self._writer.close("failed", reason=str(error).partition("\n")[0])
            raise
        except BaseException:
            self._writer.close("interrupted")
            raise
        else:
            self._writer.close("finished", verdict=decide(self._spec, self._trials))

    def _baseline(self) -> Trial:
        if baseline := baseline_of(self._trials):
            self._observer.say(f"Going on with {self._spec.name} from trial {len(self._trials)}.")
            for name, load in baseline.loads.items():
                load.timings = self._store.timings(self._spec.name, baseline.number, name)
            return baseline
        configs = len({config_key(config) for branch in self._plan.branches for config in branch.configs()})
        baseline = self._trial(None, None, more=min(configs, self._spec.budget.starts - 1))
        if baseline.state == "failed":
            raise _Stopped(f"the baseline failed: {baseline.reason}")
        return baseline

    def _search(self, baseline: Trial) -> None:
        from tuner.search.optimizer import Optimizer

        optimizer = Optimizer(self._spec, self._plan.branches, self._writer.optuna_storage(), self._trials)
        while left := min(starts_left(self._spec.budget, self._trials), len(optimizer.untried(self._trials))):
            config = optimizer.ask(self._trials, number=len(self._trials))
            optimizer.tell(self._trial(config, baseline, more=left - 1))

    def _trial(self, config: SpeculativeConfig | None, baseline: Trial | None, more: int) -> Trial:
        trial = Trial(len(self._trials), "search" if config else "baseline", config)
        self._writer.start_trial(trial)
        clock = TimeLeft(typical_duration_s(self._trials), more, sum(load.duration_s for load in self._spec.loads))
        planned, label = trial.number + 1 + more, config_label(config)

        def on_phase(phase: Phase, log: str | None) -> None:
            progress = Progress(trial.number, planned, label, phase.name, phase.done, phase.total, clock.left_s(phase))
            self._observer.progress(progress)
            if log is not None:
                self._writer.heartbeat(progress, log)

        on_phase(Phase("starting"), "")
        self._worker.run(trial, baseline, on_phase, lambda ended, log: self._record(ended, log, baseline))
        trial = self._trials[-1]
        if trial.state == "interrupted":
            raise _Stopped(trial.reason)
        return trial

    def _record(self, trial: Trial, log: str, baseline: Trial | None) -> None:
        if trial.state == "complete":
            judge(self._spec, trial, baseline or trial)
        if baseline is None:
            self._setup["model_revision"] = trial.server.get("model_revision")
        self._writer.finish_trial(trial, log, self._setup)
        self._trials.append(trial)
        self._observer.finished(trial)
