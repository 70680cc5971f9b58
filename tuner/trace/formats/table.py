"""Rows of named fields, from CSV, Parquet or JSON: a user's own table, Azure, BurstGPT, Mooncake and Bailian.

Tables are read a column at a time, since the public ones have tens of millions of rows.
"""

import math
import unicodedata
from collections.abc import Callable, Collection
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np

from tuner.errors import InputError
from tuner.study.schema import setting
from tuner.trace.answers import add_answer
from tuner.trace.chat import add_request, set_rebuilt_body
from tuner.trace.files.cells import (
    Array,
    Column,
    ColumnBatches,
    LineError,
    Lines,
    NumberParser,
    Table,
    as_list,
    fold,
    is_blank,
    is_number,
)
from tuner.trace.files.json_values import TOO_DEEP, BrokenLine, embedded_json
from tuner.trace.files.opening import Json
from tuner.trace.files.times import TimeParser
from tuner.trace.formats import native
from tuner.trace.formats.columns import BODY_NAMES, KNOWN_NAMES, TEXT_FIELDS, columns_note, match_columns, named_unit
from tuner.trace.logged import chat_body
from tuner.trace.record import ODD_SHAPES, UNKNOWN, Format, ReaderState, Record, Row, Tags, require_unredacted, tags_of
from tuner.trace.scan import Scan

_AZURE_NAMES, _BURSTGPT_NAMES = ("contexttokens", "generatedtokens"), ("requesttokens", "responsetokens")

AZURE = Format("azure", lambda sample: sample.keys.issuperset(_AZURE_NAMES), header_names=_AZURE_NAMES)
BURSTGPT = Format(
    "burstgpt", lambda sample: sample.keys.issuperset(_BURSTGPT_NAMES), header_names=_BURSTGPT_NAMES, time_unit="s"
)
BAILIAN = Format("bailian", lambda sample: {"timestamp", "inputlength", "chatid"} <= sample.keys, time_unit="s")
MOONCAKE = Format("mooncake", lambda sample: {"timestamp", "inputlength"} <= sample.keys, time_unit="ms")
ANY = Format("table", lambda sample: True, header_names=tuple(KNOWN_NAMES))

_COUNTS = ("prompt_tokens", "output_tokens", "max_tokens")
_FRACTIONS = ("duration_s", "duration_ms", "temperature", "top_p")
_FAILED = ("error", "fail", "timeout", "abort", "cancel", "4", "5")


def add_table(scan: Scan, path: Path, file: Table | Json) -> None:
    table = file if isinstance(file, Table) else _json_table(file, scan)
    try:
        names = match_columns(table.names, scan.source.columns)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    if scan.format is ANY:
        scan.state.note(columns_note(table.names, names))
    if "time" in names and scan.times.unit is None:
        unit = named_unit(names["time"]) or scan.format.time_unit
        scan.times = TimeParser(scan.source, unit, name=names["time"], semicolons=table.semicolons)
    if not (scan.needs_sessions or TEXT_FIELDS & names.keys()):
        names.pop("session", None)
    parsers = {
        field: NumberParser(names[field], whole=field in _COUNTS, semicolons=table.semicolons)
        for field in (*_COUNTS, *_FRACTIONS)
        if field in names
    }
    for lines, columns in table.read(set(names.values())):
        cells = {field: columns[name] for field, name in names.items()}
        if "prompt" in cells:
            _require_text(names["prompt"], cells["prompt"], lines)
        try:
            scan.add(_facts(scan, parsers, cells, lines), lines)
        except RecursionError:
            raise LineError(lines[0], f"from here on, {TOO_DEEP}") from None


def _require_text(name: str, prompts: Column, lines: Lines) -> None:
    if lines[0] < 100 and all(is_number(str(prompt)[:40]) for prompt in as_list(prompts)):
        message = f"`{name}` holds numbers, not prompts; set {setting('columns')}, like prompt_tokens={name}"
        raise LineError(lines[0], message)


