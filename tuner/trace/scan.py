"""What one pass over a trace's files has found, and the notes that tell the user of it."""

import hashlib
import math
from collections import Counter
from collections.abc import Sequence
from itertools import chain, compress
from typing import Any

import msgspec
import numpy as np

from tuner.study.schema import TraceSource, setting
from tuner.study.wording import counted, number_text
from tuner.trace import turns
from tuner.trace.files.cells import Array, Column, LineError, Lines
from tuner.trace.files.times import UNITS, TimeParser, duration_text
from tuner.trace.record import UNKNOWN, Format, ReaderState, Record
from tuner.trace.request import ROUTES
from tuner.trace.rows import Batch, Labels, Rows
from tuner.trace.spool import Spool

NO_FORMAT = Format("", lambda sample: False)
"""The format of a scan that has seen no file with rows yet."""

_TEXT_FLAWS = ("redacted", "truncated")
_MAX_REMARKS = 10
_SPOOLED = ("body_offset", "body_size", "answer_size", "message_size", "chat")
_ORDERS = {"dmy": "day, month, year", "mdy": "month, day, year", "ymd": "year, month, day"}


class Scan:
    """The usable requests that a pass over a trace's files has found, and the count of everything else."""

    def __init__(self, source: TraceSource, spool: Spool | None, *, with_times: bool = True) -> None:
        self.source, self.spool, self.with_times = source, spool, with_times
        self.format = NO_FORMAT
        self.times = TimeParser(source)
        self.state = ReaderState()
        self.requests = Rows()
        self.rows = 0
        self.later_turns = 0
        """How many more requests than rows there are, where a row is a conversation."""
        self.dropped: Counter[str] = Counter()
        self.remarks: Counter[str] = Counter()
        self.tokens: dict[str, int] = {}
        """The sums of `prompt_tokens` and `output_tokens` over all rows, where the file states them."""
        self.first_s, self.last_s = math.inf, -math.inf
        self.first_malformed: str | None = None
        self.reasons = Labels(None)
        self.session_names: dict[int, str] = {}
        self.inferred: set[str] = set()
        """The names of the sessions that the trace does not state."""
        self.joined_turns = 0
        self._lines_before = self._last_line = 0

    @property
    def needs_sessions(self) -> bool:
        return self.spool is not None or self.source.replicas > 1 or bool(self.source.sample)

    def next_file(self) -> None:
        self._lines_before = self._last_line

    def add_records(self, records: list[Record]) -> None:
        if not records:
            return
        if self.source.prompts:
            for record in records:
                if record.drop in _TEXT_FLAWS and record.prompt_tokens > 0:
                    record.drop = record.body = record.answer = record.message = record.route = None
                    record.characters, record.remarks, record.turn = UNKNOWN, (), (0, 0, 0)
        fields = _fields(records)
        columns = self._text_columns(records, fields)
        columns["duration_s"] = _floats(fields["duration_s"])
        starts, ends, lines = list(fields["time"]), list(fields["end_time"]), fields["line"]
        columns |= self.time_columns(starts, None if ends.count(None) == len(ends) else ends, lines)
        columns |= {name: np.array(fields[name], dtype=np.int64) for name in ("prompt_tokens", "output_tokens")}
        columns["tags"] = self.requests.tags.codes(fields["tags"])
        columns["session"] = self.session_hashes(fields["session"], remember=True)
        later_turns = sum(fields["later_turn"])
        self.rows, self.later_turns = self.rows - later_turns, self.later_turns + later_turns
        self.add(columns, lines)

    def add(self, columns: dict[str, Array], lines: Lines) -> None:
        """Adds a batch of rows, as the columns of a `Batch` and `drop`, which has each row's code in `reasons`."""
        self.rows += len(lines)
        for side in columns.keys() & {"prompt_tokens", "output_tokens"}:
            if len(stated := columns[side][columns[side] >= 0]):
                self.tokens[side] = self.tokens.get(side, 0) + int(stated.sum())
        if "time" in columns and not np.isnan(columns["time"]).all():
            self.first_s = min(self.first_s, float(np.nanmin(columns["time"])))
            self.last_s = max(self.last_s, float(np.nanmax(columns["time"])))
        for reason, number in zip(self.reasons, np.bincount(columns["drop"]).tolist(), strict=False):
            if reason and number:
                self.dropped[reason] += number
        batch = Batch(len(lines), columns | {"line": self._unique_lines(lines)})
        self.requests.append(batch.where(columns["drop"] == 0))

    def time_columns(self, starts: Column, ends: Column | None, lines: Lines) -> dict[str, Array]:
        """`time` and `duration_s`, from the times as the file writes them."""
        if not self.with_times:
            return {}
        columns = {"time": self.times.seconds(starts, lines)}
        if ends is not None and self.times.unit:
            try:
                durations = self.times.seconds(ends, lines) - columns["time"]
                columns["duration_s"] = np.where(durations >= 0, durations, math.nan)
            except LineError:
                self.state.note("Some end times could not be read, so the concurrency is an estimate.")
        return columns

    def text_columns(self, records: list[Record]) -> dict[str, Array]:
        """The columns that follow from the bodies and answers, which this writes to the spool."""
        return self._text_columns(records, _fields(records))

    def _text_columns(self, records: list[Record], fields: dict[str, tuple[Any, ...]]) -> dict[str, Array]:
        columns = {name: np.array(fields[name], dtype=np.int64) for name in ("characters", "structured", "after_tool")}
        columns["route"] = np.array(list(map(ROUTES.index, fields["route"])))
        columns["temperature"] = _floats(fields["temperature"])
        keys = [*zip(*fields["turn"], strict=True), list(map(turns.call_key, fields["message"]))]
        columns |= dict(zip(turns.COLUMNS, np.array(keys, dtype=np.int64), strict=True))
        if any(
            key.startswith("guided_") for body in compress(fields["body"], fields["structured"]) for key in body or ()
        ):
            self.state.note(
                "Some requests use `guided_*` fields, which today's vLLM ignores, so their answers follow no grammar. "
                "If your server honours them, rewrite them as `structured_outputs`."
            )
        for remark in chain.from_iterable(fields["remarks"]):
            if remark in self.remarks or len(self.remarks) < _MAX_REMARKS:
                self.remarks[remark] += 1
        columns["answer_characters"] = np.array([UNKNOWN if each is None else len(each) for each in fields["answer"]])
        columns["model"] = self.requests.models.codes(fields["model"])
        columns["drop"] = self.reasons.codes(fields["drop"])
        if self.spool is not None:
            spans = np.array([_spooled(record, self.spool) for record in records])
            columns |= dict(zip(_SPOOLED, spans.T, strict=True))
        return columns

    def session_hashes(self, names: Sequence[str | None], *, remember: bool) -> Array:
        # Just to count sessions, a hash need not be the same in the next process.
        digest = _stable_hash if self.needs_sessions else hash
        hashes: dict[str | None, int] = {name: digest(name) for name in set(names) if name is not None}
        if remember and self.spool is not None:
            self.session_names |= {number: name for name, number in hashes.items() if name}
        return np.array([hashes.get(name, 0) for name in names], dtype=np.int64)

    def count_dropped(self, reason: str) -> None:
        """Counts a line that gives no record at all."""
        self.rows += 1
        self.dropped[reason] += 1

    def drop_incomplete(self) -> None:
        """Drops the rows that lack the text or the time that other rows have."""
        if not self.source.prompts and self.requests.count(lambda batch: batch["characters"] >= 0):
            self.dropped["no_text"] += self.requests.keep(lambda batch: batch["characters"] >= 0)
        if self.requests.count(lambda batch: ~np.isnan(batch["time"])):
            self.dropped["no_time"] += self.requests.keep(lambda batch: ~np.isnan(batch["time"]))
        self.dropped = +self.dropped

    def join_turns(self) -> None:
        """Makes a session of each conversation whose requests name none."""

        def session_of(number: int) -> int:
            self.inferred.add(name := f"unnamed conversation {number}")
            self.session_names[hashed := _stable_hash(name)] = name
            return hashed

        # Gateways such as LiteLLM make up a session for each request that brings none.
        self.joined_turns = self.requests.join_turns(session_of, keep_single=self.format.name == "native")

    def _unique_lines(self, lines: Lines) -> Array:
        """Line numbers that never repeat, within a line or across files: loads tell requests apart by their line."""
        steps = np.arange(len(lines))
        own = (steps + lines[0] if isinstance(lines, range) else np.array(lines)) + self._lines_before
        numbers: Array = np.maximum.accumulate(np.maximum(own - steps, self._last_line + 1)) + steps
        self._last_line = int(numbers[-1])
        return numbers


