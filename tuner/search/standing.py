"""Which configs could be recommended, what each must beat, and what its fresh starts show so far.

Every change has to earn its place. So a contender must beat the baseline, and also its *rivals*: the current config,
the baseline with tuned flags, and, if it has tuned flags itself, its own config without them.
"""

import math
from typing import Literal

from tuner.search.budget import MAX_ROUNDS
from tuner.search.confirmation import (
    clearance,
    doubt_of,
    infeasible_baseline,
    is_proven,
    meets_min_gain,
    rounds_of,
    search_trial_of,
)
from tuner.search.noise import FLOOR, measured_noise, unequal_conditions
from tuner.search.ranking import objective_value, oriented_ratio, pooled_gain
from tuner.search.soundness import lacks_scores
from tuner.study.metrics import lower_is_better
from tuner.study.results import Check, Gain, Trial, baseline_of, current_of
from tuner.study.schema import StudySpec
from tuner.study.space import DEPTH, SCHEDULE, drafter_of

Standing = Literal["unconfirmed", "holds", "open", "doubt", "unscored", "broke", "no_gain"]
"""`holds`: it can be recommended. `open`: its gain could be noise. `doubt`: a constraint or an excess of flawed answers
could be noise. `unscored`: its answers still need scores. `broke`: it is infeasible. `no_gain`: its gain is refuted.
"""

# KV capacities this close are the same memory price.
_SAME_MEMORY = 0.02
# The most that another host, or neighbours, are taken to cost a trial.
_UNEQUAL_COST = 0.15
# A config that missed a limit by less than its noise must lead by this much to be confirmed first.
_NEAR_MISS_LEAD = 0.1
# Within this share of a limit a confirmation takes several rounds, which only this much lead is worth.
_NEAR_LIMIT, _NEAR_LIMIT_LEAD = 0.05, 0.02
# After two rounds, an interval that holds 1 and ends below this is a tie. One round could confirm no smaller gain.
_TIE = 1.15


def contenders(spec: StudySpec, trials: list[Trial]) -> list[Trial]:
    """The search and tuning trials that could still be recommended, in the order in which to confirm them."""
    left, flat = [], set()
    able = [each for each in trials if each.role in ("search", "tuning") and _qualifies(spec, trials, each)]
    # Where a drafter's nearest miss fails, so would its others.
    misses = sorted((each for each in able if each.broken), key=lambda each: -max(c.violation for c in each.broken))
    nearest = {family_of(each): each.number for each in misses}.values()
    able = [each for each in able if not each.broken or each.number in nearest or rounds_of(trials, each)]
    for trial in sorted(able, key=lambda each: _cost(spec, each)):
        if (found := standing(spec, trials, trial)) == "no_gain":
            # Its drafter's slower configs rest on the same luck.
            flat.add(family_of(trial))
        elif found != "broke" and family_of(trial) not in flat:
            left.append(trial)
    # A doubt about answers falls on the drafter, so only the config that raised it may lay it to rest.
    suspects = [each for each in left if any(r.fidelity and r.fidelity.doubt for r in rounds_of(trials, each)[-1:])]
    suspected = {drafter_of(each.speculative_config) for each in suspects}
    left = [each for each in left if each in suspects or drafter_of(each.speculative_config) not in suspected]
    # "Leave it off" cannot be said while speculation may still win.
    left = [each for each in left if each.speculative_config] or left
    ordered = []
    while left:
        ordered.append(_cheapest_tied_for_best(spec, left))
        left = [trial for trial in left if trial is not ordered[-1]]
    return ordered


def untuned_contenders(spec: StudySpec, trials: list[Trial]) -> list[Trial]:
    """The contenders as if no flags had been tuned, by which drafter and depth are chosen."""
    return contenders(spec, [each for each in trials if not each.candidate.engine_args])


def family_of(trial: Trial) -> tuple[str, bool]:
    """Equal for trials of one drafter that both have tuned flags, or both have none."""
    return drafter_of(trial.speculative_config), bool(trial.candidate.engine_args)


def to_confirm(spec: StudySpec, trials: list[Trial]) -> list[Trial]:
    """The contenders. With none, a near miss is confirmed if it ran under worse conditions than its baseline."""
    if order := contenders(spec, trials):
        return order
    ratios = {each.number: each.gain.ratio for each in trials if each.role == "search" and each.feasible and each.gain}
    if not ratios:
        return []
    best = trials[max(ratios, key=lambda number: ratios[number])]
    least = least_gain(spec, trials) or 1 + spec.objective.min_gain
    near = least * (1 - _UNEQUAL_COST) <= ratios[best.number] < least
    undecided = near and standing(spec, trials, best) not in ("broke", "no_gain")
    return [best] if undecided and unequal_conditions(best, baseline_of(trials)) else []


