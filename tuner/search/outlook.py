"""What more rounds of a confirmation are likely to show. It chooses among starts, and has no part in judging one."""

import math
from dataclasses import dataclass
from statistics import NormalDist

from tuner.search.budget import CONFIRMATION_STARTS, MAX_ROUNDS, REQUEST_SETS
from tuner.search.confirmation import clearance, infeasible_baseline, meets_min_gain, rounds_of
from tuner.search.standing import inverse, standing, unbeaten_rivals
from tuner.study.results import Check, Trial
from tuner.study.schema import StudySpec

WORTH_A_START = 0.004
"""The gain, in logs, that a start must be expected to add."""

# An interval's usual width after the search and after each round, against the first round's. It shrinks faster than
# the root of the rounds, since each also tells more about the noise between starts.
_WIDTHS = (2.0, 1.0, 0.5, 0.36, 0.3, 0.26)
# The first round's margin is this many deviations of one start's figure.
_DEVIATIONS = 3.2
_NO_CHANCE = 0.001


@dataclass(frozen=True)
class Outlook:
    """The chance that a config will be shown to meet its limits, and the rounds that it will take to know."""

    chance: float
    rounds: int

    @property
    def price(self) -> float:
        """The lead, in logs, that makes it worth trying before a config that is already confirmed."""
        return WORTH_A_START * CONFIRMATION_STARTS * self.rounds / max(self.chance, _NO_CHANCE)


def outlook(trials: list[Trial], trial: Trial) -> Outlook:
    """Of a search or tuning trial. Its own start counts here, as it does not in the verdict."""
    rounds = rounds_of(trials, trial)
    done, searched = min(len(rounds), MAX_ROUNDS), {(c.metric, c.load, c.kind): c for c in trial.checks}
    chance, more = 1.0, int(not rounds)
    for check in (each for each in (rounds or [trial])[-1].checks if each.marginal):
        first = searched.get((check.metric, check.load, check.kind), check)
        margin = _margin(check) / _WIDTHS[done] / (abs(check.limit) or 1)
        room = -(done * check.violation + first.violation) / (done + 1) / margin if margin else 0.0
        chance = min(chance, NormalDist().cdf((room - _WIDTHS[-1]) * _DEVIATIONS * math.sqrt(done + 1)))
        settled = next((number for number in range(done + 1, MAX_ROUNDS) if _WIDTHS[number] < room), MAX_ROUNDS)
        more = max(more, min(settled - done, 3), 1)
    return Outlook(chance, more)


def more_starts_could_settle(spec: StudySpec, trials: list[Trial], candidate: Trial) -> bool:
    """Whether another round is worth its starts.

    A figure in doubt always gets a second round, and more while the last one would settle it if it stayed where it is.
    """
    if not (rounds := rounds_of(trials, candidate)):
        return True
    last = rounds[-1]
    if len(rounds) >= MAX_ROUNDS or (last.gain and last.gain.low is None):
        return False
    if len(rounds) == 1:
        return True
    # A doubt about answers is about single requests, and later rounds send no new ones.
    if last.fidelity and last.fidelity.doubt and len(rounds) >= REQUEST_SETS:
        return False
    narrowing = _WIDTHS[-1] / _WIDTHS[len(rounds)]
    gains = [last.rival_gains.get(each.candidate.key) for each in unbeaten_rivals(spec, trials, candidate)]
    if not infeasible_baseline(trials):
        gains.append(inverse(last.gain) if candidate.role == "current" else last.gain)
    if gains and standing(spec, trials, candidate) == "open":
        may_fall = len(rounds) == 2
        if not all(clearance(each) > narrowing if meets_min_gain(spec, each) else may_fall for each in gains):
            return False
    marginal = (check for check in last.checks if check.marginal)
    return all(abs(check.limit - (check.value or 0.0)) > narrowing * _margin(check) for check in marginal)


def _margin(check: Check) -> float:
    """How far its interval reaches towards the limit."""
    value = check.value or 0.0
    return abs(((check.low if check.limit < value else check.high) or 0.0) - value)
