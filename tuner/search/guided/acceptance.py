"""How many tokens a step yields under an unmeasured config, from measured ones of the same drafter at one load."""

import functools
from dataclasses import dataclass

import numpy as np

from tuner.search.guided.recut import recut
from tuner.study.configs import BLOCK_METHODS, DEPTH, LOOKUP_METHODS
from tuner.study.latency import Floats, chunks_of
from tuner.study.results import LoadResult
from tuner.study.space import SpeculativeConfig, config_key

# How much of a predicted change in tokens per step may be wrong, as a standard deviation.
_RECUT_ERROR, _OFFLINE_ERROR, _BLIND_ERROR = 0.12, 0.12, 0.4
_OFFLINE_TOLERANCE = 0.12
_CHANCES = np.linspace(0, 1, 201)


@dataclass(frozen=True)
class Yield:
    tokens_per_step: float
    by_request: Floats
    """The same for each of the baseline's requests."""
    rates: Floats


class Acceptance:
    def __init__(
        self,
        measured: list[tuple[SpeculativeConfig, LoadResult]],
        baseline: LoadResult,
        positions: list[int],
        offline: dict[str, float],
    ) -> None:
        """`measured` is in order of depth."""
        deepest, load = measured[-1]
        # Chunks are steps, unless the server merges them or does not count their tokens.
        sizes = _chunk_sizes(baseline)
        by_chunks = len(sizes) > 0 and sizes.mean() < 1.05
        observed = [_observed_rates(each, config[DEPTH], by_chunks) for config, each in measured]
        self._rates, lengths = observed[-1], [1 + rates.sum() for rates in observed]
        replayed = np.array([offline.get(config_key(config), np.nan) for config, _ in measured])
        self.replayed = bool((abs(replayed / lengths - 1) < _OFFLINE_TOLERANCE).all())
        self._offline = offline if self.replayed else {}
        self._recuts = deepest["method"] not in (*LOOKUP_METHODS, *BLOCK_METHODS) and bool(self._rates[0])
        self.error = _OFFLINE_ERROR if self.replayed else _RECUT_ERROR if self._recuts else _BLIND_ERROR

        self._chance = _chance(lengths[-1], deepest[DEPTH])
        own = _by_request(load) if by_chunks else {}
        self._chances = _chance(np.array([own.get(each, lengths[-1]) for each in positions]), deepest[DEPTH])
        tokens = {timing.position: timing.output_tokens for timing in baseline.timings}
        self._tokens = np.array([tokens[each] for each in positions], dtype=np.float64)
        self._depths = [config[DEPTH] for config, _ in measured]
        self._corrections = [
            length / self._guess(config) for (config, _), length in zip(measured, lengths, strict=True)
        ]

    def at(self, config: SpeculativeConfig) -> Yield:
        depth = config[DEPTH]
        correction = np.interp(depth, [0, *self._depths], [1, *self._corrections])
        length = float(np.clip(self._guess(config) * correction, 1, depth + 1))
        # Easy requests gain more from depth than hard ones, which decides what happens to a percentile.
        each = np.interp(self._chances, _CHANCES, _lengths(depth))
        pooled = self._tokens.sum() / (self._tokens / each).sum()
        return Yield(length, each * length / pooled, recut(self._rates, depth))

    def _guess(self, config: SpeculativeConfig) -> float:
        if replayed := self._offline.get(config_key(config)):
            return replayed
        if self._recuts:
            return 1 + float(recut(self._rates, config[DEPTH]).sum())
        return float(np.interp(self._chance, _CHANCES, _lengths(config[DEPTH])))


def _chunk_sizes(load: LoadResult) -> Floats:
    return chunks_of(b"".join(timing.gaps for timing in load.timings if timing.counted != "none"))[1]


def _observed_rates(load: LoadResult, depth: int, by_chunks: bool) -> Floats:
    """The client's view comes first: the server's counters leave out steps with no draft, and count past the end."""
    if by_chunks and len(sizes := _chunk_sizes(load)):
        return np.array([np.clip(sizes - position, 0, 1).mean() for position in range(1, depth + 1)])
    counted = (load.metrics.get("acceptance_per_position") or [])[:depth]
    return np.array([*counted, *[0.0] * (depth - len(counted))])


def _by_request(load: LoadResult) -> dict[int, float]:
    return {each.position: (each.output_tokens - 1) / (len(each.gaps) // 8) for each in load.timings if each.gaps}


@functools.cache
def _lengths(depth: int) -> Floats:
    """Tokens per step if each drafted token passed by itself, for each of `_CHANCES`."""
    lengths: Floats = (_CHANCES[:, None] ** np.arange(depth + 1)).sum(axis=1)
    return lengths


def _chance(length: Floats | float, depth: int) -> Floats:
    return np.asarray(np.interp(length, _lengths(depth), _CHANCES))
