"""A study's trials as ranked rows, the same in the terminal and the browser."""

from tuner.report.figures import trial_figure
from tuner.search.ranking import objective_value, ranked
from tuner.study.results import Progress, Study, Trial
from tuner.study.wording import config_label, counted, interval_text


def leaderboard(study: Study) -> list[tuple[Trial, dict[str, str]]]:
    """Each trial with its row. Only feasible trials have a rank."""
    spec, rows = study.spec, []
    metric, load = spec.objective.metric, spec.objective_load
    for place, trial in enumerate(ranked(spec, study.trials), start=1):
        row = {
            "rank": str(place) if trial.feasible and objective_value(spec, trial) is not None else "",
            "trial": str(trial.number),
            "config": config_label(trial.speculative_config),
            metric: trial_figure(trial, load, metric),
            "gain": f"{trial.gain.ratio:.2f}x ({interval_text(trial.gain)})" if trial.gain else "",
            "accepted": trial_figure(trial, load, "acceptance_rate"),
            "result": result_text(trial),
        }
        rows.append((trial, row))
    return rows


def result_text(trial: Trial) -> str:
    word = {True: "feasible", False: "infeasible", None: "not judged"}[trial.feasible]
    word = word if trial.state == "complete" else trial.state
    return f"{word}: {trial.reason}" if trial.reason else word


def summary(study: Study) -> str:
    """The verdict in a sentence, or where the study stands."""
    finished = counted(sum(trial.state not in ("running", "interrupted") for trial in study.trials), "finished trial")
    if study.verdict:
        text = study.verdict.summary
    elif study.state == "running":
        text = f"Running: {progress_text(study.progress)}." if study.progress else "Running."
    elif study.state == "failed":
        text = f"The study stopped: {study.reason}."
    else:
        text = f"The study is {study.state}, with {finished}. Run its study file again to go on."
    return f"[simulated] {text}" if study.simulated else text


def progress_text(progress: Progress) -> str:
    text = f"[{progress.trial + 1}/{progress.trials}] trial {progress.trial}, {progress.config}: {progress.phase}"
    if progress.total is not None:
        text += f", {progress.done}/{progress.total} requests"
    if (seconds := progress.seconds_left) is not None:
        text += f", about {seconds / 60:.0f} min left" if seconds >= 90 else f", about {seconds:.0f} s left"
    return text


def setup_text(study: Study) -> str:
    setup = study.setup
    hardware = setup["hardware"]
    machine = " + ".join(hardware["gpus"]) or f"{hardware['cores']} cores of {hardware['cpu']}"
    return f"{setup['model']}, vLLM {setup['engine_version'] or 'of unknown version'}, {machine}"


def trial_heading(trial: Trial) -> str:
    return f"trial {trial.number}, {config_label(trial.speculative_config)}: {result_text(trial)}"


def study_row(study: Study) -> dict[str, str]:
    gain = study.featured.gain if study.recommended and study.featured else None
    return {
        "study": study.spec.name,
        "state": f"{study.state} (simulated)" if study.simulated else study.state,
        "verdict": study.verdict.name if study.verdict else "",
        "config": config_label(study.recommended) if study.recommended else "",
        "gain": f"{gain.ratio:.2f}x" if gain else "",
        "starts": str(len(study.trials)),
        "created": f"{study.created_at.astimezone():%Y-%m-%d %H:%M}",
    }


def ranking_text(study: Study) -> str:
    return f"Ranked by {study.spec.objective.metric} at the load {study.spec.objective_load}."


def checks_table(trial: Trial) -> list[dict[str, str]]:
    words = {True: "met", False: "broken", None: "not measured"}
    return [{"result": words[check.met], "constraint": check.text} for check in trial.checks]
