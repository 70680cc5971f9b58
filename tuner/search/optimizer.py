"""Choose the next config with Optuna, never one that was tried."""

import itertools
import json
import random
from typing import Any

import optuna
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from tuner.search.ranking import objective_value
from tuner.study.metrics import lower_is_better
from tuner.study.results import Trial
from tuner.study.schema import StudySpec
from tuner.study.space import Branch, SpeculativeConfig, config_key

_DRAWS = 30
_RANDOM_TRIALS = 3

Point = tuple[Branch, SpeculativeConfig]


class Optimizer:
    """Optuna's study holds one trial for each candidate that was started, linked by the attribute `trial`."""

    def __init__(
        self, spec: StudySpec, branches: list[Branch], storage: optuna.storages.BaseStorage, trials: list[Trial]
    ) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._spec = spec
        self._branches = {f"{branch.entry}:{branch.method}": branch for branch in branches}
        self._points = _in_turns(branches)
        # Each method gets one start before TPE takes over.
        self._openers = [config_key(_middle(branch)) for branch in branches]
        self._direction = StudyDirection.MINIMIZE if lower_is_better(spec.objective.metric) else StudyDirection.MAXIMIZE
        self._study = optuna.create_study(
            study_name=spec.name,
            storage=storage,
            sampler=optuna.samplers.RandomSampler(spec.seed % 2**32),
            direction=self._direction,
            load_if_exists=True,
        )
        # A run that was killed may not have told Optuna how its last trial ended.
        by_number = {trial.number: trial for trial in trials}
        for _ in self._study.get_trials(states=[TrialState.WAITING]):
            self._study.ask()
        for asked in self._study.get_trials(states=[TrialState.RUNNING]):
            self._tell(asked, by_number.get(asked.user_attrs["trial"]))

    def untried(self, trials: list[Trial]) -> list[str]:
        tried = {config_key(trial.speculative_config) for trial in trials if trial.state != "interrupted"}
        return [key for key in self._points if key not in tried]

    def ask(self, trials: list[Trial], number: int) -> SpeculativeConfig:
        """The config for trial `number`. At least one must be untried."""
        untried = self.untried(trials)
        if self._spec.strategy == "grid":
            key = untried[0]
        else:
            key = next((key for key in self._openers if key in untried), None) or self._draw(untried)
        branch, config = self._points[key]
        self._study.enqueue_trial(_parameters(branch, config), user_attrs={"trial": number, "config": config})
        self._suggest(self._study.ask())
        return config

    def tell(self, trial: Trial) -> None:
        for asked in self._study.get_trials(states=[TrialState.RUNNING]):
            if asked.user_attrs["trial"] == trial.number:
                self._tell(asked, trial)

    def _tell(self, asked: FrozenTrial, trial: Trial | None) -> None:
        value = objective_value(self._spec, trial) if trial else None
        live = optuna.Trial(self._study, asked._trial_id)
        live.set_user_attr("state", trial.state if trial else "interrupted")
        if trial is None or value is None:
            self._study.tell(live, state=TrialState.FAIL)
            return
        for position, check in enumerate(trial.checks):
            if (name := f"{position}:{check.metric}@{check.load}:{check.kind}") not in asked.constraints:
                live.set_constraint(name, check.violation)
        self._study.tell(live, value)

    def _draw(self, untried: list[str]) -> str:
        """TPE repeats itself, so it draws in a scratch study, where a repeat costs nothing and leaves no trial."""
        history = self._history()
        seed = (self._spec.seed * 1_000_003 + len(history)) % 2**32
        sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=_RANDOM_TRIALS)
        scratch = optuna.create_study(sampler=sampler, direction=self._direction)
        scratch.add_trials(history)
        # Repeats are left running, and TPE's constant liar steers it away from running trials.
        for _ in range(_DRAWS):
            if (key := config_key(self._suggest(scratch.ask()))) in untried:
                return key
        return random.Random(seed).choice(untried)

    def _history(self) -> list[FrozenTrial]:
        """TPE ignores failed trials, so it is shown them as far from feasible."""
        finished = [each for each in self._study.trials if each.user_attrs.get("state") not in (None, "interrupted")]
        return [
            optuna.trial.create_trial(
                params=each.params,
                distributions=each.distributions,
                value=each.value or 0.0,
                constraints=each.constraints if each.state == TrialState.COMPLETE else {"failed": float("inf")},
            )
            for each in finished
        ]

    def _suggest(self, trial: optuna.Trial) -> SpeculativeConfig:
        label = trial.suggest_categorical("method", list(self._branches))
        branch = self._branches[label]
        config: SpeculativeConfig = {"method": branch.method}
        for key, values in branch.options.items():
            # Named per branch, since a name's choices can never change within an Optuna study.
            name = f"{label}.{key}"
            if len(values) == 1:
                config[key] = values[0]
            elif not _numeric(values):
                config[key] = json.loads(trial.suggest_categorical(name, [json.dumps(each) for each in values]))
            elif _consecutive(values):
                config[key] = trial.suggest_int(name, min(values), max(values))
            else:
                config[key] = sorted(values)[trial.suggest_int(f"{name}.rank", 0, len(values) - 1)]
        return config


def _parameters(branch: Branch, config: SpeculativeConfig) -> dict[str, Any]:
    """The inverse of `_suggest`."""
    label = f"{branch.entry}:{branch.method}"
    parameters: dict[str, Any] = {"method": label}
    for key, values in branch.options.items():
        if len(values) == 1:
            continue
        if not _numeric(values):
            parameters[f"{label}.{key}"] = json.dumps(config[key])
        elif _consecutive(values):
            parameters[f"{label}.{key}"] = config[key]
        else:
            parameters[f"{label}.{key}.rank"] = sorted(values).index(config[key])
    return parameters


def _numeric(values: list[Any]) -> bool:
    return all(type(value) in (int, float) for value in values)


def _consecutive(values: list[Any]) -> bool:
    return all(type(value) is int for value in values) and max(values) - min(values) + 1 == len(values)


def _middle(branch: Branch) -> SpeculativeConfig:
    configs = branch.configs()
    return configs[(len(configs) - 1) // 2]


def _in_turns(branches: list[Branch]) -> dict[str, Point]:
    """Every distinct config, the branches taking turns, so that a grid cut short still sees each method."""
    columns = [[(branch, config) for config in branch.configs()] for branch in branches]
    points: dict[str, Point] = {}
    for point in itertools.chain.from_iterable(itertools.zip_longest(*columns)):
        if point:
            points.setdefault(config_key(point[1]), point)
    return points
