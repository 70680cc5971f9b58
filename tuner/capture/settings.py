"""What to record, from the proxy's flags or the middleware's environment variables."""

import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from tuner.errors import InputError, suggest

PREFIX = "SPECTUNE_CAPTURE_"
MASKS = ("email", "phone", "key")
_OPTIONS = ("out", "sample", "requests", "duration", "mask", "mask_pattern", "session_header", "tag_header")
_SHORTEST_SECRET = 16
_HEADER = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


@dataclass(frozen=True)
class Settings:
    out: Path
    sample: float
    requests: int | None
    duration_s: float | None
    masks: tuple[str, ...]
    patterns: tuple[str, ...]
    session_header: str
    tag_headers: dict[str, str]
    """The tag that each header becomes."""
    secret: bytes | None


def from_flags(**flags: str | list[str] | None) -> Settings:
    given = {option: [value] if isinstance(value, str) else value or [] for option, value in flags.items()}
    return _parse(given, lambda option: "--" + option.replace("_", "-"))


def from_environment() -> Settings:
    known = [PREFIX + option.upper() for option in (*_OPTIONS, "secret")]
    # A misspelt mask must not lead to a trace without it. Kubernetes sets *_PORT* and *_SERVICE_* for each service.
    for name in os.environ:
        if name.startswith(PREFIX) and name not in known and not re.search("_PORT|_SERVICE_", name):
            nearest = suggest(name, map(str.lower, known))
            raise InputError(f"{name} is not a setting; " + re.sub(r"\w+_\w+", lambda n: n[0].upper(), nearest))
    lines = {option: os.environ.get(PREFIX + option.upper(), "").splitlines() for option in _OPTIONS}
    given = {option: [line for line in each if line.strip()] for option, each in lines.items()}
    return _parse(given, lambda option: PREFIX + option.upper())


def _parse(given: Mapping[str, list[str]], place: Callable[[str], str]) -> Settings:
    def number(option: str, fits: Callable[[float], bool], wanted: str) -> float | None:
        if not given[option]:
            return None
        try:
            value = float(given[option][-1])
        except ValueError:
            value = math.nan
        if not (math.isfinite(value) and value > 0 and fits(value)):
            raise InputError(f"{place(option)}: `{given[option][-1]}` is not {wanted}")
        return value

    def listed(option: str) -> list[str]:
        return [each.strip() for value in given[option] for each in value.split(",")]

    def header(option: str, name: str) -> str:
        if not _HEADER.fullmatch(name := name.strip()):
            raise InputError(f"{place(option)}: `{name}` is not a header's name; write it like X-Conversation-ID")
        return name.lower()

    if not any(given["out"]):
        raise InputError(f"{place('out')} is not set; name the trace file to write")
    masks = tuple(mask.lower() for mask in listed("mask"))
    for mask in set(masks) - set(MASKS):
        raise InputError(f"{place('mask')}: there is no mask `{mask}`; {suggest(mask, MASKS)}")
    for pattern in given["mask_pattern"]:
        _check_pattern(pattern, place("mask_pattern"))
    tags = {}
    for each in listed("tag_header"):
        tag, _, name = each.rpartition("=")
        name = header("tag_header", name)
        tags[name] = tag.strip() or name.removeprefix("x-")
    requests = number("requests", float.is_integer, "a whole number above 0")
    return Settings(
        out=Path(os.path.expanduser(given["out"][-1])),
        sample=number("sample", lambda share: share <= 1, "a share above 0 and at most 1, like 0.1") or 1.0,
        requests=int(requests) if requests else None,
        duration_s=number("duration", math.isfinite, "a number of seconds above 0"),
        masks=masks,
        patterns=tuple(given["mask_pattern"]),
        session_header=header("session_header", (given["session_header"] or ["X-Session-ID"])[-1]),
        tag_headers=tags,
        secret=_secret(),
    )


def _check_pattern(pattern: str, place: str) -> None:
    try:
        matches_nothing = re.compile(pattern).fullmatch("")
    except (re.error, OverflowError, RecursionError) as error:
        raise InputError(f"{place}: `{pattern}` is not a Python regular expression ({error}); correct it") from None
    if matches_nothing:
        raise InputError(f"{place}: `{pattern}` matches empty text; make it need at least one character")


def _secret() -> bytes | None:
    secret = os.fsencode(os.environ.get(PREFIX + "SECRET", "").strip())
    if 0 < len(secret) < _SHORTEST_SECRET:
        raise InputError(f"{PREFIX}SECRET is short enough to guess; use {_SHORTEST_SECRET} or more random characters")
    return secret or None
