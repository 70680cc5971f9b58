"""What a config must beat to be recommended, and what its fresh starts show so far.

Every change has to earn its place. So a contender must beat the baseline, and also its *rivals*: the current config,
the baseline with tuned flags, and, if it has tuned flags itself, its own config without them.
"""

import math
from typing import Literal

from tuner.search.confirmation import (
    doubt_of,
    infeasible_baseline,
    is_proven,
    meets_min_gain,
    rounds_of,
    search_trial_of,
)
from tuner.search.noise import measured_noise
from tuner.search.ranking import objective_value, oriented_ratio, pooled_gain
from tuner.search.soundness import lacks_scores
from tuner.study.metrics import lower_is_better
from tuner.study.results import Gain, Trial, current_of
from tuner.study.schema import StudySpec

Standing = Literal["unconfirmed", "holds", "open", "doubt", "unscored", "broke", "no_gain"]
"""`holds`: it can be recommended. `open`: its gain could be noise. `doubt`: a constraint or an excess of flawed answers
could be noise. `unscored`: its answers still need scores. `broke`: it is infeasible. `no_gain`: its gain is refuted.
"""

# After two rounds, an interval that holds 1 and ends below this is a tie. One round could confirm no smaller gain.
_TIE = 1.15


def least_gain(spec: StudySpec, trials: list[Trial]) -> float | None:
    """The gain over the baseline that a search trial needs. None while neither that nor `current` is feasible."""
    ratios = [] if infeasible_baseline(trials) else [1.0]
    ratios += [current.gain.ratio] if (current := feasible_current(trials)) and current.gain else []
    return max(ratios) * (1 + spec.objective.min_gain) if ratios else None


def qualifies(spec: StudySpec, trials: list[Trial], trial: Trial) -> bool:
    """Whether the trial's own start makes it worth a confirmation.

    A trial that was pruned behind a leader may outlast it. Its confirmation covers the loads that it skipped.
    """
    if not (_is_measured(spec, trial) and (meets_min_gain(spec, trial.gain) or infeasible_baseline(trials))):
        return False
    gains = (searched_gain(spec, trial, other) for other in _simpler_answers(spec, trials, trial))
    return all(gain is None or meets_min_gain(spec, gain) for gain in gains)


def _is_measured(spec: StudySpec, trial: Trial) -> bool:
    return trial.feasible is not False and not trial.unjudged and objective_value(spec, trial) is not None


def searched_gain(spec: StudySpec, trial: Trial, other: Trial) -> Gain | None:
    """One trial's gain over another that got the search's requests."""
    metric = spec.objective.metric
    ratio = oriented_ratio(metric, objective_value(spec, trial), objective_value(spec, other))
    return None if ratio is None else Gain(metric, spec.objective_load, ratio, None, None)


def _simpler_answers(spec: StudySpec, trials: list[Trial], trial: Trial) -> list[Trial]:
    """The rivals that could be the answer themselves."""
    others = []
    if trial.speculative_config and (tuned := tuned_baseline(spec, trials)):
        others.append(tuned)
    if trial.candidate.engine_args:
        others += [e for e in trials if e.role == "search" and e.speculative_config == trial.speculative_config]
    others = [
        each
        for each in others
        if qualifies(spec, trials, each) and standing(spec, trials, each) not in ("broke", "no_gain")
    ]
    return [*filter(None, [feasible_current(trials)]), *others]


def rivals_of(spec: StudySpec, trials: list[Trial], trial: Trial) -> list[Trial]:
    """What the trial's candidate must beat in its confirmation besides the baseline, in the order of their starts."""
    if trial.role not in ("search", "tuning"):
        return []
    current = None if unfit_current(trials) else current_of(trials)
    # However the search ranked it, so that speculation is never credited with what the flags gain.
    tuned = tuned_baseline(spec, trials) if trial.speculative_config and trial.role == "tuning" else None
    rivals = filter(None, [current, tuned, *_simpler_answers(spec, trials, trial)])
    return list({each.number: each for each in rivals}.values())


def tuned_baseline(spec: StudySpec, trials: list[Trial]) -> Trial | None:
    """The best tuning trial without speculation that has broken no constraint."""
    own = (
        each for each in trials if each.role == "tuning" and not each.speculative_config and _is_measured(spec, each)
    )
    best_first = sorted(own, key=lambda each: cost(spec, each))
    return next((each for each in best_first if not _broke(rounds_of(trials, each))), None)


def unbeaten_rivals(spec: StudySpec, trials: list[Trial], trial: Trial) -> list[Trial]:
    """The rivals that the trial's next round has to start."""
    gains = rounds[-1].rival_gains if (rounds := rounds_of(trials, trial)) else {}
    return [each for each in rivals_of(spec, trials, trial) if not is_proven(spec, gains.get(each.candidate.key))]


