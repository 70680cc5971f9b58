"""The Ray actor that runs a study's trials, one after another, on the resources it has reserved."""

import contextlib
import os
import pickle
import socket
import threading
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil

from tuner.cluster.placement import NodeFacts
from tuner.cluster.transfer import in_pieces
from tuner.engine.launch import engine_environment
from tuner.engine.machine import Machine
from tuner.paths import empty_folder
from tuner.process.gpus import Gpus, GpusOccupied, GpuWaiter
from tuner.runner.job import Job, Work
from tuner.runner.trial import TrialRun
from tuner.search.messages import TrialPlan
from tuner.study.results import Phase
from tuner.trace.spool import Spool


class Worker:
    """`set_up` and `run` take a pickled argument in pieces. If it is large, `receive` takes the first of them."""

    def __init__(self) -> None:
        self._received: list[bytes] = []
        self._result: list[bytes] = []
        self._cancelled = threading.Event()
        self._run: TrialRun | None = None

    def node(self) -> str:
        import ray

        return ray.get_runtime_context().get_node_id()

    def receive(self, *pieces: bytes) -> None:
        self._received += pieces

    def _argument(self, last: tuple[bytes, ...]) -> Any:
        pieces, self._received = [*self._received, *last], []
        return pickle.loads(b"".join(pieces))

    def set_up(self, known: NodeFacts | None, *pieces: bytes) -> NodeFacts | None:
        """The engine's version and the hardware; None if `engine.command` is not on this machine.

        `known` is what another worker found on this node, which spares a slow `--version`.
        """
        work: Work = self._argument(pieces)
        engine = work.spec.engine
        # The environment that the worker began with: Ray has since set OMP_NUM_THREADS, which would slow the engine.
        base = psutil.Process().environ() if work.environment is None else work.environment
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "") if engine.gpus else ""
        variables = engine_environment(base | {"CUDA_VISIBLE_DEVICES": visible}, engine)
        gpus = Gpus(variables["CUDA_VISIBLE_DEVICES"]) if engine.gpus else None
        folder = work.folder or str(empty_folder())
        machine = Machine(variables, folder if os.path.isdir(folder) else None, gpus, submitted=work.folder is None)
        if not machine.has_program(engine.command[0]):
            return None
        version = known.engine_version if known else machine.engine_version(engine)
        deployment = replace(work.deployment, version=version)
        gpu_waiter = GpuWaiter(gpus, None if deployment.takes_free_memory else deployment.memory_utilization)
        self._job = Job(work, Spool(), machine, gpu_waiter, version)
        return NodeFacts(version, machine.hardware())

    def add_bodies(self, *pieces: bytes) -> None:
        for piece in pieces:
            self._job.bodies.append(piece)

    def wait_for_gpus(self) -> None:
        while not self._cancelled.is_set():
            with contextlib.suppress(GpusOccupied):
                self._job.gpu_waiter.wait(lambda: None)
                return

    def run(self, *pieces: bytes) -> int:
        """Returns how many pieces the pickled result has, each of which `result_piece` gives."""
        plan: TrialPlan = self._argument(pieces)
        self._result = []
        plan.trial.warnings += _restore_priority()
        self._run = run = TrialRun(self._job, plan, self._cancelled)
        try:
            result = run.run()
        finally:
            self._run = None
        for each in [result, *result.further]:
            each.trial.server.host = socket.gethostname()
        self._result = list(in_pieces([pickle.dumps(result)]))
        return len(self._result)

    def result_piece(self, place: int) -> bytes:
        return self._result[place]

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
