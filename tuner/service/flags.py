"""Hold a submitted study's engine arguments against the allow-list.

vLLM accepts any unique abbreviation of a flag, so only exact names pass, and every other argument must be the value
of one. Messages repeat no value, since it may be a secret.
"""

import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from tuner.errors import resembles, suggest
from tuner.service.allowed import FLAGS, Kind, long_flag
from tuner.service.locations import check_any, check_model, check_relative, texts_in
from tuner.service.settings import Settings
from tuner.study.document import Place, PlacedError
from tuner.study.secrets import secret_flag

_FLAG = re.compile(r"-O[0-3]|(--[a-z][\w-]*|-[a-z]+)(\.[\w.-]+\+?)?(=.*)?", re.ASCII | re.DOTALL)
_WORD = re.compile(r"-?\d+|\d*\.\d+[kmgtKMGT]?|\w[\w-]*", re.ASCII)
_SEVERAL: tuple[Kind, ...] = ("words", "labels", "adapters", "secret", "added")
# Flags in their own right, which only look like allowed ones.
_NO_SLIPS = ("--config", "--chat-template", "--disable-log-requests")
_ADAPTER_KEYS = ("name", "path", "base_model_name", "is_3d_lora_weight")


@dataclass(frozen=True)
class _Use:
    """A flag with its values."""

    argument: str
    place: Place
    values: list[tuple[Place, str]] = field(default_factory=list)


def check_flags(args: list[str], settings: Settings, operators: Collection[str]) -> None:
    """`operators` are the arguments of the operator's engine, which a study cannot override."""
    allowed, taken = settings.allowed_flags, {long_flag(each) for each in operators if each.startswith("-")}
    for use in _uses(args):
        flag, name = long_flag(use.argument), use.argument.partition("=")[0]
        # The operator may have abbreviated it.
        if flag in taken or any(each not in (*FLAGS, *_NO_SLIPS) and flag.startswith(each) for each in taken):
            raise PlacedError(use.place, f"the server's engine already sets `{flag}`; remove it")
        if not (kind := allowed.get(flag)):
            raise PlacedError(use.place, f"`{name}` is not allowed on this server; {_instead(flag, allowed)}")
        _check_form(use, flag, kind)
        for place, value in use.values:
            _check_value(value, place, kind, settings, is_field="." in name)


def _uses(args: list[str]) -> Iterator[_Use]:
    use = None
    for position, argument in enumerate(args):
        place = ("engine", "args", position)
        if "\0" in argument or not argument.replace("\n", "").replace("\t", "").isprintable():
            raise PlacedError(place, "this holds a character that cannot be printed; remove it")
        # vLLM reads `-0.5` as a dotted flag, so only whole numbers may be negative.
        if not argument.startswith("-") or re.fullmatch(r"-[0-9]+", argument):
            if use is None or "=" in use.argument or use.argument.startswith("-O"):
                raise PlacedError(place, "this value belongs to no flag; remove it, or put its flag before it")
            use.values.append((place, argument))
            continue
        if use and secret_flag(use.argument) and not (use.values and argument.startswith("--")):
            _require_no_secret(use, argument, place)
        if use:
            yield use
        if not _FLAG.fullmatch(argument):
            fix = "write each flag and each value as an item of its own, like `[--max-model-len, 8192]`"
            raise PlacedError(place, f"this starts with `-` but is no flag; {fix}")
        use = _Use(argument, place, [(place, argument.partition("=")[2])] if "=" in argument else [])
    if use:
        yield use


def _require_no_secret(use: _Use, following: str, place: Place) -> None:
    """What follows a secret flag is named in a message only if it cannot be a key that starts with a dash."""
    if not use.values or not re.fullmatch(r"-[A-Za-z]{1,4}\d?", following.partition("=")[0]):
        flag = secret_flag(use.argument)
        raise PlacedError(place, f"`{flag}` needs a value, and vLLM reads this as a flag; write `{flag}=VALUE`")


def _instead(flag: str, allowed: Collection[str]) -> str:
    if flag not in _NO_SLIPS and flag not in FLAGS:
        if full := [each for each in allowed if each.startswith(flag)]:
            return f"write flags in full, such as `{full[0]}`"
        if resembles(flag, allowed):
            return suggest(flag, allowed)
    return "remove it, or ask the operator to add it to `arguments.allow`"


def _check_form(use: _Use, flag: str, kind: Kind) -> None:
    name = use.argument.partition("=")[0]
    if name.startswith("-O"):
        return
    is_field, is_negated = "." in name, name.replace("_", "-").startswith("--no-")
    if (is_field and kind not in ("json", "added")) or (is_negated and kind not in ("switch", "added")):
        raise PlacedError(use.place, f"`{name}` is no form of `{flag}`; write `{flag}`")
    if kind == "switch":
        if use.values:
            raise PlacedError(use.values[0][0], f"`{flag}` takes no value; remove the value")
    elif not use.values and (is_field or kind != "added"):
        raise PlacedError(use.place, f"`{flag}` needs a value; add one after it")
    elif len(use.values) > 1 and (is_field or kind not in _SEVERAL or flag == "--hf-token"):
        raise PlacedError(use.values[1][0], f"`{flag}` takes one value; remove this one, or put its flag before it")


def _check_value(value: str, place: Place, kind: Kind, settings: Settings, *, is_field: bool) -> None:
    if kind in ("word", "words") and not _WORD.fullmatch(value):
        raise PlacedError(place, "this must be a number or a plain name, without dots or slashes")
    if kind == "labels" and not re.match(r"[\w/]", value):
        raise PlacedError(place, "start the name with a letter or a digit")
    if kind == "revision":
        check_relative(value, place, "main")
    elif kind == "model" or (kind == "source" and value not in ("auto", "vllm")):
        check_model(value, place, settings)
    elif kind == "adapters":
        _check_adapter(value, place, settings)
    elif kind == "json":
        if not is_field and not isinstance(_parsed(value), dict):
            raise PlacedError(place, """this must be a JSON object, in quotes like '{"key": 1}'""")
        # Free text could be a chat template, which is a program.
        if not all(map(_WORD.fullmatch, texts_in(_parsed(value)))):
            raise PlacedError(place, "text in this value must be a plain name; remove any other")
    elif kind == "added":
        parsed = _parsed(value)
        # Text may be a list with commas, or `name=path`.
        check_any(re.split("[,=]", parsed) if isinstance(parsed, str) else parsed, place, settings)


def _check_adapter(value: str, place: Place, settings: Settings) -> None:
    """Told apart as vLLM does it."""
    is_pair = "=" in value and "," not in value
    adapter = dict(zip(_ADAPTER_KEYS, value.split("=", 1), strict=False)) if is_pair else _parsed(value)
    if not (isinstance(adapter, dict) and isinstance(adapter.get("path"), str) and set(adapter) <= set(_ADAPTER_KEYS)):
        raise PlacedError(place, "write an adapter as `name=path`, or as JSON with `name` and `path`")
    check_model(adapter["path"], place, settings)


def _parsed(value: str) -> Any:
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        return value
