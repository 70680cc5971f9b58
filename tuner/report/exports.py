"""A config in the forms that users paste. Secrets are not stored, so each form reads them from variables."""

import json
import shlex
from typing import Any

import yaml

from tuner.engine.arguments import serve_arguments
from tuner.engine.config_file import by_flag, config_mapping
from tuner.engine.deployment import without_flags
from tuner.report.containers import compose_service, k8s_container, key_note
from tuner.study.results import Study
from tuner.study.secrets import HIDDEN, with_variables
from tuner.study.space import SpeculativeConfig
from tuner.study.wording import comment, measured_on

FORMATS = ("json", "shell", "yaml", "compose", "k8s")


def export(study: Study, config: SpeculativeConfig | None, form: str) -> str:
    if form in ("json", "shell"):
        return as_json(config) if form == "json" else as_shell(study, config)
    args = study.spec.engine.args
    if (from_file := study.setup.get("config_args")) is not None:
        args = [*from_file, *without_flags(args, "--config")[0]]
    arguments = serve_arguments(study.spec.model, args, config)[1:]
    document, notes = {"yaml": _config_file, "compose": compose_service, "k8s": k8s_container}[form](
        study, config, arguments
    )
    text = yaml.dump(document, Dumper=_Dumper, sort_keys=False, width=10**6)
    return "\n".join([*map(comment, [measured_on(study), *notes]), text.rstrip()])


def as_json(config: SpeculativeConfig | None) -> str:
    return json.dumps(config)


def as_flag(config: SpeculativeConfig) -> str:
    return f"--speculative-config {shlex.quote(as_json(config))}"


def as_shell(study: Study, config: SpeculativeConfig | None) -> str:
    """It has no comment, which would swallow the flags that a user adds."""
    return _shell(["vllm", *serve_arguments(study.spec.model, study.spec.engine.args, config)])


def environment_notes(study: Study) -> list[str]:
    names = ", ".join(study.spec.engine.env)
    return [*([f"Measured with these variables set: {names}."] if names else []), *key_note(study)]


def _shell(arguments: list[str]) -> str:
    """The command fails if a secret's variable is unset."""
    words, _ = with_variables(arguments, shlex.quote, lambda name: f'"${{{name}:?}}"')
    return " ".join(word or "''" for word in words)


def _config_file(study: Study, _config: SpeculativeConfig | None, arguments: list[str]) -> tuple[Any, list[str]]:
    model, groups = arguments[0], by_flag(arguments[1:])
    secret = [word for group in groups if HIDDEN in "".join(group) for word in group]
    others = [word for group in groups if HIDDEN not in "".join(group) for word in group]
    mapping, left = config_mapping(others, study.setup.get("engine_version"))
    start = _shell(["vllm", "serve", "--config", "vllm.yaml", *left, *secret])
    notes = [f"Save as vllm.yaml, and start with: {start}", *environment_notes(study)]
    return {"model": model, **mapping}, notes


class _Dumper(yaml.SafeDumper):
    """Quotes text that the YAML of Go programs reads as a number or a truth value, though PyYAML does not."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        doubtful = data[:1] in tuple("0123456789+.") or data.lower() in ("y", "n") or data[1:2].isdecimal()
        return self.represent_scalar("tag:yaml.org,2002:str", data, style='"' if doubtful else None)


_Dumper.add_representer(str, _Dumper.represent_str)