def _facts(scan: Scan, parsers: dict[str, NumberParser], cells: dict[str, Column], lines: Lines) -> dict[str, Array]:
    """The columns that `Scan.add` takes, from the cells of each field."""
    facts = scan.time_columns(cells["time"], cells.get("end_time"), lines) if "time" in cells else {}
    for field, parser in parsers.items():
        numbers = parser.read(cells[field], lines)
        facts[field] = np.nan_to_num(numbers, nan=UNKNOWN).astype(np.int64) if field in _COUNTS else numbers
    if "duration_ms" in parsers and "duration_s" not in parsers:
        facts["duration_s"] = facts["duration_ms"] / 1000
    facts["drop"] = np.zeros(len(lines), dtype=np.int64)
    if TEXT_FIELDS & cells.keys():
        facts |= scan.text_columns(_records(cells, facts, lines, scan.state))
    if scan.format is BURSTGPT and "output_tokens" in facts:
        facts["drop"][facts["output_tokens"] == 0] = scan.reasons["failed"]
    if "status" in cells:
        failed, codes = _distinct(cells["status"], lambda value: str(value).strip().lower().startswith(_FAILED))
        facts["drop"][np.array(failed)[codes]] = scan.reasons["failed"]
    if "model" in cells:
        models, codes = _distinct(cells["model"], _label)
        facts["model"] = scan.requests.models.codes(models)[codes]
    if "session" in cells:
        sessions, codes = _distinct(cells["session"], _label)
        facts["session"] = scan.session_hashes(sessions, remember="characters" in facts)[codes]
    tags, codes = _tag_sets(cells, len(lines))
    return facts | {"tags": scan.requests.tags.codes(tags)[codes]}


def _distinct(column: Column, read: Callable[[Any], Any]) -> tuple[list[Any], Array]:
    """What `read` makes of each distinct value of a column, and each row's index in that list."""
    if not isinstance(column, list) and "string" in str(column.type):
        encoded = column.dictionary_encode(null_encoding="encode")
        return [read(value) for value in encoded.dictionary.to_pylist()], encoded.indices.to_numpy()
    distinct: dict[str, int] = {}
    values: list[Any] = []
    codes = []
    for value in as_list(column):
        if (code := distinct.setdefault(str(value), len(values))) == len(values):
            values.append(read(value))
        codes.append(code)
    return values, np.array(codes)


def _label(value: Any) -> str | None:
    return None if is_blank(value) else unicodedata.normalize("NFKC", str(value)).strip()


