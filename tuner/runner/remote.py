"""The driver's side of one worker. Import it only once `cluster.connected` holds, since it imports Ray."""

import contextlib
import time
from collections.abc import Collection
from typing import Any, Literal

import ray
from ray.exceptions import OutOfMemoryError, RayError, RayTaskError

from tuner.errors import SpectuneError
from tuner.runner.job import Order, Phase
from tuner.runner.placement import Reservation
from tuner.runner.worker import Worker
from tuner.store.lease import HEARTBEAT_S

State = Literal["requested", "setting_up", "idle", "running", "gpus_occupied"]

_STATUS_EVERY_S = 0.5
_SILENT_S = 120
_Actor: Any = ray.remote(Worker)


class WorkerLost(SpectuneError):
    def __init__(self, cause: str, *, out_of_memory: bool = False) -> None:
        super().__init__(f"the Ray worker was lost: {cause}")
        self.out_of_memory = out_of_memory


class RemoteWorker:
    """No method waits. `call` is what the worker is doing, and `result` gives its answer once it is `ready`."""

    def __init__(self, wanted: Reservation, not_on: Collection[str]) -> None:
        self._actor = _Actor.options(
            max_concurrency=3,
            num_cpus=wanted.cpus,
            num_gpus=wanted.gpus,
            accelerator_type=wanted.accelerator,
            label_selector={"ray.io/node-id": f"!in({','.join(not_on)})"} if not_on else None,
        ).remote()
        self.wanted, self.since = wanted, time.monotonic()
        self.state: State = "requested"
        self.call: Any = self._actor.node.remote()
        self.node = ""
        self.phase, self.log = Phase("starting"), ""
        self._status: Any = None
        self._asked = self._logged = 0.0

    def set_up(self, work: Any, known: dict[str, Any] | None) -> None:
        self._enter("setting_up", self._actor.set_up.remote(work, known))

    def start(self, order: Order) -> None:
        self.phase, self.log, self._status = Phase("starting"), "", None
        self._enter("running", self._actor.run.remote(order))

    def wait_for_gpus(self) -> None:
        self._enter("gpus_occupied", self._actor.wait_for_gpus.remote())

    def rest(self) -> None:
        self._enter("idle", None)

    def _enter(self, state: State, call: Any) -> None:
        self.state, self.call, self.since = state, call, time.monotonic()

    def ready(self) -> bool:
        if self.state == "running" and not self._follow():
            return True
        return self.call is not None and _done(self.call)

    def result(self) -> Any:
        if not _done(self.call):
            raise WorkerLost(f"it has not answered for {_SILENT_S} s")
        try:
            return ray.get(self.call)
        except RayTaskError as error:
            if isinstance(error.cause, SpectuneError | OSError):
                raise SpectuneError(str(error.cause)) from None
            raise
        except RayError as error:
            if isinstance(error, OutOfMemoryError) or "running low on memory" in str(error):
                raise WorkerLost("its node ran out of memory", out_of_memory=True) from None
            # Only a worker that never came up has a cause worth reading, such as a package missing on its node.
            lines = str(error).splitlines() if self.state == "requested" else []
            cause = next((line.strip() for line in reversed(lines) if "Error: " in line), None)
            raise WorkerLost(cause or "it was killed, or its node is gone") from None

    def _follow(self) -> bool:
        """Bring `phase` and `log` up to date. False if the worker has fallen silent."""
        now = time.monotonic()
        if self._status is not None:
            if not _done(self._status):
                return now - self._asked < _SILENT_S
            with contextlib.suppress(RayError):
                if status := ray.get(self._status):
                    self.phase, self.log = status[0], self.log if status[1] is None else status[1]
            self._status = None
        if now - max(self._asked, self.since) >= _STATUS_EVERY_S:
            with_log = now - self._logged >= HEARTBEAT_S
            self._asked, self._logged = now, now if with_log else self._logged
            self._status = self._actor.status.remote(with_log)
        return True

    def cancel(self) -> None:
        self._actor.cancel.remote()

    def release(self) -> None:
        """An engine that still runs is ended by its watchdog."""
        ray.kill(self._actor)


def wait_for_any(workers: Collection[RemoteWorker], timeout_s: float) -> None:
    if calls := [worker.call for worker in workers if worker.call is not None]:
        ray.wait(calls, timeout=timeout_s)
    else:
        time.sleep(timeout_s)


def _done(call: Any) -> bool:
    return bool(ray.wait([call], timeout=0, fetch_local=False)[0])
