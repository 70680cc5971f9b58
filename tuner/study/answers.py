"""What is kept of a trial's answers, to compare them with the baseline's. It never goes into the database."""

from msgspec import Struct

_SCORED_OF_A_KIND = 8
# One unlikely word would decide the score of a shorter answer.
_MIN_CHARACTERS = 24


class Answer(Struct, frozen=True, array_like=True):
    load: str
    position: int
    greedy: bool
    digest: str
    opening: str | None = None
    """Its first words, if it is in the sample."""
    text: str | None = None
    """All of it, if the study also has `show_text`."""


Differing = tuple[Answer, Answer]
"""A config's answer, and the baseline's to the same request."""


def greedy_match_rate(ours: list[Answer], theirs: list[Answer]) -> float | None:
    matches = [mine.digest == other.digest for mine, other in _pairs(ours, theirs) if mine.greedy]
    return sum(matches) / len(matches) if matches else None


def differing(ours: list[Answer], theirs: list[Answer]) -> list[Differing]:
    """A few greedy and a few sampled answers to score. One that the baseline also gave needs no score."""
    pairs = [(a, b) for a, b in _pairs(ours, theirs) if b.opening and a.opening != b.opening]
    pairs = [pair for pair in pairs if len(pair[0].opening or "") >= _MIN_CHARACTERS]
    return [pair for kind in (True, False) for pair in [p for p in pairs if p[0].greedy == kind][:_SCORED_OF_A_KIND]]


def _pairs(ours: list[Answer], theirs: list[Answer]) -> list[Differing]:
    others = {(each.load, each.position): each for each in theirs}
    return [(each, others[each.load, each.position]) for each in ours if (each.load, each.position) in others]