def _tag_sets(cells: dict[str, Column], size: int) -> tuple[list[Tags], Array]:
    """The distinct sets of tags from all columns of tags, and each row's index among them."""
    sets: list[Tags] = [()]
    codes = np.zeros(size, dtype=np.int64)
    for field in cells:
        if field == "tags" or field.startswith("tags."):
            values, own = _distinct(cells[field], partial(_tags, field))
            pairs, codes = np.unique(codes * len(values) + own, return_inverse=True)
            sets = [tuple(sorted(sets[pair // len(values)] + values[pair % len(values)])) for pair in pairs]
    return sets, codes


def _tags(field: str, value: Any) -> Tags:
    if field != "tags":
        return tags_of({field.removeprefix("tags."): _label(value)})
    value = embedded_json(value)
    return tags_of(value.split(",") if isinstance(value, str) and not is_blank(value) else value)


def _records(cells: dict[str, Column], facts: dict[str, Array], lines: Lines, state: ReaderState) -> list[Record]:
    """A record with the body and the answer of each row."""
    fields = {field: as_list(cells[field]) for field in (*TEXT_FIELDS, "system", "answer", "model") if field in cells}
    fields |= {field: facts[field].tolist() for field in (*_COUNTS, "temperature", "top_p") if field in facts}
    records = []
    for line, values in zip(lines, zip(*fields.values(), strict=True), strict=True):
        try:
            records.append(_record(dict(zip(fields, values, strict=True)), state))
        except ODD_SHAPES as error:
            cause = error if isinstance(error, ValueError) else "the row holds no request in a known shape"
            raise LineError(line, str(cause)) from None
    return records


def _record(row: Row, state: ReaderState) -> Record:
    answer, record = row.get("answer"), Record()
    if isinstance(answer, str) and "prompt" in row:
        record.answer = answer or None
    elif answer:
        add_answer(record, answer)
    if row.get("body"):
        add_request(record, embedded_json(row["body"]))
        return record
    with record.reading_text():
        if body := _chat(row, state):
            fields = {key: row[key] for key in ("temperature", "top_p") if not math.isnan(row.get(key, math.nan))}
            if (cap := row.get("max_tokens", UNKNOWN)) > 0:
                fields["max_tokens"] = cap
            elif (length := row.get("output_tokens", UNKNOWN)) > 0:
                state.note("Where a row has no `max_tokens`, its output length is used for it.")
                fields["max_tokens"] = length
            record.model = _label(row.get("model"))
            set_rebuilt_body(record, body | fields)
    return record


def _chat(row: Row, state: ReaderState) -> Row | None:
    prompt, system = row.get("prompt"), row.get("system")
    if messages := row.get("messages") or (prompt if isinstance(prompt, list | dict) else None):
        if isinstance(embedded_json(messages), str):
            raise ValueError('`messages` must be JSON like [{"role": "user", "content": "..."}]')
        return chat_body(messages, system)
    if prompt is None or not str(prompt).strip():
        return None
    require_unredacted(prompt)
    state.note("Each prompt is sent as a user's chat message.")
    opening = [{"role": "system", "content": str(system)}] if system else []
    return {"messages": [*opening, {"role": "user", "content": str(prompt)}]}


def _json_table(file: Json, scan: Scan) -> Table:
    """The keys of JSON objects as columns. A chosen column may be a path like `request.text`."""
    sample = [row for row in file.sample if isinstance(row, dict)]
    keys = list(dict.fromkeys(key for row in sample for key in row))
    chosen = (name for name in scan.source.columns.values() if name not in keys)
    paths = [name for name in chosen if any(_at(row, name) is not None for row in sample)]
    chained = scan.format is BAILIAN and scan.needs_sessions
    if sample and not scan.source.columns:
        _require_not_native(sample[0], scan.state)

    def column(rows: list[Row], name: str) -> Column:
        return [_at(row, name) for row in rows] if name in paths else list(map(dict.get, rows, repeat(name)))

    def read(wanted: Collection[str]) -> ColumnBatches:
        for lines, rows in file.values(() if chained or paths else wanted):
            if BrokenLine in set(map(type, rows)):
                lines, rows = _without_cut_line(lines, rows, scan)
            if chained:
                _chain_sessions(rows, scan.state.sessions)
            if rows:
                yield lines, {name: column(rows, name) for name in wanted}

    return Table([*keys, *paths, *["session"] * (chained and "session" not in keys)], read)


def _require_not_native(row: Row, state: ReaderState) -> None:
    """Raises for a native row with a misspelt `body`, which would pass for a row of arrival times."""
    holders = [key for key, value in row.items() if isinstance(value, dict) and value.keys() & {"messages", "prompt"}]
    if holders and BODY_NAMES.isdisjoint(map(fold, holders)):
        try:
            native.records(row, state)
        except ValueError as error:
            if fold(holders[0]) in ("request", "params", "input", "payload"):
                fix = f"set {setting('columns')} to body={holders[0]}"
                raise LineError(1, f"the requests seem to be under `{holders[0]}`; {fix}") from None
            raise LineError(1, f"{error}, or map the keys with {setting('columns')}, like body=KEY") from None


def _without_cut_line(lines: Lines, rows: list[Any], scan: Scan) -> tuple[Lines, list[Any]]:
    """Drops an unfinished last line. Any other broken line is an error."""
    for line, row in zip(lines, rows, strict=True):
        if isinstance(row, BrokenLine) and not row.cut:
            raise LineError(line, row.problem)
    scan.count_dropped("truncated")
    return lines[:-1], rows[:-1]


def _chain_sessions(rows: list[Row], roots: dict[Any, Any]) -> None:
    """Gives each of Bailian's rows a session: the root of its chain of parents."""
    for row in rows:
        own, parent = str(row.get("chat_id")), str(row.get("parent_chat_id", -1))
        row["session"] = roots[own] = own if parent == "-1" else roots.get(parent, parent)


def _at(row: Any, path: str) -> Any:
    for key in path.split("."):
        if isinstance(row, list) and key.isdecimal() and int(key) < len(row):
            row = row[int(key)]
        else:
            row = row.get(key) if isinstance(row, dict) else None
    return row
