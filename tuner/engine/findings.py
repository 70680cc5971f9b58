"""What a check has to say."""

from dataclasses import dataclass
from typing import Literal

Level = Literal["warning", "refused"]


@dataclass(frozen=True)
class Finding:
    level: Level
    rule: str
    """One of the names in docs/check.md."""
    message: str


def refused(rule: str, message: str) -> Finding:
    return Finding("refused", rule, message)


def warning(rule: str, message: str) -> Finding:
    return Finding("warning", rule, message)


def not_checked(what: str, why: object) -> Finding:
    return warning("not_checked", f"could not check {what}: {why}")
