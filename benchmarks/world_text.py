"""The traffic and the drafters of a simulated world: how many tokens each step of each request yields."""

from dataclasses import dataclass

import numpy as np

DEPTHS = range(1, 9)
LONGEST = 240


@dataclass
class Traffic:
    """One to three segments, each with its own lengths. Easy and hard stretches alternate within an answer."""

    prompt_tokens: np.ndarray
    output_tokens: np.ndarray
    segment: np.ndarray
    easy: np.ndarray

    @classmethod
    def draw(cls, random, requests):
        count = random.integers(1, 4)
        segment = random.choice(count, requests, p=random.dirichlet([3] * count))
        prompts = log_uniform(random, 100, 2000, count)[segment] * random.lognormal(0, 0.5, requests)
        outputs = log_uniform(random, 40, 160, count)[segment] * random.lognormal(0, 0.4, requests)
        share = np.clip(random.uniform(0.1, 0.8, count)[segment] + random.normal(0, 0.08, requests), 0.02, 0.95)
        stretch = np.cumsum(random.random((requests, LONGEST + 16)) < 1 / random.uniform(4, 14), axis=1)
        easy = np.take_along_axis(random.random((requests, LONGEST + 17)), stretch, axis=1) < share[:, None]
        return cls(prompts.astype(int) + 8, np.clip(outputs, 4, LONGEST).astype(int), segment, easy)


@dataclass
class Drafter:
    method: str
    # As shares of the target's step: once a step, and for each drafted position.
    fixed_cost: float
    position_cost: float
    kv_share: float
    reach: dict
    """By depth, how many tokens would be accepted of a draft that starts at each place of each answer."""

    @classmethod
    def draw(cls, random, method, traffic):
        costs = {
            "ngram": ((0, 0.03), (0, 0.002), (0, 0)),
            "draft_model": ((0, 0.05), (0.04, 0.2), (0.2, 0.55)),
            "eagle3": ((0, 0.06), (0.015, 0.07), (0.05, 0.3)),
            "mtp": ((0, 0.05), (0.03, 0.1), (0.02, 0.1)),
            "medusa": ((0.01, 0.05), (0.003, 0.01), (0.02, 0.1)),
            "dflash": ((0.08, 0.25), (0, 0.005), (0.1, 0.3)),
        }[method]
        reach = _copied(random, traffic) if method == "ngram" else _guessed(random, method, traffic)
        return cls(method, *(random.uniform(*bounds) for bounds in costs), reach)

    def chunks(self, traffic, depth):
        """A row of tokens per step for each request, after its first token; 0 once it has ended."""
        rows, place, steps = np.arange(len(traffic.output_tokens)), np.ones_like(traffic.output_tokens), []
        while (left := traffic.output_tokens - place).any():
            steps.append(np.minimum(np.minimum(self.reach[depth][rows, place], depth) + 1, left))
            place = place + steps[-1]
        return np.array(steps).T


def log_uniform(random, low, high, size=None):
    return np.exp(random.uniform(np.log(low), np.log(high), size))


def _guessed(random, method, traffic):
    """A model knows some segments better than others. A head gets worse by position, a block drafter by block size."""
    skill = random.uniform(0.55, 1, 3)[traffic.segment] * random.uniform(0.85, 1)
    chance = np.where(traffic.easy, 0.98, random.uniform(0.3, 0.75)) * np.sqrt(skill)[:, None]
    luck = random.random(chance.shape) / chance
    decay = random.uniform(*{"draft_model": (1, 1), "medusa": (0.7, 0.9), "mtp": (0.85, 0.97)}.get(method, (0.93, 1)))

    def reach(quality):
        passed = [luck[:, at : at + LONGEST + 1] < quality * decay**at for at in range(DEPTHS[-1])]
        return np.logical_and.accumulate(passed).sum(axis=0)

    if method == "dflash":
        loss = random.uniform(0, 0.025)
        return {depth: reach(1 - loss * depth) for depth in DEPTHS}
    return dict.fromkeys(DEPTHS, reach(1))


def _copied(random, traffic):
    """A lookup needs two tokens of a copied stretch to find it, and may then follow the wrong occurrence."""
    copying = traffic.easy & (random.random(len(traffic.easy)) < random.uniform(0.3, 1, 3)[traffic.segment])[:, None]
    ahead = np.logical_and.accumulate([copying[:, at : at + LONGEST + 1] for at in range(DEPTHS[-1])]).sum(axis=0)
    found = (np.roll(copying, 1, axis=1) & np.roll(copying, 2, axis=1))[:, : LONGEST + 1]
    astray = random.random(ahead.shape) < random.uniform(0.1, 0.5)
    return dict.fromkeys(DEPTHS, found * np.where(astray, np.minimum(ahead, random.integers(0, 3, ahead.shape)), ahead))
