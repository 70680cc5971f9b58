"""`run` and `demo`."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tuner.cli.options import NO_ANSWER, AsJson, Database

if TYPE_CHECKING:
    from tuner.study.results import Study

RayAddress = Annotated[
    str | None,
    typer.Option(metavar="ADDRESS", envvar="RAY_ADDRESS", help="A Ray cluster. Default: start one on loopback."),
]


def named_cluster(ray_address: str | None) -> str | None:
    """`local` is Ray's own word for a new cluster, which must be started the quiet way."""
    return None if ray_address in ("local", "") else ray_address


def run(
    study: Annotated[Path, typer.Argument(metavar="STUDY", help="The study file.")],
    ray_address: RayAddress = None,
    db: Database = None,
    as_json: AsJson = False,
) -> None:
    """Check a study and run it, or go on with an interrupted one."""
    from tuner.plan.prepare import prepare

    cluster = named_cluster(ray_address)
    plan = prepare(study, on_cluster=cluster is not None, ask_engine=False)
    plan.require_candidates()

    from tuner.cli.progress import StudyProgress
    from tuner.runner.study import run_study
    from tuner.store.reader import Store

    progress = StudyProgress()
    try:
        result = run_study(plan, Store(db, create=True), cluster, progress)
    except KeyboardInterrupt:
        progress.say(f"Interrupted. Finished trials are kept; to go on: spectune run {shlex.quote(str(study))}")
        raise typer.Exit(130) from None
    finally:
        progress.clear()
    show_result(result, as_json)


def show_result(result: "Study", as_json: bool, where: str = "") -> None:
    """Ends the command with the study's exit status. `where` has the flags that find it."""
    from tuner.cli.output import print_json, say
    from tuner.cli.views import print_study
    from tuner.report.documents import study_document

    if as_json:
        print_json(study_document(result))
    else:
        say("")
        print_study(result)
    if result.state == "failed":
        logs = f" See: spectune logs {result.spec.name} --trial {len(result.trials) - 1} {where}"
        say(f"error: {result.reason}.{logs.rstrip() if result.trials else ''}")
        raise typer.Exit(1)
    raise typer.Exit(0 if result.answered else NO_ANSWER)


def demo(
    simulate: Annotated[bool, typer.Option("--simulate", help="Use the simulator: no vLLM and no model.")] = False,
    db: Database = None,
    as_json: AsJson = False,
) -> None:
    """Run a whole study on the bundled example."""
    from tuner.cli.output import say
    from tuner.demo.study import write_demo_study
    from tuner.store.reader import Store

    path = write_demo_study(simulate=simulate, taken=Store(db, create=True).names(), say=say)
    say(f"The demo's study file is {path}")
    run(path, ray_address=None, db=db, as_json=as_json)
