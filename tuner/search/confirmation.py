"""Which search trial to confirm, and what its fresh starts on other requests show."""

import math
from typing import Literal

import numpy as np
from msgspec.structs import replace

from tuner.search.conditions import handicap
from tuner.search.gain import Pair, pooled_gain
from tuner.search.noise import FLOOR, StartNoise, measured_noise
from tuner.search.ranking import judge, objective_value
from tuner.search.resampling import log_deviations
from tuner.study.configs import DEPTH, SCHEDULE, drafter_of
from tuner.study.metrics import OBJECTIVE_METRICS, lower_is_better
from tuner.study.results import Check, Gain, Trial, baseline_of
from tuner.study.schema import StudySpec

Standing = Literal["unconfirmed", "holds", "open", "broke", "no_gain"]

MAX_ROUNDS = 3
# KV capacities this close are the same memory price.
_SAME_MEMORY = 0.02
# The most that another host, or neighbours, are taken to cost a trial.
_HANDICAP = 0.15


def enough(spec: StudySpec, gain: Gain | None) -> bool:
    return gain is not None and gain.ratio >= 1 + spec.objective.min_gain


def latest_baseline(trials: list[Trial]) -> Trial | None:
    usable = (each for each in reversed(trials) if each.state == "complete" and not is_void(each))
    return next((each for each in usable if not each.speculative_config), None)


def baseline_misses(trials: list[Trial]) -> tuple[list[Trial], bool]:
    """The starts without speculation that broke a constraint, and whether that is all of them."""
    judged = [each for each in trials if not each.speculative_config and each.state == "complete" and not is_void(each)]
    misses = [each for each in judged if each.feasible is False]
    return misses, len(misses) == len(judged)


def unmet_baseline(trials: list[Trial]) -> Trial | None:
    """Only a baseline that breaks a constraint in every start lets a config win without a gain."""
    misses, always = baseline_misses(trials)
    return misses[-1] if misses and always else None


def is_void(trial: Trial) -> bool:
    """A confirmation that says nothing about its config, which did start and was measured in the search."""
    unstarted = trial.state == "failed" and "start_s" not in trial.server
    unjudged = trial.state == "complete" and trial.feasible is None
    return trial.role == "confirmation" and (unstarted or unjudged or trial.throttled)


def rounds_of(trials: list[Trial], candidate: Trial) -> list[Trial]:
    return [
        trial
        for trial in trials
        if trial.role == "confirmation"
        and trial.speculative_config == candidate.speculative_config
        and trial.state not in ("running", "interrupted")
        and not is_void(trial)
    ]


def standing(spec: StudySpec, trials: list[Trial], candidate: Trial) -> Standing:
    if not (rounds := rounds_of(trials, candidate)):
        return "unconfirmed"
    if not all(each.feasible for each in rounds):
        return "broke"
    gain = rounds[-1].gain
    if unmet_baseline(trials):
        return "holds"
    if gain is None or not (enough(spec, gain) or _undecided(spec, candidate, gain, len(rounds))):
        return "no_gain"
    return "holds" if enough(spec, gain) and gain.low is not None and gain.low > 1 else "open"


def _undecided(spec: StudySpec, candidate: Trial, gain: Gain, rounds: int) -> bool:
    """A confirmation too noisy to refute the search is no reason to leave speculation off."""
    searched = candidate.gain.ratio if candidate.gain else 0.0
    together = searched * gain.ratio**rounds >= (1 + spec.objective.min_gain) ** (rounds + 1)
    return together and (gain.high is None or gain.high >= searched)


def contenders(spec: StudySpec, trials: list[Trial]) -> list[Trial]:
    """The search trials that could still be recommended, in the order in which to confirm them."""
    needed = unmet_baseline(trials) is not None
    left, flat = [], set()
    sign = 1 if lower_is_better(spec.objective.metric) else -1
    # A trial that was pruned behind a leader may outlast it. Its confirmation covers the loads that it skipped.
    able = [each for each in trials if each.feasible or (each.state == "pruned" and each.feasible is None)]
    able = [each for each in able if each.role == "search" and objective_value(spec, each) is not None]
    for trial in sorted(able, key=lambda each: sign * (objective_value(spec, each) or 0.0)):
        found, drafter = standing(spec, trials, trial), drafter_of(trial.speculative_config)
        if found == "no_gain":
            # Its drafter's slower configs rest on the same luck.
            flat.add(drafter)
        elif found != "broke" and drafter not in flat and (needed or enough(spec, trial.gain)):
            left.append(trial)
    ordered = []
    while left:
        ordered.append(_cheapest_of_the_best(spec, left))
        left = [trial for trial in left if trial is not ordered[-1]]
    return ordered


