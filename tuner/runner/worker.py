"""The Ray actor that runs a study's trials, one after another, on the resources it has reserved."""

import contextlib
import os
import threading
from pathlib import Path
from typing import Any

import psutil

from tuner.engine.arguments import engine_environment
from tuner.engine.gpus import Gpus
from tuner.engine.machine import Machine
from tuner.runner.job import Job, Order, Outcome, Phase
from tuner.runner.trial import TrialRun
from tuner.study.schema import StudySpec
from tuner.workload.request import LoadPlan
from tuner.workload.spool import Spool


class Worker:
    def __init__(self) -> None:
        self._cancelled = threading.Event()
        self._run: TrialRun | None = None

    def set_up(
        self,
        spec: StudySpec,
        loads: dict[str, LoadPlan],
        confirmation: dict[str, LoadPlan],
        bodies: bytes,
        folder: str,
        environment: dict[str, str] | None,
    ) -> dict[str, Any] | None:
        """The engine's version and the hardware; None if `engine.command` is not on this machine.

        `environment` is the user's own, where Ray runs on their machine with a changed one.
        """
        # The environment that the worker began with: Ray has since set OMP_NUM_THREADS, which would slow the engine.
        base = psutil.Process().environ() if environment is None else environment
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "") if spec.engine.gpus else ""
        variables = engine_environment(base | {"CUDA_VISIBLE_DEVICES": visible}, spec.engine)
        gpus = Gpus(variables["CUDA_VISIBLE_DEVICES"]) if spec.engine.gpus else None
        machine = Machine(variables, folder if os.path.isdir(folder) else None, gpus)
        if not machine.has_program(spec.engine.command[0]):
            return None
        spool = Spool()
        spool.append(bodies)
        self._job = Job(spec, loads, confirmation, spool, machine, machine.engine_version(spec.engine))
        return {"engine_version": self._job.engine_version, "hardware": machine.hardware()}

    def run(self, order: Order) -> Outcome:
        order.trial.warnings += _restore_priority()
        self._run = run = TrialRun(self._job, order, self._cancelled)
        try:
            return run.run()
        finally:
            self._run = None

    def status(self, with_log: bool) -> tuple[Phase, str | None] | None:
        run = self._run
        return None if run is None else (run.phase, run.log() if with_log else None)

    def cancel(self) -> None:
        self._cancelled.set()


def _restore_priority() -> list[str]:
    """Ray makes its workers nice and the first to be killed, and the engine and the client would inherit both."""
    raylet = psutil.Process(os.getppid())
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text(Path(f"/proc/{raylet.pid}/oom_score_adj").read_text())
    try:
        # On Linux this is the calling thread's priority, which is what its children get.
        os.setpriority(os.PRIO_PROCESS, 0, raylet.nice())
    except PermissionError:
        return ["Ray ran the engine and the client at low priority. Start its nodes with RAY_worker_niceness=0."]
    return []
