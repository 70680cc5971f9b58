"""Derive a `num_speculative_tokens_per_batch_size`: for each size of batch, the depth that suits it."""

import dataclasses
import itertools
import math

from tuner.search.guided.model import Forecast, Model
from tuner.study.configs import DEPTH, SCHEDULE
from tuner.study.results import Trial
from tuner.study.schema import StudySpec
from tuner.study.space import SpeculativeConfig

# Batches swing about their mean, so loads that are closer than this share a tier.
_APART = 2.0
_LIKELY = 0.8
# vLLM keeps the last tier's depth beyond its end, so this need only be large.
_LAST_BATCH = 4096
_LATENCY = "e2e_mean_ms"


def scheduled(spec: StudySpec, model: Model, variant: list[SpeculativeConfig], measured: Trial) -> Forecast | None:
    """`variant` are configs that differ in depth alone, and `measured` is one of them. None if one depth suits all."""
    batches = {name: load.metrics["mean_in_flight"] or 1.0 for name, load in measured.loads.items()}
    tiers: list[list[str]] = []
    for name in sorted(batches, key=lambda name: batches[name]):
        if not tiers or batches[name] >= _APART * max(1.0, batches[tiers[-1][-1]]):
            tiers.append([])
        tiers[-1].append(name)
    by_depth = {config[DEPTH]: config for config in variant}
    choices = [variant[0] | {DEPTH: 0}, *by_depth.values()]
    depths: list[int] = []
    for tier in tiers:
        # A deeper draft for a larger batch would be noise.
        allowed = [config for config in choices if not depths or config[DEPTH] <= depths[-1]]
        depths.append(max(allowed, key=lambda config: _merit(spec, model, config, tier))[DEPTH])
    if len(set(depths)) < 2:
        return None
    by_load = {name: depth for tier, depth in zip(tiers, depths, strict=True) for name in tier}
    if (forecast := model.forecast(by_depth[depths[0]], by_load)) is None:
        return None
    lasts = [int(math.sqrt(max(1.0, batches[a[-1]]) * batches[b[0]])) for a, b in itertools.pairwise(tiers)]
    schedule: list[list[int]] = []
    for last, depth in zip([*lasts, max(_LAST_BATCH, lasts[-1] + 1)], depths, strict=True):
        if schedule and schedule[-1][2] == depth:
            schedule[-1][1] = last
        else:
            schedule.append([schedule[-1][1] + 1 if schedule else 1, last, depth])
    return dataclasses.replace(
        forecast, config=by_depth[depths[0]] | {SCHEDULE: schedule}, covered=True, contradicted=False
    )


def _merit(spec: StudySpec, model: Model, config: SpeculativeConfig, tier: list[str]) -> tuple[float, float, float]:
    """Meeting the constraints comes first, then the objective, then latency at the loads outside it."""
    estimates = {name: model.estimates(config, name, _LATENCY) for name in tier}
    metric, weights = spec.objective.metric, spec.objective_weights
    return (
        min(_LIKELY, *(model.chance(name, found) for name, found in estimates.items())),
        sum(
            weights.get(n, 0) * model.log_gain(n, metric, found[metric])
            for n, found in estimates.items()
            if metric in found
        ),
        sum(model.log_gain(name, _LATENCY, found[_LATENCY]) for name, found in estimates.items() if _LATENCY in found),
    )
