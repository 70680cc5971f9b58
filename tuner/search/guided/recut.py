"""Acceptance by position at one depth, from that at another."""

import functools

import numpy as np

from tuner.study.latency import Floats

_LONGEST_RUN = 256
_MEANS, _CONCENTRATIONS = (
    each.ravel() for each in np.meshgrid(np.linspace(0.02, 0.98, 49), (2.0, 3, 4, 6, 9, 14, 24, 50, 1000))
)
# One position cannot tell even text from uneven text, so a slight pull towards the usual settles it.
_PULL = 2e-5 * np.log(_CONCENTRATIONS / 9) ** 2


def recut(rates: Floats, depth: int) -> Floats:
    """`rates` are the shares of steps in which each position was accepted.

    Merely cutting them would understate a shallow draft, whose steps start more often inside an easy stretch. So the
    runs of matches between misses are fitted with a beta-geometric law, and cut again at the new depth.
    """
    measured = len(rates)
    if depth == measured or not rates[0]:
        return np.resize(rates, depth)
    fit = int((((_rates(measured) - rates) ** 2).sum(axis=1) + _PULL).argmin())
    # What the law misses, such as a head that gets worse with each position, carries over.
    misfit = rates / _rates(measured)[fit]
    if depth > measured:
        back = min(2, measured - 1)
        trend = min(1.0, (misfit[-1] / misfit[-1 - back]) ** (1 / back)) if back and misfit[-1] else 1.0
        misfit = np.concatenate([misfit, misfit[-1] * trend ** np.arange(1, depth - measured + 1)])
    return np.minimum.accumulate(np.minimum(_rates(depth)[fit] * misfit[:depth], 1.0))


@functools.cache
def _rates(depth: int) -> Floats:
    """For each law, the rates at this depth. A step starts after a miss, and every depth + 1 tokens into a run."""
    matched = np.arange((_LONGEST_RUN // (depth + 1) + 1) * (depth + 1) - 1)
    goes_on = ((_MEANS * _CONCENTRATIONS)[:, None] + matched) / (_CONCENTRATIONS[:, None] + matched)
    survival = np.hstack([np.ones((len(goes_on), 1)), goes_on.cumprod(axis=1)])
    by_position = survival.reshape(len(survival), -1, depth + 1).sum(axis=1)
    rates: Floats = np.maximum(by_position[:, 1:] / by_position[:, :1], 1e-300)
    return rates