def to_confirm(spec: StudySpec, trials: list[Trial]) -> list[Trial]:
    """The contenders. With none, a near miss that was not measured as its baseline was gets a fair round."""
    if order := contenders(spec, trials):
        return order
    ratios = {each.number: each.gain.ratio for each in trials if each.role == "search" and each.feasible and each.gain}
    if not ratios:
        return []
    best = trials[max(ratios, key=lambda number: ratios[number])]
    near = (1 + spec.objective.min_gain) * (1 - _HANDICAP) <= ratios[best.number] < 1 + spec.objective.min_gain
    undecided = near and standing(spec, trials, best) not in ("broke", "no_gain")
    return [best] if undecided and handicap(best, baseline_of(trials)) else []


def _cheapest_of_the_best(spec: StudySpec, best_first: list[Trial]) -> Trial:
    best = objective_value(spec, best_first[0]) or 0.0
    tied = [each for each in best_first if abs((objective_value(spec, each) or 0.0) - best) <= FLOOR * best]
    most = max(map(_kv_tokens, tied))
    roomy = [each for each in tied if _kv_tokens(each) >= most * (1 - _SAME_MEMORY)]
    return min(roomy, key=lambda each: ((config := each.speculative_config or {})[DEPTH], SCHEDULE in config))


def _kv_tokens(trial: Trial) -> float:
    return min(load.metrics.get("kv_cache_tokens") or 0.0 for load in trial.loads.values())


def more_starts_could_settle(spec: StudySpec, trials: list[Trial], candidate: Trial) -> bool:
    """Not if the noise between requests alone leaves the gain in doubt."""
    pairs = _pairs(trials, rounds_of(trials, candidate))
    quiet = pooled_gain(spec, pairs, StartNoise(FLOOR / math.sqrt(MAX_ROUNDS)))
    if len(pairs) >= MAX_ROUNDS or quiet is None or quiet.low is None or quiet.high is None:
        return False
    return quiet.low > 1 or (
        not enough(spec, quiet) and candidate.gain is not None and quiet.high < candidate.gain.ratio
    )


def judge_round(spec: StudySpec, trials: list[Trial], trial: Trial, baseline: Trial) -> None:
    """Judge a confirmation that follows `trials`. Its gain covers the config's earlier rounds too."""
    judge(spec, trial, baseline)
    pairs = [*_pairs(trials, rounds_of(trials, trial)), (trial, baseline)]
    repeats = [value for each, _ in pairs if (value := objective_value(spec, each))]
    add_noise(spec, pairs, measured_noise(trials, repeats))


def add_noise(spec: StudySpec, pairs: list[Pair], noise: StartNoise) -> None:
    """Give the last pair's judged trial the gain of all pairs, and mark its marginal checks."""
    trial, baseline = pairs[-1]
    trial.gain = pooled_gain(spec, pairs, noise)
    trial.checks = [replace(check, marginal=_marginal(spec, check, trial, baseline, noise)) for check in trial.checks]


def _pairs(trials: list[Trial], rounds: list[Trial]) -> list[Pair]:
    return [(each, trials[each.against]) for each in rounds if each.state == "complete" and each.against is not None]


def _marginal(spec: StudySpec, check: Check, trial: Trial, baseline: Trial, noise: StartNoise) -> bool:
    """Only timings are noisy in a way that can be measured here."""
    if not check.met or check.metric not in OBJECTIVE_METRICS or not check.value or check.limit <= 0:
        return False
    relative = check.kind.endswith("_vs_baseline")
    ours, theirs = trial.loads[check.load].timings, baseline.loads[check.load].timings if relative else None
    deviations = log_deviations(check.metric, ours, theirs, spec.latency_limits(check.load), spec.seed)
    if deviations is None:
        return True
    between_requests = np.percentile(deviations, 97.5 if check.kind.startswith("max") else 2.5)
    return abs(math.log(check.value / check.limit)) < math.hypot(between_requests, noise.margin(2 if relative else 1))


def searched_as(trials: list[Trial], trial: Trial) -> Trial:
    """The search trial of the same config, which has every load; for no speculation, the baseline."""
    if trial.speculative_config is None:
        return baseline_of(trials) or trial
    same = (each for each in trials if each.speculative_config == trial.speculative_config and each.loads)
    return next(same, trial)
