"""Start a study or go on with it: connect to Ray, and make sure that nothing has changed."""

import os
from dataclasses import replace
from importlib.metadata import version
from typing import Any

from tuner.plan.fingerprint import fingerprint
from tuner.plan.prepare import Plan, placed_in
from tuner.runner import cluster
from tuner.runner.earlier import earlier_study
from tuner.runner.loop import Loop, Observer
from tuner.runner.placement import gpus_per_trial, reservation
from tuner.runner.resume import require_same_setup, require_same_study
from tuner.store.reader import Store
from tuner.store.writer import already_running
from tuner.study.results import Study, baseline_of
from tuner.study.secrets import without_secrets
from tuner.workload.mix import mix_of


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
    earlier = earlier_study(plan, store)
    if obstacle := plan.checker.site.obstacle:
        raise plan.file.error(obstacle.place, str(obstacle))
    # Without a version the check is provisional until a worker has told one.
    said = [*plan.notes, plan.outline.text()] if plan.check.version else plan.load_notes
    for note in said:
        observer.say(note)
    observer.say(f"Connecting to Ray at {ray_address}." if ray_address else "Starting Ray on this machine.")
    environment = None if ray_address else dict(os.environ)
    with cluster.connected(ray_address):
        from tuner.runner.remote import RemoteWorker

        with placed_in(plan.file):
            worker = RemoteWorker(_on_this_cluster(plan), environment, observer.say)
        plan = plan.for_version(worker.facts["engine_version"])
        plan.require_candidates()
        for note in (note for note in [*plan.notes, plan.outline.text()] if note not in said):
            observer.say(note)
        setup = _setup(plan, worker.facts)
        if stored := store.find(name):
            require_same_study(stored, plan)
            require_same_setup(stored, plan, setup)
            setup = stored.setup | {"refused": setup["refused"]} if baseline_of(stored.trials) else setup
        Loop(plan, setup, store, worker, observer, earlier).run()
    return store.study(name)


def check_cluster(plan: Plan, ray_address: str) -> None:
    """Raise InputError if the cluster can never run the study's trials. Reserves nothing."""
    with cluster.connected(ray_address), placed_in(plan.file):
        _on_this_cluster(plan)


def _on_this_cluster(plan: Plan) -> Plan:
    """The plan with its number of GPUs settled. The parallel sizes may be in a `--config` file."""
    import ray

    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
    engine = plan.spec.engine
    gpus = gpus_per_trial(engine.model_copy(update={"args": plan.checker.deployment.args}), nodes)
    reservation(gpus, engine.accelerator, nodes, free={})
    return replace(plan, spec=plan.spec.model_copy(update={"engine": engine.model_copy(update={"gpus": gpus})}))


def _setup(plan: Plan, facts: dict[str, Any]) -> dict[str, Any]:
    engine, from_file = without_secrets(plan.spec.engine), plan.config_args
    return {
        "model": plan.spec.model,
        "model_revision": None,
        "engine_command": engine.command,
        "engine_args": engine.args,
        "config_args": from_file and without_secrets(engine.model_copy(update={"args": from_file})).args,
        "engine_env": engine.env,
        "folder": str(plan.file.folder),
        "fingerprint": fingerprint(plan.checker.drafters.models, plan.checker.deployment),
        **facts,
        "trace_sha256": plan.trace.sha256,
        "traffic": mix_of(plan.trace, thinned=bool(plan.spec.trace.sample)),
        "loads_derived": not plan.file.spec.loads,
        "schedule_sha256": plan.schedule.sha256,
        "seed": plan.spec.seed,
        "refused": [{"speculative_config": each.config, "reason": each.reason} for each in plan.check.refused],
        "spectune_version": version("spectune"),
    }
