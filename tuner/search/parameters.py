"""The search space as Optuna's parameters."""

import itertools
import json
from typing import Any

import optuna

from tuner.study.space import Branch, SpeculativeConfig, config_key


class Space:
    def __init__(self, branches: list[Branch]) -> None:
        self.branches = {f"{branch.entry}:{branch.method}": branch for branch in branches}
        self.configs: dict[str, SpeculativeConfig] = {}
        """Every distinct config, the branches taking turns, so that a grid cut short still sees each method."""
        self._labels: dict[str, str] = {}
        columns = [[(label, config) for config in branch.configs()] for label, branch in self.branches.items()]
        for label, config in filter(None, itertools.chain.from_iterable(itertools.zip_longest(*columns))):
            self.configs.setdefault(config_key(config), config)
            self._labels.setdefault(config_key(config), label)

    def suggest(self, trial: optuna.Trial) -> SpeculativeConfig:
        label = trial.suggest_categorical("method", list(self.branches))
        branch = self.branches[label]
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

    def parameters(self, config: SpeculativeConfig) -> dict[str, Any]:
        """The inverse of `suggest`."""
        label = self._labels[config_key(config)]
        parameters: dict[str, Any] = {"method": label}
        for key, values in self.branches[label].options.items():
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
