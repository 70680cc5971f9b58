"""One plan on a worker: start the engine, measure its trial, or with the probe several depths, and stop it."""

import re
import threading
import time

from msgspec.structs import replace

from tuner.engine.deployment import PER_REQUEST_FLAG, offers_per_request_acceptance
from tuner.engine.logs import cause_in
from tuner.engine.probe import Probe, ProbeFailure, is_to_blame
from tuner.engine.secrets import hide_secrets
from tuner.errors import SpectuneError
from tuner.process.gpus import GpusOccupied
from tuner.runner.job import Job
from tuner.runner.loads import Measurement, load_plans
from tuner.runner.probing import measure_depths
from tuner.runner.start import Disqualified, Interrupted, Start
from tuner.search.guided.depths import with_whole_loads
from tuner.search.messages import ProbePlan, TrialPlan, TrialResult
from tuner.study.results import Phase, Trial
from tuner.study.space import Candidate

_START_ATTEMPTS = 4
_PORT_TAKEN = re.compile(r"address already in use|EADDRINUSE", re.IGNORECASE)
_DISK_FULL = re.compile(r"No space left on device|Disk quota exceeded")


class TrialRun:
    """While `run` works, other threads may read `phase` and `log`, or set `cancelled`."""

    def __init__(self, job: Job, plan: TrialPlan, cancelled: threading.Event) -> None:
        self._job, self._plan, self._cancelled = job, plan, cancelled
        self._loads = load_plans(job, plan)
        per_request = plan.trial.speculative_config and offers_per_request_acceptance(job.engine_version)
        self._extra_args = [PER_REQUEST_FLAG, "summary"] if per_request else []
        self._began = time.monotonic()
        self._prepare()

    @property
    def phase(self) -> Phase:
        return self._start.phase

    def log(self) -> str:
        return self._start.log()

    def run(self) -> TrialResult:
        try:
            self._run_with_retries()
        except (Interrupted, Disqualified, SpectuneError, OSError) as error:
            self._record_failure(error)
        finally:
            self._start.phase = Phase("stopping", share=1.0)
            self._start.stop()
        first, *further = [*self._finished, self._finish()]
        first.trial.depths = with_whole_loads(first.trial.depths, [each.trial for each in [first, *further]])
        first.further, log = further, self.log()
        for each in [first, *further]:
            each.log = log
        return first

    def _prepare(self) -> None:
        """Begin afresh. Until the probe has picked a depth, the trial is of the config that the engine starts with."""
        job, plan = self._job, self._plan
        plan.trial.loads = {}
        trial = replace(plan.trial, candidate=Candidate(plan.probe.configs[-1])) if plan.probe else plan.trial
        self._start = Start(job, plan, list(self._loads.values()), self._extra_args, self._cancelled)
        self._measurement = Measurement(job, TrialPlan(trial, plan.baseline) if plan.probe else plan, self._start)
        self._finished: list[TrialResult] = []

    def _run_with_retries(self) -> None:
        """Start again after a taken port, or without a flag that spectune added. Neither is the config's fault."""
        for attempts_left in reversed(range(_START_ATTEMPTS)):
            try:
                self._start.launch()
                if self._plan.probe and self._start.probe:
                    self._measure_depths(self._plan.probe, self._start.probe)
                else:
                    self._measurement.run()
                return
            except (SpectuneError, OSError) as error:
                # The server that answered may have been another one, and ours is about to say so.
                cause = f"{error} {cause_in(self.log()) or ''}"
                if _DISK_FULL.search(str(error)) or (_PORT_TAKEN.search(cause) and not attempts_left):
                    raise Interrupted(str(error)) from None
                if self._extra_args and PER_REQUEST_FLAG in cause and attempts_left:
                    self._extra_args = []
                elif self._plan.probe and is_to_blame(self._job.work.spec.engine, cause, self.log()):
                    raise ProbeFailure(str(error)) from None
                elif not _PORT_TAKEN.search(cause):
                    raise
            self._start.stop()
            self._prepare()

    def _measure_depths(self, plan: ProbePlan, probe: Probe) -> None:
        """Probe every depth, and then give whole loads to those that the search picks."""
        figures = measure_depths(self._job, self._start, probe, self._plan, self._loads)
        done: list[Trial] = []
        while picked := plan.follow(figures, done):
            if done:
                self._finished.append(self._finish())
            probe.deal([picked.trial.speculative_config or {}])
            self._measurement = Measurement(self._job, picked, self._start, f":{len(done)}")
            if picked.trial.state != "pruned":
                self._measurement.run()
            picked.trial.duration_s = time.monotonic() - self._began
            done.append(picked.trial)

    def _record_failure(self, error: Exception) -> None:
        result = self._measurement.result
        trial = result.trial
        trial.reason = str(error) or None
        if isinstance(error, ProbeFailure):
            trial.state, trial.loads, self._start.facts.probed = "interrupted", {}, False
            trial.reason = f"the depth probe does not work here, so each depth gets a start of its own: {error}"
        elif isinstance(error, Interrupted):
            trial.state, trial.loads, result.fault = "interrupted", {}, "node" if trial.reason else None
        elif isinstance(error, GpusOccupied):
            trial.state, result.fault = "interrupted", "gpus"
        else:
            trial.state, trial.feasible = "disqualified" if isinstance(error, Disqualified) else "failed", False

    def _finish(self) -> TrialResult:
        """The result of the latest trial, which has taken the time since the one before."""
        result, now = self._measurement.result, time.monotonic()
        trial = result.trial
        trial.server = replace(self._start.facts, start_of=trial.server.start_of)
        trial.warnings = [*self._start.warnings, *trial.warnings]
        trial.reason = trial.reason and hide_secrets(trial.reason, self._job.work.spec.engine).rstrip(".")
        trial.duration_s, self._began = now - self._began, now
        trial.loads = {name: trial.loads[name] for name in self._job.work.loads if name in trial.loads}
        result.answers = result.answers or self._measurement.sample()
        return result