def _fields(records: list[Record]) -> dict[str, tuple[Any, ...]]:
    """The values of each field in all the records, without a loop in Python."""
    return dict(zip(Record.__struct_fields__, zip(*map(msgspec.structs.astuple, records), strict=True), strict=True))


def _floats(values: tuple[float | None, ...]) -> Array:
    return np.full(len(values), math.nan) if values.count(None) == len(values) else np.array(values, dtype=float)


def _spooled(record: Record, spool: Spool) -> tuple[int, int, int, int, bool]:
    if record.body is None or record.drop:
        return 0, 0, UNKNOWN, 0, False
    offset, size = spool.append(msgspec.json.encode(record.body))
    answer_size = UNKNOWN if record.answer is None else spool.append(record.answer.encode())[1]
    message_size = 0 if record.message is None else spool.append(msgspec.json.encode(record.message))[1]
    return offset, size, answer_size, message_size, bool(record.route) or "messages" in record.body


def _stable_hash(name: str) -> int:
    """A hash that is the same in every process, unlike `hash`, and never 0."""
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=7).digest()) + 1


def reading_notes(scan: Scan) -> list[str]:
    """Says what reading dropped and assumed. Call it before the selection removes requests."""
    notes = []
    if scan.dropped:
        first = f" The first malformed one is {scan.first_malformed}." if scan.first_malformed else ""
        notes.append(f"Of {dropped_text(scan)}.{first}")
    notes += [f"In {counted(number, 'request')}, {remark}." for remark, number in scan.remarks.most_common()]
    if scan.inferred:
        notes.append(
            f"{scan.joined_turns:,} requests share no session, but their messages show them to be the turns of "
            f"{counted(len(scan.inferred), 'conversation')}."
        )
    if scan.state.other_records:
        notes.append(f"Skipped {counted(scan.state.other_records, 'record')} of steps other than model calls.")
    if scan.state.batch_outputs:
        notes.append(f"No request was found for {counted(len(scan.state.batch_outputs), 'row')} of batch output.")
    if scan.times.unit and (not scan.times.strict or scan.source.time_unit or scan.times.dates.order):
        notes.append(_time_note(scan))
    unstated = scan.requests.count(
        lambda b: (b["characters"] < 0) & ((b["prompt_tokens"] < 0) | (b["output_tokens"] < 0))
    )
    if unstated and scan.tokens:
        notes.append(f"The prompt's or the output's length is missing for {counted(unstated, 'request')}.")
    # No tokenizer makes over three tokens of a character, and a template adds a few dozen.
    partial = scan.requests.count(lambda b: (b["characters"] >= 0) & (b["prompt_tokens"] > 3 * b["characters"] + 200))
    if partial:
        notes.append(
            f"For {counted(partial, 'request')} the stated prompt tokens far exceed the text. "
            "Unless they hold images, the log lacks their history or their tools."
        )
    return [*notes, *scan.state.notes]


