"""The strategies `grid` and `tpe`. A sampler picks a whole config, and never one that was tried or is running."""

from collections.abc import Iterable, Sequence

from tuner.search.messages import TrialPlan
from tuner.search.optuna_study import Space, ask_tpe
from tuner.study.results import Prediction, Trial, current_of
from tuner.study.schema import StudySpec
from tuner.study.space import Branch, Candidate, SpeculativeConfig, config_key, drafter_of

Proposal = tuple[SpeculativeConfig, Prediction | None]


class Sampler:
    """Takes every config in turn, which is the strategy `grid`. The others override what they do better."""

    def __init__(self, spec: StudySpec, branches: list[Branch]) -> None:
        self._spec, self.space = spec, Space(branches)

    def propose(self, trials: list[Trial], first: Sequence[SpeculativeConfig] = ()) -> Trial | None:
        """The trial to follow `trials`, or None if nothing is left to learn. Those of `first` in the space go first."""
        preferred = ((config, None) for config in untried(first, trials) if self.space.member(config))
        if (proposal := next(preferred, None) or self._choose(trials)) is None:
            return None
        return Trial(len(trials), "search", Candidate(proposal[0]), prediction=proposal[1])

    def likely_more(self, trials: list[Trial]) -> int:
        """How many more trials it expects to propose."""
        return len(self._untried(trials))

    def side_by_side(self, trials: list[Trial]) -> int:
        """How many more configs are worth a start before the running ones have ended."""
        return len(self._untried(trials))

    def pending(self, trials: list[Trial]) -> SpeculativeConfig | None:
        """A config without which "nothing gains" cannot be said: one of a drafter that was never searched."""
        drafters = {drafter_of(trial.speculative_config) for trial in started(trials) if trial.role == "search"}
        return next((config for config in self._untried(trials) if drafter_of(config) not in drafters), None)

    def passed_over(self, trials: list[Trial]) -> list[str]:
        """A sentence on each drafter that needed no start."""
        return []

    def lookups(self) -> list[SpeculativeConfig]:
        """The configs that it wants replayed offline on the baseline's answers."""
        return []

    def plan(self, trials: list[Trial], trial: Trial, baseline: Trial, *, may_probe: bool) -> TrialPlan:
        """How to run the trial that follows `trials`."""
        return TrialPlan(trial, baseline)

    def _choose(self, trials: list[Trial]) -> Proposal | None:
        return next(((config, None) for config in self._untried(trials)), None)

    def _untried(self, trials: list[Trial]) -> list[SpeculativeConfig]:
        tried = _tried(trials)
        return [config for key, config in self.space.configs.items() if key not in tried]

    def _ask_tpe(self, trials: list[Trial], allowed: list[SpeculativeConfig]) -> SpeculativeConfig:
        return self.space.configs[ask_tpe(self._spec, self.space, trials, [*map(config_key, allowed)])]


class TpeSampler(Sampler):
    """Gives each entry of the space one start, and then follows Optuna's TPE."""

    def _choose(self, trials: list[Trial]) -> Proposal | None:
        if not (left := self._untried(trials)):
            return None
        columns = (branch.configs() for branch in self.space.branches.values())
        middles = untried((configs[(len(configs) - 1) // 2] for configs in columns if configs), trials)
        return middles[0] if middles else self._ask_tpe(trials, left), None


def started(trials: list[Trial]) -> list[Trial]:
    """The trials that have tried a config, the current one included, with the study's own flags."""
    current = current_of(trials)
    return [each for each in trials if (each.role == "search" and each.state != "interrupted") or each is current]


def untried(configs: Iterable[SpeculativeConfig], trials: list[Trial]) -> list[SpeculativeConfig]:
    tried = _tried(trials)
    return [config for config in configs if config_key(config) not in tried]


def _tried(trials: list[Trial]) -> set[str]:
    return {config_key(trial.speculative_config) for trial in started(trials)}