def least_gain(spec: StudySpec, trials: list[Trial]) -> float | None:
    """The gain over the baseline that a search trial needs. None while neither that nor `current` is feasible."""
    ratios = [] if infeasible_baseline(trials) else [1.0]
    ratios += [current.gain.ratio] if (current := feasible_current(trials)) and current.gain else []
    return max(ratios) * (1 + spec.objective.min_gain) if ratios else None


def _qualifies(spec: StudySpec, trials: list[Trial], trial: Trial) -> bool:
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
        if _qualifies(spec, trials, each) and standing(spec, trials, each) not in ("broke", "no_gain")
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
    best_first = sorted(own, key=lambda each: _cost(spec, each))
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


def _cost(spec: StudySpec, trial: Trial) -> float:
    """The objective, turned so that lower is better."""
    lead = _NEAR_MISS_LEAD if trial.broken else _NEAR_LIMIT_LEAD * is_near_a_limit(trial)
    value, penalty = objective_value(spec, trial) or 0.0, 1 + lead
    return value * penalty if lower_is_better(spec.objective.metric) else -value / penalty


def _cheapest_tied_for_best(spec: StudySpec, best_first: list[Trial]) -> Trial:
    """Of the trials within noise of the best, the one with the most KV capacity, and then the shallowest."""
    best = _cost(spec, best_first[0])
    tied = [each for each in best_first if _cost(spec, each) - best <= FLOOR * abs(best)]
    most = max(map(_kv_tokens, tied))
    roomy = [each for each in tied if _kv_tokens(each) >= most * (1 - _SAME_MEMORY)]
    return min(roomy, key=lambda each: ((config := each.speculative_config or {}).get(DEPTH, 0), SCHEDULE in config))


def _kv_tokens(trial: Trial) -> float:
    return min(load.metrics.kv_cache_tokens or 0.0 for load in trial.loads.values())


def more_starts_could_settle(spec: StudySpec, trials: list[Trial], candidate: Trial) -> bool:
    """Whether another round is worth its starts.

    A figure in doubt always gets a second round, and a third unless it lies very near its limit.
    """
    if not (rounds := rounds_of(trials, candidate)):
        return True
    last = rounds[-1]
    if len(rounds) >= MAX_ROUNDS or (last.gain and last.gain.low is None):
        return False
    if len(rounds) == 1:
        return True
    gains = [last.rival_gains.get(each.candidate.key) for each in unbeaten_rivals(spec, trials, candidate)]
    if not infeasible_baseline(trials):
        gains.append(inverse(last.gain) if candidate.role == "current" else last.gain)
    if gains and standing(spec, trials, candidate) == "open":
        return all(clearance(each) > 1 / 2 or not meets_min_gain(spec, each) for each in gains)
    return all(_is_mostly_settled(check) for check in last.checks if check.marginal)


def _is_mostly_settled(check: Check) -> bool:
    """Whether the limit lies in the outer half of the check's interval."""
    value = check.value or 0.0
    edge = (check.low if check.limit < value else check.high) or 0.0
    return abs(check.limit - value) > abs(edge - value) / 2


def is_near_a_limit(trial: Trial) -> bool:
    """Whether the trial is so near a limit that its confirmation may never settle on which side it is."""
    return any(check.marginal and check.violation > -_NEAR_LIMIT for check in trial.checks)


def is_stuck_at_a_limit(spec: StudySpec, trials: list[Trial], trial: Trial) -> bool:
    """Whether its confirmation has left a limit in doubt, and more starts would not settle it."""
    in_doubt = any(check.marginal for each in rounds_of(trials, trial)[-1:] for check in each.checks)
    return in_doubt and standing(spec, trials, trial) == "doubt" and not more_starts_could_settle(spec, trials, trial)


def is_safer(trials: list[Trial], trial: Trial, doubted: Trial) -> bool:
    """Whether the trial is further from each limit that the other's confirmation has left in doubt."""
    theirs = {(c.metric, c.load, c.kind): c.violation for c in starts_of(trials, doubted)[-1].checks if c.marginal}
    return all(c.violation < theirs.get((c.metric, c.load, c.kind), math.inf) for c in trial.checks)
