"""Estimate how long a study has to go."""

import time

from tuner.runner.job import Phase


class TimeLeft:
    """From the trials so far; during the first, from the pace of its requests."""

    def __init__(self, typical_s: float | None, loads_s: float) -> None:
        self._typical_s, self._loads_s = typical_s, loads_s
        self._started = time.monotonic()
        self._ready_s = 0.0

    def left_s(self, phase: Phase, more_rounds: int) -> float | None:
        """A round is one trial, or several side by side."""
        elapsed_s, whole_s = time.monotonic() - self._started, self._typical_s
        if phase.total is None and not phase.share:
            self._ready_s = elapsed_s
        if whole_s is None and phase.share:
            whole_s = self._ready_s + min((elapsed_s - self._ready_s) / phase.share, self._loads_s)
        return None if whole_s is None else max(0.0, whole_s - elapsed_s) + whole_s * more_rounds
