"""The noise between two starts of one config, which resampling requests cannot see."""

import math
import statistics
from dataclasses import dataclass

from tuner.study.results import Trial

# The least standard deviation, per start, that is ever assumed.
FLOOR = 0.01
ANCHOR = "anchor_step_ms"
# Student's t at 97.5%, from two degrees of freedom on.
_T = (4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23)


@dataclass(frozen=True)
class StartNoise:
    deviation: float = FLOOR
    reach: float = 1.96
    """How many deviations a 95% interval spans on each side."""

    def margin(self, starts: int, rounds: int = 1) -> float:
        """In logs, for a figure that rests on this many starts in each round."""
        return self.reach * self.deviation * math.sqrt(starts / rounds)


def measured_noise(trials: list[Trial], repeats: list[float]) -> StartNoise:
    """From the anchor requests of every start without speculation, and a candidate's repeated objective values."""
    anchors = [trial.server[ANCHOR] for trial in trials if trial.server.get(ANCHOR)]
    groups = [[math.log(value) for value in group] for group in (anchors, repeats) if len(group) > 1]
    # The floor counts as one observation: two starts that agree by chance must not pass for a quiet machine.
    freedom = 1 + sum(len(group) - 1 for group in groups)
    squares = FLOOR**2 + sum(statistics.variance(group) * (len(group) - 1) for group in groups)
    return StartNoise(max(FLOOR, math.sqrt(squares / freedom)), _T[min(max(freedom - 2, 0), len(_T) - 1)])
