"""A drafter's first start: in which order, at which depth, and whether it is worth its loads or a start at all."""

import math
from collections.abc import Collection, Sequence

from tuner.engine.proposers import LOOKUP_METHODS
from tuner.search.guided.depths import sample_size
from tuner.search.ranking import mean_ratio, oriented_ratio, weighted
from tuner.study.metrics import LATENCY_METRICS
from tuner.study.results import DepthFigures, Trial
from tuner.study.schema import StudySpec
from tuner.study.space import DEPTH, SpeculativeConfig, config_key

USUAL_DEPTH = 5
"""Deep enough to show the acceptance of shallower drafts, and near what is often best."""

# Guesses that only set the order: what a head and a draft model gain, and the cost of each token that a lookup drafts.
_HEAD_GAIN, _MODEL_GAIN, _LOOKUP_COST = 1.7, 1.4, 0.03
# A drafter that needs a start for each depth comes late, so that the others have shown which depths suit the loads.
_UNPROBED_GAIN = 1.35
_CLEARLY, _SMALL_GAIN = 1.05, 1.15
_LONG_PROMPT = 10_000


def promise(spec: StudySpec, baseline: Trial, config: SpeculativeConfig, probeable: Collection[str]) -> float:
    """A guess at a config's gain. The sooner the leader is known, the less the others have to be measured."""
    if config["method"] in LOOKUP_METHODS:
        return (_replayed(spec, baseline, config) or 1.0) / (1 + _LOOKUP_COST * int(config[DEPTH]))
    if config["method"] not in probeable:
        return _UNPROBED_GAIN
    return _MODEL_GAIN if config["method"] == "draft_model" else _HEAD_GAIN


def first_config(
    spec: StudySpec, baseline: Trial, configs: list[SpeculativeConfig], others: list[Trial]
) -> SpeculativeConfig:
    """Of one drafter's configs. `others` are the trials of other drafters."""
    wanted = USUAL_DEPTH
    if configs[0]["method"] in LOOKUP_METHODS:
        best = max(configs, key=lambda config: promise(spec, baseline, config, ()))
        if promise(spec, baseline, best, ()) > _CLEARLY:
            return best
    elif known := list(filter(None, map(_probed_depth, others))):
        # The best depth is set mostly by what verifying costs at these loads, which is the same for every drafter.
        _, gain, depth, method = max(known)
        # A drafter that needs only one pass can afford more than one that needs a pass for each token.
        wanted = depth + (gain > _SMALL_GAIN) * (2 if method == "draft_model" else 1)
    return min(configs, key=lambda config: (abs(config[DEPTH] - wanted), -config[DEPTH]))


def _probed_depth(trial: Trial) -> tuple[float, float, int, str] | None:
    """A depth that the probe chose for a drafter with weights. It sorts by meeting the limits, and then by gain."""
    config = trial.speculative_config or {}
    if not (trial.server.probed and trial.loads and trial.gain) or config["method"] in LOOKUP_METHODS:
        return None
    return -sum(check.violation for check in trial.broken), trial.gain.ratio, config[DEPTH], config["method"]


def replayed_ceiling(spec: StudySpec, baseline: Trial, configs: Sequence[SpeculativeConfig]) -> float | None:
    """How many times as fast a lookup would decode if its drafts were free. None if that is not known."""
    timings = [each for name in spec.objective_weights for each in baseline.loads[name].timings]
    is_long = sum(each.prompt_tokens or 0 for each in timings) > _LONG_PROMPT * len(timings)
    # The replay lacks the markup of tool calls and the memory of `suffix`, and has room for few long prompts.
    if is_long or any(each.called_tool for each in timings):
        return None
    found = [None if each["method"] == "suffix" else _replayed(spec, baseline, each) for each in configs]
    return max(filter(None, found)) if all(found) else None


def probed_ceiling(spec: StudySpec, baseline: Trial, figures: Sequence[DepthFigures]) -> float | None:
    """How many times as fast a drafter decodes at its best depth, plus what the probe's few requests could hide."""
    best = {name: max((e.gain or 0 for e in figures if e.load == name), default=0) or None for name in baseline.loads}
    sampled = sample_size(len(baseline.loads[spec.main_load].timings))
    return (gain := weighted(spec, best)) and gain * (1 + 1 / math.sqrt(sampled))


def speed_to_beat(spec: StudySpec, baseline: Trial, leader: Trial) -> float:
    """A drafter whose ceiling is below this cannot overtake the leader. 0 where the objective follows no ceiling."""
    metric = spec.objective.metric
    latency, statistic = LATENCY_METRICS.get(metric, (None, None))
    # A tail, a first token or a share within limits can gain more than decoding does.
    follows = latency in ("e2e", "tpot", "itl") and statistic in ("mean", "p50")
    if not (follows or metric in ("requests_per_s", "output_tokens_per_s")):
        return 0.0
    # So can a latency whose queue drains, which is why the leader must be ahead in decoding too.
    decoding = {
        name: oriented_ratio("tpot_mean_ms", load.metrics.tpot_mean_ms, baseline.loads[name].metrics.tpot_mean_ms)
        for name, load in leader.loads.items()
    }
    return min(weighted(spec, decoding) or 0.0, mean_ratio(spec, leader, baseline) or 0.0)


def _replayed(spec: StudySpec, baseline: Trial, config: SpeculativeConfig) -> float | None:
    """Its tokens per step on the baseline's answers, at the objective's loads."""
    return weighted(spec, {name: each.get(config_key(config)) for name, each in baseline.offline.items()})
