"""Trials as CSV: a row for each trial and load."""

import csv
import io
from typing import Any

from tuner.report.exports import as_json
from tuner.study.metrics import CONSTRAINT_METRICS
from tuner.study.results import Study, Trial
from tuner.study.wording import config_label

_ABOUT = ("study", "simulated", "trial", "role", "config", "speculative_config", "state", "feasible", "reason")
_GAIN = ("ratio", "low", "high")


def trials_csv(study: Study, trials: list[Trial]) -> str:
    out = io.StringIO()
    # Quoting all text keeps a spreadsheet that splits at semicolons from finding a formula inside a cell.
    writer = csv.writer(out, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow([*_ABOUT, *(f"gain_{key}" for key in _GAIN), "load", *CONSTRAINT_METRICS])
    for trial in trials:
        config = trial.speculative_config
        about = [study.spec.name, study.simulated, trial.number, trial.role, config_label(config), as_json(config)]
        about += [trial.state, trial.feasible, trial.reason, *(getattr(trial.gain, key, None) for key in _GAIN)]
        for name, metrics in [(name, load.metrics) for name, load in trial.loads.items()] or [("", {})]:
            writer.writerow(map(_inert, [*about, name, *map(metrics.get, CONSTRAINT_METRICS)]))
    return out.getvalue()


def _inert(cell: Any) -> Any:
    """A spreadsheet runs a cell that starts like a formula, even in quotes."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip()[:1] in ("=", "+", "-", "@") else cell
