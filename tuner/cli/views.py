"""A study and a trial as the terminal shows them."""

from tuner.cli.output import plain, print_table
from tuner.report.caveats import study_caveats
from tuner.report.explanation import explain
from tuner.report.exports import as_flag, as_json
from tuner.report.figures import trial_metrics_table, trial_segments_table
from tuner.report.leaderboard import leaderboard, prediction_text, ranking_text, setup_text, summary, trial_heading
from tuner.study.results import Study, Trial


def print_leaderboard(study: Study) -> None:
    print(plain(f"{study.spec.name}: {setup_text(study)}"))
    print(plain(f"{ranking_text(study)}\n"))
    print_table([row for _, row in leaderboard(study)])


def print_study(study: Study) -> None:
    print_leaderboard(study)
    for caveat in study_caveats(study):
        print(plain(f"Note: {caveat}"))
    if sentences := explain(study).sentences:
        print(plain("\n".join(["", *sentences, ""])))
    print(plain(summary(study)))
    if study.recommended:
        # Not through Rich, which would wrap it and break the paste.
        print(f"\n{as_flag(study.recommended)}")


def print_trial(study: Study, trial: Trial) -> None:
    lines = [setup_text(study), trial_heading(trial), as_json(trial.speculative_config), *trial.warnings]
    lines += filter(None, [prediction_text(trial)])
    print(plain("\n".join([*lines, *(check.text for check in trial.checks), ""])))
    print_table(trial_metrics_table(study, trial))
    print_table(trial_segments_table(study, trial))
