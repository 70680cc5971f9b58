"""Which configs could still be recommended, and in which order they are worth their confirmation."""

import math

from tuner.search.confirmation import rounds_of
from tuner.search.noise import FLOOR, unequal_conditions
from tuner.search.outlook import more_starts_could_settle, outlook
from tuner.search.standing import cost, least_gain, qualifies, standing
from tuner.study.results import Trial, baseline_of
from tuner.study.schema import StudySpec
from tuner.study.space import DEPTH, SCHEDULE, drafter_of

# KV capacities this close are the same memory price.
_SAME_MEMORY = 0.02
# The most that another host, or neighbours, are taken to cost a trial.
_UNEQUAL_COST = 0.15
# Once a config has been left in doubt, one with less than this chance is not tried. Nor is any after this many.
_LEAST_CHANCE, _MAX_IN_DOUBT = 0.15, 3


def contenders(spec: StudySpec, trials: list[Trial]) -> list[Trial]:
    """The search and tuning trials that could still be recommended, in the order in which to confirm them.

    Those that more starts would not settle come after all that are worth a try.
    """
    left = _not_refuted(spec, trials)
    spent = [each for each in left if is_spent(spec, trials, each)]
    # Where a gain stays in doubt, so would a smaller one.
    bar = min((cost(spec, each) for each in spent if standing(spec, trials, each) == "open"), default=math.inf)
    hopeful = [
        each
        for each in left
        if standing(spec, trials, each) == "holds"
        or (
            each not in spent
            and len(spent) < _MAX_IN_DOUBT
            and cost(spec, each) < bar
            and outlook(trials, each).chance >= _LEAST_CHANCE
        )
    ]
    others = [each for each in left if each not in hopeful and each not in spent]
    costs = {each.number: cost(spec, each, 0 if each in spent else outlook(trials, each).price) for each in left}
    return [each for group in (hopeful, spent, others) for each in _in_order(group, costs)]


def is_spent(spec: StudySpec, trials: list[Trial], trial: Trial) -> bool:
    """Whether its confirmation has left it in doubt, and more starts would not settle that."""
    return standing(spec, trials, trial) in ("open", "doubt") and not more_starts_could_settle(spec, trials, trial)


def _not_refuted(spec: StudySpec, trials: list[Trial]) -> list[Trial]:
    left, flat = [], set()
    able = [each for each in trials if each.role in ("search", "tuning") and qualifies(spec, trials, each)]
    # Where a drafter's nearest miss fails, so would its others.
    misses = sorted((each for each in able if each.broken), key=lambda each: -max(c.violation for c in each.broken))
    nearest = {family_of(each): each.number for each in misses}.values()
    able = [each for each in able if not each.broken or each.number in nearest or rounds_of(trials, each)]
    for trial in sorted(able, key=lambda each: cost(spec, each)):
        if (found := standing(spec, trials, trial)) == "no_gain":
            # Its drafter's slower configs rest on the same luck.
            flat.add(family_of(trial))
        elif found == "holds" or (found != "broke" and family_of(trial) not in flat):
            left.append(trial)
    # A doubt about answers falls on the drafter, so only the config that raised it may lay it to rest.
    suspects = [each for each in left if any(r.fidelity and r.fidelity.doubt for r in rounds_of(trials, each)[-1:])]
    suspected = {drafter_of(each.speculative_config) for each in suspects}
    left = [each for each in left if each in suspects or drafter_of(each.speculative_config) not in suspected]
    # "Leave it off" cannot be said while speculation may still win.
    return [each for each in left if each.speculative_config] or left


def _in_order(trials: list[Trial], costs: dict[int, float]) -> list[Trial]:
    """Best first. Of those within noise of the best, the one with the most KV capacity, and then the shallowest."""
    ordered, left = [], sorted(trials, key=lambda each: costs[each.number])
    while left:
        best = costs[left[0].number]
        tied = [each for each in left if costs[each.number] - best <= FLOOR * abs(best)]
        most = max(map(_kv_tokens, tied))
        ordered.append(min((each for each in tied if _kv_tokens(each) >= most * (1 - _SAME_MEMORY)), key=_depth))
        left = [each for each in left if each is not ordered[-1]]
    return ordered


def _kv_tokens(trial: Trial) -> float:
    return min(load.metrics.kv_cache_tokens or 0.0 for load in trial.loads.values())


def _depth(trial: Trial) -> tuple[int, bool]:
    config = trial.speculative_config or {}
    return config.get(DEPTH, 0), SCHEDULE in config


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
