"""What the search asks of a worker, and what the worker answers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from tuner.search.soundness import Score
from tuner.study.answers import Answer, Differing
from tuner.study.results import DepthFigures, Trial
from tuner.study.space import SpeculativeConfig

Pruner = Callable[[Trial], str | None]
"""Is shown a running trial after each load, and may give a reason to skip its other loads."""


@dataclass
class TrialPlan:
    """A trial to run, with all that its worker must know of the other trials."""

    trial: Trial
    baseline: Trial | None = None
    """The trial to compare it with, whose requests it repeats. None if it is a baseline itself."""
    earlier: Trial | None = None
    """The latest measurement of the same candidate, or else of the same config, without its timings."""
    round: int = 0
    """Of a confirmation: which of the sets of unused requests to send."""
    more: int = 0
    """How many trials are likely to follow, for the estimate of the time left."""
    hopeless: Pruner | None = None
    needed_gain: float | None = None
    """The objective's load may end as soon as the trial is clearly short of this."""
    probe: "ProbePlan | None" = None
    lookups: list[SpeculativeConfig] = field(default_factory=list)
    """Of the first baseline: the configs to replay offline on its answers."""
    to_score: list[int] = field(default_factory=list)
    """The trials whose answers its engine is to score: for a baseline others, and for a candidate itself."""
    differing: dict[int, list[Differing]] = field(default_factory=dict)
    """Of a baseline: the answers to score, for each trial in `to_score` whose answers are still there."""
    baseline_answers: list[Answer] | None = None
    """Of a candidate: the answers to score its own against."""


@dataclass(frozen=True)
class ProbePlan:
    """How one start measures several depths. The plan's own trial then stands for the first that `follow` picks."""

    configs: list[SpeculativeConfig]
    """They differ only in depth, and the deepest is last."""
    follow: Callable[[list[DepthFigures], list[Trial]], TrialPlan | None]
    """Is given the probe's figures and the start's finished trials, and picks the next to get whole loads.

    A trial that it has already pruned gets none.
    """


@dataclass
class TrialResult:
    """A trial that has ended, and what its worker gathered beside the measurements."""

    trial: Trial
    log: str = ""
    answers: list[Answer] = field(default_factory=list)
    scores: dict[int, list[Score]] = field(default_factory=dict)
    """By the number of the trial that gave the answers."""
    unsound: bool = False
    """Whether it was disqualified for its answers."""
    fault: Literal["node", "gpus"] | None = None
    """What interrupted the trial, which is to be tried elsewhere."""
    further: list["TrialResult"] = field(default_factory=list)
    """Of a probed start: its other depths. The search numbers them when it is told."""
