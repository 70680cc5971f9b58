"""The errors that end a command with a message instead of a traceback."""

import difflib
from collections.abc import Iterable


class SpectuneError(Exception):
    """A fault in the environment: the engine, the cluster, the disk."""

    exit_status = 1


class InputError(SpectuneError):
    """A mistake in something the user gave. The message names the place, the cause and the fix."""

    exit_status = 2


def suggest(word: str, known: Iterable[str]) -> str:
    """The fix for an unknown name: the nearest known one, or else all of them."""
    names = list(known)
    if near := difflib.get_close_matches(word.lower(), names, n=1):
        return f"did you mean `{near[0]}`?"
    return f"use one of: {', '.join(names)}"


def resembles(word: str, known: Iterable[str]) -> bool:
    """Whether a name that may be anything is more likely a slip for a known one."""
    return bool(difflib.get_close_matches(word.strip().lower(), list(known), n=1, cutoff=0.85))
