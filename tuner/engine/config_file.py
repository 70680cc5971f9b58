"""vLLM's arguments as its `--config` file."""

import contextlib
import json
import re
from collections import Counter
from typing import Any

from tuner.engine.versions import Span, release_of
from tuner.study.secrets import flag_name

# An older release may pass a mapping on as Python text. Every release takes a string of JSON.
_TAKES_MAPPINGS = Span("0.32")
_LONG = {
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-dcp": "--decode-context-parallel-size",
    "-ep": "--enable-expert-parallel",
    "-q": "--quantization",
    "-cc": "--compilation-config",
}


def by_flag(args: list[str]) -> list[list[str]]:
    """Each flag with its values."""
    groups: list[list[str]] = []
    for argument in args:
        if re.match(r"--?[A-Za-z]", argument) or not groups:
            groups.append([])
        groups[-1].append(argument)
    return groups


def config_mapping(args: list[str], version: str | None) -> tuple[dict[str, Any], list[str]]:
    """The file's content, and the arguments that a file cannot hold."""
    groups = by_flag(args)
    uses = Counter(_name(group[0]) for group in groups)
    nested = release_of(version).number in _TAKES_MAPPINGS
    mapping: dict[str, Any] = {}
    left = []
    for first, *values in groups:
        name = _name(first)
        everything = [first.partition("=")[2], *values] if "=" in first else values
        # Some flags add up when repeated, and the others take the last.
        plain = name.startswith("--") and name != "--config" and uses[name] == 1
        if not plain or any(re.match(r"-\D", value) for value in everything):
            left += [first, *values]
        elif len(everything) == 1:
            mapping[name[2:]] = _value(everything[0], nested)
        else:
            mapping[name[2:]] = everything or True
    return mapping, left


def _name(argument: str) -> str:
    # After a dot comes a key of a JSON option, whose underscores stay.
    flag, dot, key = argument.partition("=")[0].partition(".")
    return _LONG.get(flag, flag_name(flag)) + dot + key


def _value(text: str, nested: bool) -> Any:
    """A number or a mapping only where vLLM would read the same back."""
    with contextlib.suppress(ValueError):
        value = json.loads(text)
        if (type(value) in (int, float) and str(value) == text) or (nested and isinstance(value, dict)):
            return value
    return text
