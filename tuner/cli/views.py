"""A study, its progress and its trials as the terminal shows them."""

import typer
from msgspec.structs import replace

from tuner.cli.options import NO_ANSWER
from tuner.cli.output import StatusLine, print_json, print_prose, print_table, print_text, say
from tuner.report import exports
from tuner.report.curves import CURVES_LEGEND, curves_table
from tuner.report.decision import Decision, decision_of
from tuner.report.depths import DEPTHS_LEGEND, depth_sentences, depths_table
from tuner.report.documents import study_document
from tuner.report.explanation import explain
from tuner.report.figures import loads_table, steps_table, trial_metrics_table, trial_segments_table
from tuner.report.fleet import fleets_of
from tuner.report.fleet_text import fleet_basis, fleet_table
from tuner.report.leaderboard import (
    checks_table,
    export_warning,
    leaderboard,
    prediction_text,
    progress_text,
    ranking_text,
    setup_text,
    trial_heading,
)
from tuner.study.names import reworded
from tuner.study.results import Progress, Study, Trial


class StudyProgress(StatusLine):
    """Shows a running study: its progress on the status line, and a line for each finished trial."""

    def say(self, message: str) -> None:
        self.clear()
        say(message)

    def progress(self, progress: Progress) -> None:
        self.show(progress_text(progress), stage=(progress.trial, progress.phase))

    def finished(self, trial: Trial) -> None:
        self.say(f"{trial_heading(trial)} ({trial.duration_s:.0f} s)")


def exit_with_result(study: Study, as_json: bool, where: str = "") -> None:
    """Print a study that has ended, and exit with its status. `where` has the flags with which `logs` finds it."""
    if as_json:
        print_json(study_document(study))
    else:
        say("")
        print_study(study, brief=True)
    if study.state == "failed":
        logs = f" See: spectune logs {study.spec.name} --trial {len(study.trials) - 1} {where}"
        say(f"error: {study.reason}.{logs.rstrip() if study.trials else ''}")
        raise typer.Exit(1)
    raise typer.Exit(0 if study.answered else NO_ANSWER)


def print_leaderboard(study: Study) -> None:
    """The ranked trials, and what probed starts measured."""
    _print_trials(study, setup_text(study), decision_of(study).trial)
    _print_depths(study)


def print_study(study: Study, *, brief: bool = False) -> None:
    """The evidence, and last the answer. `brief` leaves out the tables of loads, depths and curves."""
    decision = decision_of(study)
    _print_trials(study, decision.setup, decision.trial)
    if not brief:
        print_table(loads_table(study))
        _print_depths(study)
    if fleets := fleets_of(study):
        if not brief:
            print_prose(CURVES_LEGEND)
            print_table(curves_table(study, fleets))
        print_prose(fleet_basis(study, fleets))
        print_table(fleet_table(fleets))
    if sentences := explain(study).sentences:
        print_prose(*sentences, "")
    print_prose(*decision_lines(decision))
    if decision.paste:
        print_text("", f"{decision.paste.label}:")
        # As it is, since a line that was wrapped or cleaned would not paste.
        print(decision.paste.text)


def decision_lines(decision: Decision) -> list[str]:
    """The notes, and then the answer without its flags."""
    notes = [f"Note: {each}" for each in filter(None, [*decision.caveats, decision.simulated])]
    lines = [" ".join(filter(None, [decision.sentence, decision.detail])), *decision.grounds]
    lines += [f"Next: {decision.next_step}"] if decision.next_step else []
    return [*notes, *[""] * bool(notes), decision.title, *(f"  {line}" for line in lines)]


def _print_trials(study: Study, setup: str, recommended: Trial | None) -> None:
    print_prose(f"{study.spec.name}: {setup}", *[ranking_text(study)] * bool(study.trials), "")
    print_table([row for _, row in leaderboard(study, recommended=recommended)])


def _print_depths(study: Study) -> None:
    if rows := depths_table(study):
        print_prose(DEPTHS_LEGEND)
        print_table(rows)
    if sentences := depth_sentences(study):
        print_prose(*sentences, "")


def print_trial(study: Study, trial: Trial) -> None:
    print_text(setup_text(study), reworded(study, trial_heading(trial)))
    config = [exports.as_json(trial.speculative_config)] if trial.speculative_config else []
    notes = [export_warning(study, trial), *trial.warnings, prediction_text(study, trial)]
    print_text(*config, *filter(None, notes), "")
    _print_depths(replace(study, trials=[trial]))
    print_table(checks_table(study, trial))
    # All loads side by side would not fit a terminal.
    for name, load in trial.loads.items():
        print_table(trial_metrics_table(study, replace(trial, loads={name: load})))
    print_table(steps_table(study, trial))
    print_table(trial_segments_table(study, trial))
