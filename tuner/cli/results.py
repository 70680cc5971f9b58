"""The commands that read stored studies."""

from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from tuner.cli.options import NO_ANSWER, AsJson, Database, Name, Server, client_for

if TYPE_CHECKING:
    from tuner.service.client import Client
    from tuner.store.reader import Store


class Format(StrEnum):
    json = "json"
    shell = "shell"
    yaml = "yaml"
    compose = "compose"
    k8s = "k8s"


def list_studies(server: Server = None, db: Database = None, as_json: AsJson = False) -> None:
    """List studies, newest first."""
    from tuner.cli.output import print_json, print_table
    from tuner.report.documents import study_entry
    from tuner.report.leaderboard import study_row

    studies = _source(server, db).studies()
    if as_json:
        print_json([study_entry(study) for study in studies])
    elif studies:
        print_table([study_row(study) for study in studies])
    else:
        print("No studies yet. Start one with `spectune run`, `spectune submit` or `spectune demo`.")


def status(name: Name, server: Server = None, db: Database = None, as_json: AsJson = False) -> None:
    """Show a study's progress or its result."""
    from tuner.cli.output import print_json
    from tuner.cli.views import print_study
    from tuner.report.documents import study_document

    study = _source(server, db).study(name)
    if as_json:
        print_json(study_document(study))
    else:
        print_study(study)


def trials(
    name: Name,
    trial: Annotated[int | None, typer.Option(metavar="N", help="Show one trial's metrics and segments.")] = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Write CSV: a row for each trial and load.")] = False,
    server: Server = None,
    db: Database = None,
    as_json: AsJson = False,
) -> None:
    """Rank a study's trials, or show one in full."""
    from tuner.cli.output import print_json, say
    from tuner.cli.views import print_leaderboard, print_trial
    from tuner.report.documents import chosen_trials, trial_document
    from tuner.report.leaderboard import summary
    from tuner.report.spreadsheet import trials_csv

    study = _source(server, db).study(name)
    chosen = chosen_trials(study, trial)
    if not chosen:
        say(summary(study))
    if as_json:
        print_json([trial_document(study, each) for each in chosen])
    elif as_csv:
        print(trials_csv(study, chosen), end="")
    elif trial is None:
        print_leaderboard(study)
    else:
        print_trial(study, chosen[0])


def logs(
    name: Name,
    trial: Annotated[int | None, typer.Option(metavar="N", help="Only this trial's log.")] = None,
    server: Server = None,
    db: Database = None,
    as_json: AsJson = False,
) -> None:
    """Print the engine's log of each trial."""
    from tuner.cli.output import plain, print_json, say
    from tuner.report.documents import chosen_trials, log_document
    from tuner.report.leaderboard import summary, trial_heading

    store = _source(server, db)
    study = store.study(name)
    found = [(each, store.log(name, each.number)) for each in chosen_trials(study, trial)]
    if not found:
        say(summary(study))
    if as_json:
        print_json([log_document(each, log) for each, log in found])
        return
    for each, log in found:
        print(plain(f"==> {trial_heading(each)}\n{log.rstrip()}\n"))


def recommend(
    name: Name,
    form: Annotated[
        Format,
        typer.Option(
            "--format",
            help="The bare config (null for leave_off), a vllm serve command, vLLM's config file, or a container.",
        ),
    ] = Format.json,
    server: Server = None,
    db: Database = None,
    as_json: AsJson = False,
) -> None:
    """Print the config to deploy."""
    from tuner.cli.output import print_json, say
    from tuner.report import exports
    from tuner.report.caveats import study_caveats
    from tuner.report.documents import study_document
    from tuner.report.leaderboard import summary
    from tuner.study.wording import measured_on

    study = _source(server, db).study(name)
    for caveat in study_caveats(study):
        say(f"Note: {caveat}")
    say(summary(study))
    if as_json:
        print_json(study_document(study))
    elif study.answered:
        if form is Format.shell:
            say(" ".join([measured_on(study), *exports.environment_notes(study)]))
        print(exports.export(study, study.recommended, form))
    raise typer.Exit(0 if study.answered else NO_ANSWER)


def _source(server: str | None, db: str | None) -> "Client | Store":
    if client := client_for(server, db):
        return client

    from tuner.store.reader import Store

    return Store(db)
