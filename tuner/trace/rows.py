"""The facts about a trace's requests, as columns small enough for tens of millions of rows.

They stay in batches since one whole column of Azure's 17 million rows is 136 MB, and each step on it makes a copy.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from tuner.trace import turns
from tuner.trace.files.cells import Array
from tuner.trace.record import CHARACTERS_PER_TOKEN, UNKNOWN

_TALLY_VALUES = 2**18
_JOINED_ROWS = 256
_DEFAULTS: dict[str, float] = {
    **dict.fromkeys(("time", "duration_s", "temperature"), math.nan),
    **dict.fromkeys(("prompt_tokens", "output_tokens", "characters", "answer_characters", "answer_size"), UNKNOWN),
    # `model` and `tags` are codes of `Labels`, and `session` is a hash. The spool has the body, answer and message.
    **dict.fromkeys(("line", "model", "tags", "session", "structured", "chat", "body_offset", "body_size"), 0),
    **dict.fromkeys(("route", "after_tool", "message_size", *turns.COLUMNS), 0),
}


class Labels(dict[Any, int]):
    """Gives each distinct value a code. Code 0 is for the value of a row that has none."""

    def __init__(self, none: object) -> None:
        super().__init__({none: 0})

    def __missing__(self, value: object) -> int:
        self[value] = len(self)
        return self[value]

    def codes(self, values: Iterable[Any]) -> Array:
        return np.fromiter(map(self.__getitem__, values), dtype=np.int64)


class Batch:
    """Some requests as columns, each stored in the smallest type that holds it. An absent column has its default."""

    def __init__(self, size: int, columns: dict[str, Array]) -> None:
        self.size = size
        self._columns = {name: _packed(name, columns[name]) for name in columns.keys() & _DEFAULTS.keys()}

    def __getitem__(self, name: str) -> Array:
        """A column as 64-bit numbers, however it is stored."""
        kept = self._columns.get(name, _DEFAULTS[name])
        kind = np.float64 if isinstance(_DEFAULTS[name], float) else np.int64
        if isinstance(kept, range):
            return np.arange(kept.start, kept.stop)
        return kept.astype(kind, copy=False) if isinstance(kept, np.ndarray) else np.full(self.size, kept, kind)

    def where(self, keep: Array) -> "Batch":
        return self if keep.all() else Batch(int(keep.sum()), {name: self[name][keep] for name in self._columns})

    def changed(self, columns: dict[str, Array], without: Iterable[str]) -> "Batch":
        return Batch(self.size, {name: self[name] for name in self._columns.keys() - without} | columns)

    def joined(self, other: "Batch") -> "Batch":
        names = self._columns.keys() | other._columns.keys()
        return Batch(self.size + other.size, {name: np.concatenate([self[name], other[name]]) for name in names})

    def length(self, side: str) -> Array:
        """The tokens of the `prompt` or the `output`: as stated, or else judged by the characters."""
        stated, characters = self[f"{side}_tokens"], self["characters" if side == "prompt" else "answer_characters"]
        judged = np.where(characters < 0, UNKNOWN, -(-characters // CHARACTERS_PER_TOKEN))
        return np.where(stated < 0, judged, stated)


class Rows:
    """All the requests of a trace, as batches in the order of its files."""

    def __init__(self) -> None:
        self._batches: list[Batch] = []
        self.models, self.tags = Labels(None), Labels(())

    def __len__(self) -> int:
        return sum(batch.size for batch in self._batches)

    def __iter__(self) -> Iterator[Batch]:
        return iter(self._batches)

    def append(self, batch: Batch) -> None:
        # Long prompts come a few to a batch. Thousands of tiny arrays would fragment the heap between their texts.
        if self._batches and self._batches[-1].size + batch.size <= _JOINED_ROWS:
            batch = self._batches.pop().joined(batch)
        if batch.size:
            self._batches.append(batch)

    def count(self, test: Callable[[Batch], Array]) -> int:
        return sum(int(test(batch).sum()) for batch in self._batches)

    def keep(self, test: Callable[[Batch], Array]) -> int:
        """Keeps the rows that pass the test, and returns how many it removed."""
        before = len(self)
        for index, batch in enumerate(self._batches):
            self._batches[index] = batch.where(test(batch))
        self._batches = [batch for batch in self._batches if batch.size]
        return before - len(self)

    def column(self, name: str) -> Array:
        whole, end = np.empty(len(self), type(_DEFAULTS[name])), 0
        for batch in self._batches:
            whole[end : end + batch.size] = batch[name]
            end += batch.size
        return whole

    def value_counts(self, values: Callable[[Batch], Array]) -> tuple[Array, Array]:
        """The distinct values in order, and how often each occurs."""
        parts, waiting = [(np.empty(0, np.int64), np.empty(0, np.int64))], 0
        for batch in self._batches:
            parts.append(np.unique(values(batch), return_counts=True))
            waiting += len(parts[-1][0])
            # Merging on the way bounds the memory, and merging only at double the size keeps the time linear.
            if waiting > max(_TALLY_VALUES, len(parts[0][0])):
                parts, waiting = [_merged(parts)], 0
        return _merged(parts)

    def join_turns(self, session_of: Callable[[int], int], *, keep_single: bool) -> int:
        """Gives a session to each conversation that has none, by its number. Returns how many rows that joins.

        Without `keep_single`, a session of one request counts as none.
        """
        continued, _ = self.value_counts(lambda batch: batch["previous_turn"][batch["previous_turn"] != 0])
        if not len(continued):
            return 0
        named, counts = self.value_counts(lambda batch: batch["session"])
        is_loose = (named == 0) | ((counts == 1) & (not keep_single))

        def may_join(batch: Batch) -> Array:
            is_continued = continued[np.searchsorted(continued, batch["turn"]) % len(continued)] == batch["turn"]
            is_turn = is_continued | (batch["previous_turn"] != 0)
            joins: Array = is_turn & is_loose[np.searchsorted(named, batch["session"])]
            return joins

        some = Rows()
        some._batches = [batch.where(may_join(batch)) for batch in self._batches]
        order = np.argsort(some.column("time"), kind="stable")
        columns = [map(int, some.column(name)[order]) for name in ("line", *turns.COLUMNS)]
        firsts = turns.first_turns(zip(*columns, strict=True))
        sessions = {first: session_of(number) for number, first in enumerate(dict.fromkeys(firsts.values()), 1)}
        for index, batch in enumerate(self._batches):
            joined = np.array([sessions[firsts[line]] if line in firsts else 0 for line in batch["line"].tolist()])
            own = np.where(joined, joined, batch["session"])
            self._batches[index] = batch.changed({"session": own}, without=turns.COLUMNS)
        return len(firsts)

    def tool_seconds(self) -> Array:
        """For each row with a tool's result, the time since its session's previous answer ended. NaN if unknown."""
        seconds = np.full(len(self), math.nan)
        if not (self.count(lambda batch: batch["after_tool"]) and (times := self.time_range())):
            return seconds
        sessions, starts = self.column("session"), np.round(self.column("time") - times[0], 6)
        ends = starts + np.round(self.column("duration_s"), 4)
        order = np.lexsort((starts, sessions))
        before, own = order[:-1], order[1:]
        follows = (sessions[own] == sessions[before]) & (sessions[own] != 0) & (self.column("after_tool")[own] != 0)
        seconds[own[follows]] = np.maximum(0, np.round(starts[own] - ends[before], 4))[follows]
        return seconds

    def time_range(self) -> tuple[float, float] | None:
        if not self._batches or math.isnan(self._batches[0]["time"][0]):
            return None
        return min(float(b["time"].min()) for b in self._batches), max(float(b["time"].max()) for b in self._batches)


def _merged(tallies: list[tuple[Array, Array]]) -> tuple[Array, Array]:
    distinct, indices = np.unique(np.concatenate([each[0] for each in tallies]), return_inverse=True)
    return distinct, np.bincount(indices, np.concatenate([each[1] for each in tallies])).astype(np.int64)


def _packed(name: str, values: Array) -> Array | range | float:
    if not len(values):
        return values
    low, high = values.min().item(), values.max().item()
    if low == high or (low != low and np.isnan(values).all()):
        return low  # type: ignore[no-any-return]
    if values.dtype.kind == "f":
        return values.astype(np.float32 if name == "duration_s" else np.float64)
    if name == "line" and high - low + 1 == len(values):
        return range(low, high + 1)
    return values.astype(np.min_scalar_type(high if low >= 0 else -max(-low, high + 1)))