def dropped_text(scan: Scan) -> str:
    reasons = ", ".join(f"{number:,} {reason.replace('_', ' ')}" for reason, number in scan.dropped.most_common())
    whole = counted(scan.rows, "row")
    if scan.later_turns:
        whole = f"{scan.rows + scan.later_turns:,} requests in {whole}"
    return f"{whole}, {scan.dropped.total():,} {'was' if scan.dropped.total() == 1 else 'were'} dropped ({reasons})"


def no_text_reason(scan: Scan) -> str:
    reason = (
        "the trace has no prompts. Draft acceptance depends on the words, so lengths and arrivals alone cannot rank "
        f"speculation methods; set {setting('prompts')} to a file of real prompts, which are matched by length."
    )
    return f"{reason} {scan.format.no_text_hint}".strip()


def _time_note(scan: Scan) -> str:
    unit, span = scan.times.unit or "", scan.last_s - scan.first_s
    requests = scan.rows + scan.later_turns
    rate = f", {number_text(requests / span)} a second" if span else ""
    gives = f"{counted(requests, 'request' if scan.later_turns else 'row')} in {duration_text(span)}{rate}"
    if unit == "date" or scan.format.name == "vllm_log":
        order = f" ({_ORDERS[scan.times.dates.order]})" if scan.times.dates.order else ""
        unused = f" {setting('time_unit')} does not apply to dates." if scan.source.time_unit else ""
        return f"Times were read as dates{order}: {gives}.{unused}"
    fix = "" if scan.source.time_unit else f" If that is wrong, set {setting('time_unit')}."
    return f"Times were read as {UNITS[unit]}: {gives}.{fix}"