def rival_gains(spec: StudySpec, earlier: list[Trial], trial: Trial) -> dict[str, Gain]:
    """A confirmation's gain over each rival, in all the rounds that they shared. An unfit `current` counts too."""
    own = [*(each for each in rounds_of(earlier, trial) if each.state == "complete"), trial]
    rivals = [*rivals_of(spec, earlier, search_trial_of(earlier, trial)), *filter(None, [current_of(earlier)])]
    gains = {}
    for key, rival in {each.candidate.key: each for each in rivals if each.candidate != trial.candidate}.items():
        theirs = {each.against: each for each in rounds_of(earlier, rival) if each.state == "complete"}
        pairs = [(each, theirs[each.against]) for each in own if each.against in theirs]
        if pairs and (gain := pooled_gain(spec, pairs, measured_noise([*earlier, trial]))):
            gains[key] = gain
    return gains


def starts_of(trials: list[Trial], trial: Trial) -> list[Trial]:
    """The starts that count as evidence for a candidate. The current config's first does, since no luck chose it."""
    return [*([trial] if trial.role == "current" else []), *rounds_of(trials, trial)]


def feasible_current(trials: list[Trial]) -> Trial | None:
    """The current config's first start, if it met the constraints when it was last measured."""
    return current if (current := current_of(trials)) and starts_of(trials, current)[-1].feasible else None


def unfit_current(trials: list[Trial]) -> Trial | None:
    """The start that shows that the current config cannot stay. That takes two bad starts, or scores of garbage."""
    if (current := current_of(trials)) is None:
        return None
    starts = starts_of(trials, current)
    bad = sum(each.feasible is False or bool(each.broken) for each in starts)
    is_garbage = current.state == "disqualified" and current.fidelity and current.fidelity.scored
    return starts[-1] if starts[-1].feasible is False and (bad > 1 or is_garbage) else None


def standing(spec: StudySpec, trials: list[Trial], candidate: Trial) -> Standing:
    """What the confirmations so far say about the candidate of a search, tuning or current trial."""
    if candidate.role == "current":
        return _standing_of_current(spec, trials, candidate)
    if not (rounds := rounds_of(trials, candidate)):
        return "unconfirmed"
    if _broke(rounds):
        return "broke"
    last = rounds[-1]
    lead = _lead(spec, last.gain, candidate.gain, len(rounds), may_tie=not candidate.speculative_config)
    if infeasible_baseline(trials, clearly=True):
        lead = "holds"
    elif lead == "no_gain" and infeasible_baseline(trials):
        lead = "open"
    leads = [lead]
    for rival in rivals_of(spec, trials, candidate):
        gain = last.rival_gains.get(rival.candidate.key)
        leads.append(_lead(spec, gain, searched_gain(spec, candidate, rival), len(rounds)) if gain else "open")
    if "no_gain" in leads or "open" in leads:
        return "no_gain" if "no_gain" in leads else "open"
    if doubt_of(last):
        return "doubt"
    return "unscored" if lacks_scores(trials, last) else "holds"


def _standing_of_current(spec: StudySpec, trials: list[Trial], current: Trial) -> Standing:
    """It needs no gain and no round, unless it looks unfit or the baseline looks faster. `no_gain`: the baseline is."""
    if unfit_current(trials):
        return "broke"
    starts = starts_of(trials, current)
    last, rounds = starts[-1], len(starts) - 1
    lead: Standing = "no_gain"
    if not infeasible_baseline(trials, clearly=True) and (gain := inverse(last.gain)):
        lead = _lead(spec, gain, inverse(current.gain), rounds)
    if lead == "holds" and rounds:
        return "no_gain"
    in_doubt = not last.feasible or (last.fidelity and last.fidelity.doubt)
    if in_doubt or lead != "no_gain":
        return "unconfirmed" if not rounds else "doubt" if in_doubt else "open"
    return "unscored" if all(lacks_scores(trials, each) for each in starts) else "holds"


def _lead(spec: StudySpec, gain: Gain | None, searched: Gain | None, rounds: int, *, may_tie: bool = True) -> Standing:
    """Whether a gain `holds`, is `open` or is refuted. `searched` is the same gain before these rounds."""
    if gain is None:
        return "no_gain"
    if is_proven(spec, gain):
        return "holds"
    if may_tie and rounds > 1 and gain.low and gain.high and gain.low <= 1 and gain.high <= _TIE:
        return "no_gain"
    # A confirmation that fell short may be too noisy to refute the gain that the search found.
    before = searched.ratio if searched else 0.0
    together = before * gain.ratio**rounds >= (1 + spec.objective.min_gain) ** (rounds + 1)
    hopeful = meets_min_gain(spec, gain) or (together and (gain.high is None or gain.high >= before))
    return "open" if hopeful else "no_gain"


def inverse(gain: Gain | None) -> Gain | None:
    """The same comparison, seen from the other side."""
    if gain is None or not gain.ratio:
        return None
    low, high = (1 / each if each else None for each in (gain.high, gain.low))
    return Gain(gain.metric, gain.load, 1 / gain.ratio, low, high)


def _broke(rounds: list[Trial]) -> bool:
    return any(each.feasible is False for each in rounds)


def cost(spec: StudySpec, trial: Trial, price: float = 0.0) -> float:
    """The objective, turned so that lower is better, and made worse by `price`, in logs."""
    value, factor = objective_value(spec, trial) or 0.0, math.exp(price)
    return value * factor if lower_is_better(spec.objective.metric) else -value / factor
