"""The driver's side of a worker. Import it only once `cluster.connected` holds, since it imports Ray."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError

from tuner.errors import SpectuneError
from tuner.plan.prepare import Plan
from tuner.runner.job import Order, Outcome, Phase
from tuner.runner.placement import gpus_per_trial, reservation
from tuner.runner.worker import Worker
from tuner.store.lease import HEARTBEAT_S
from tuner.study.document import PlacedError

_POLL_S = 0.5
_CANCEL_S = 8


class RemoteWorker:
    """One worker serves the whole study, so that every config is measured on the same GPUs."""

    def __init__(self, plan: Plan, environment: dict[str, str] | None, say: Callable[[str], None]) -> None:
        engine = plan.spec.engine
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
        gpus = gpus_per_trial(engine, nodes)
        options = reservation(gpus, engine.accelerator, nodes, ray.available_resources())
        spec = plan.spec.model_copy(update={"engine": engine.model_copy(update={"gpus": gpus})})
        actor_class: Any = ray.remote(Worker)
        self._actor = actor_class.options(max_concurrency=3, **options).remote()
        with _ray_errors():
            if not ray.wait([self._actor.status.remote(False)], timeout=20)[0]:
                say("Waiting for a Ray worker with free resources.")
            facts = ray.get(
                self._actor.set_up.remote(
                    spec,
                    plan.schedule.loads,
                    plan.schedule.confirmation,
                    plan.schedule.bodies,
                    str(plan.file.folder),
                    environment,
                )
            )
        if facts is None:
            fix = "install vLLM there, or give the path of its `vllm`"
            raise PlacedError(("engine", "command"), f"`{engine.command[0]}` is not a program on the worker; {fix}")
        self.facts: dict[str, Any] = facts | {"gpus": gpus}

    def run(
        self,
        order: Order,
        on_phase: Callable[[Phase, str | None], None],
        on_end: Callable[[Outcome], None],
    ) -> None:
        """`on_phase` gets the log so far every few seconds. `on_end` is called also after Ctrl-C."""
        running = self._actor.run.remote(order)
        logged = time.monotonic()
        with _ray_errors():
            try:
                while not ray.wait([running], timeout=_POLL_S)[0]:
                    with_log = time.monotonic() - logged >= HEARTBEAT_S
                    logged = time.monotonic() if with_log else logged
                    if status := ray.get(self._actor.status.remote(with_log)):
                        on_phase(*status)
            except BaseException:
                # Wait for the engine to stop, so that nothing outlives the command.
                with contextlib.suppress(RayError, GetTimeoutError):
                    self._actor.cancel.remote()
                    on_end(ray.get(running, timeout=_CANCEL_S))
                raise
            on_end(ray.get(running))


@contextlib.contextmanager
def _ray_errors() -> Iterator[None]:
    try:
        yield
    except RayTaskError as error:
        if isinstance(error.cause, SpectuneError):
            raise SpectuneError(str(error.cause)) from None
        raise
    except RayError as error:
        lines = str(error).strip().splitlines()
        cause = next((line for line in reversed(lines) if "Error: " in line), lines[0]).strip()
        raise SpectuneError(f"the Ray worker was lost: {cause}") from None
