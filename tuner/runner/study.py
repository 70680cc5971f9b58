"""Start a study or go on with it: connect to Ray, and make sure that nothing has changed."""

import os
from importlib.metadata import version
from typing import Any

from tuner.plan.prepare import Plan
from tuner.runner import cluster
from tuner.runner.loop import Loop, Observer
from tuner.runner.resume import require_same_setup, require_same_study
from tuner.store.reader import Store
from tuner.store.writer import already_running
from tuner.study.document import PlacedError
from tuner.study.results import Study, baseline_of
from tuner.study.secrets import without_secrets


def run_study(plan: Plan, store: Store, ray_address: str | None, observer: Observer) -> Study:
    """Start the study, or go on with it. A baseline that fails gives a study in the state `failed`."""
    name = plan.spec.name
    if stored := store.find(name):
        if stored.holder:
            raise already_running(name, stored.holder)
        require_same_study(stored, plan)
        if stored.state == "finished" and baseline_of(stored.trials) and stored.spec.budget == plan.spec.budget:
            observer.say(
                f"The study {name} has already finished. Raise its budget to go on, or rename it to repeat it."
            )
            return stored
    for note in plan.notes:
        observer.say(note)
    observer.say(f"Connecting to Ray at {ray_address}." if ray_address else "Starting Ray on this machine.")
    environment = None if ray_address else dict(os.environ)
    with cluster.connected(ray_address):
        from tuner.runner.remote import RemoteWorker

        try:
            worker = RemoteWorker(plan, environment, observer.say)
        except PlacedError as error:
            raise plan.file.error(error.place, str(error)) from None
        setup = _setup(plan, worker.facts)
        if stored := store.find(name):
            require_same_study(stored, plan)
            require_same_setup(stored, plan, setup)
            setup = stored.setup if baseline_of(stored.trials) else setup
        Loop(plan, setup, store, worker, observer).run()
    return store.study(name)


def _setup(plan: Plan, facts: dict[str, Any]) -> dict[str, Any]:
    engine = without_secrets(plan.spec.engine)
    return {
        "model": plan.spec.model,
        "model_revision": None,
        "engine_command": engine.command,
        "engine_args": engine.args,
        "engine_env": engine.env,
        **facts,
        "trace_sha256": plan.trace.sha256,
        "schedule_sha256": plan.schedule.sha256,
        "seed": plan.spec.seed,
        "spectune_version": version("spectune"),
    }
