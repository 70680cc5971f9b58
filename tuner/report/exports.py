"""A config in the forms that users paste."""

import json
import shlex

from tuner.engine.arguments import serve_arguments
from tuner.study.results import Study
from tuner.study.secrets import HIDDEN, SECRET_FLAGS, secret_flag
from tuner.study.space import SpeculativeConfig


def as_json(config: SpeculativeConfig | None) -> str:
    return json.dumps(config)


def as_flag(config: SpeculativeConfig) -> str:
    return f"--speculative-config {shlex.quote(as_json(config))}"


def as_shell(study: Study, config: SpeculativeConfig | None) -> str:
    """Secrets are not stored. The command reads each from a variable, and fails if that is unset."""
    words, variable = ["vllm"], None
    for argument in serve_arguments(study.spec.model, study.spec.engine.args, config):
        if argument.startswith("--"):
            variable = SECRET_FLAGS.get(secret_flag(argument) or "")
        pieces = [shlex.quote(piece) if piece else "" for piece in argument.split(HIDDEN)]
        words.append(f'"${{{variable or "SECRET"}:?}}"'.join(pieces) or "''")
    return " ".join(words)
