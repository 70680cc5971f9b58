"""How many of a step's drafted tokens the target accepts."""

import random

from tuner.sim.settings import Settings
from tuner.sim.speculation import Speculation
from tuner.sim.text import Prompt

_REMEMBERED_ACCEPTANCE = 0.98


class Drafts:
    """One request's drafts. Luck belongs to the output position, so every depth meets the same hard tokens."""

    def __init__(self, probability: float, seed: str) -> None:
        self._probability = probability
        self._random = random.Random(seed)
        self._hits: list[bool] = []
        self.drafted: list[int] = []
        self.accepted: list[int] = []

    def verify(self, position: int, depth: int) -> int:
        while len(self._hits) < position + depth:
            self._hits.append(self._random.random() < self._probability)
        accepted = [*self._hits[position : position + depth], False].index(False)
        self.drafted.append(depth)
        self.accepted.append(accepted)
        return accepted


class Acceptance:
    def __init__(self, speculation: Speculation, settings: Settings) -> None:
        self._speculation = speculation
        self._settings = settings
        self._answered: set[int] = set()

    def probability(self, prompt: Prompt, temperature: float) -> float:
        if prompt.digest in self._answered:
            return _REMEMBERED_ACCEPTANCE
        drafter = self._speculation.drafter
        greedy = next((p for mark, p in drafter.acceptance_when.items() if mark in prompt.text), drafter.acceptance)
        return greedy * max(0, 1 - self._settings.temperature_penalty * temperature)

    def drafts(self, prompt: Prompt, temperature: float) -> Drafts:
        seed = f"{prompt.digest} {self._speculation.name} {self._settings.seed}"
        return Drafts(self.probability(prompt, temperature), seed)

    def remember(self, prompt: Prompt) -> None:
        if self._speculation.remembers:
            self._answered.add(prompt.digest)
