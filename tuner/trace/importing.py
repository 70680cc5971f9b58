"""Read a trace's files, of any format, into a Scan."""

from pathlib import Path

from tuner.errors import InputError, suggest
from tuner.study.schema import TraceSource, setting
from tuner.trace.files.cells import LineError, Table, as_list, fold
from tuner.trace.files.json_values import TOO_DEEP, BrokenLine, Values
from tuner.trace.files.opening import Json, Log, open_file
from tuner.trace.files.times import TimeParser
from tuner.trace.formats import FORMATS, native, openai, table, vllm_log
from tuner.trace.record import ODD_SHAPES, Format, Record, RowReader, Sample, malformed
from tuner.trace.scan import NO_FORMAT, Scan
from tuner.trace.spool import Spool

_HEADER_NAMES = frozenset(name for each in FORMATS.values() for name in each.header_names)
_BATCH_CHARACTERS = 2**21


def scan_files(files: list[Path], source: TraceSource, spool: Spool | None, *, with_times: bool = True) -> Scan:
    """Reads the files as one trace. Their text goes to the spool, or is not kept where there is none."""
    if problem := unknown_format(source.format):
        raise InputError(f"{setting('format')}: {problem}")
    scan = Scan(source, spool, with_times=with_times)
    log = vllm_log.VllmLog(scan.state)
    # A batch's answers are in a file of their own, and must be known before its requests are read.
    for path in sorted(files, key=lambda path: len(files) > 1 and not _is_batch_output(path)):
        scan.next_file()
        try:
            _add_file(scan, path, log)
        except LineError as error:
            raise InputError(f"{path}, line {error.line}: {error}") from None
    if scan.format is NO_FORMAT:
        if scan.state.batch_outputs:
            fix = "give the batch's input file too, with a glob that matches both"
            raise InputError(f"{source.path}: a batch's output holds no prompts; {fix}")
        example = '{"body": {"messages": [...]}}'
        raise InputError(f"{source.path}: the trace has no requests; add lines like {example}")
    if scan.first_malformed and scan.dropped["malformed"] == scan.rows:
        raise InputError(f"{scan.first_malformed}; if the format is not {scan.format.name}, set {setting('format')}")
    scan.drop_incomplete()
    scan.join_turns()
    return scan


def unknown_format(name: str | None) -> str | None:
    """What is wrong with a value of `trace.format`, if anything is."""
    names = sorted(FORMATS.keys() - {openai.BATCH_OUTPUT.name})
    return f"there is no format `{name}`; {suggest(name, names)}" if name and name not in names else None


def _is_batch_output(path: Path) -> bool:
    try:
        file = open_file(path, _HEADER_NAMES, vllm_log.SIGNS, {}) if path.is_file() else None
    except LineError:
        return False
    return file is not None and _detected_format(file) is openai.BATCH_OUTPUT


def _add_file(scan: Scan, path: Path, log: vllm_log.VllmLog) -> None:
    names = _HEADER_NAMES | set(map(fold, scan.source.columns.values()))
    if (file := open_file(path, names, vllm_log.SIGNS, scan.state.notes)) is None:
        return
    if isinstance(file, Json) and not scan.source.columns and any(map(_is_from_a_transcript, file.sample)):
        cause = "this is a coding agent's own transcript, which lacks the tools and instructions that it sends"
        raise InputError(f"{path}: {cause}; record its requests with `spectune trace capture`")
    format = _chosen_format(file, scan.source)
    if format is not openai.BATCH_OUTPUT and format is not scan.format:
        if scan.format is not NO_FORMAT:
            problem = f"this is {format.name}, but the files before it are {scan.format.name}"
            raise InputError(f"{path}: {problem}; narrow the glob")
        scan.format, scan.times = format, TimeParser(scan.source, format.time_unit, strict=format is native.FORMAT)
    if format is vllm_log.FORMAT and not isinstance(file, Table):
        for records in log.batches(file):
            scan.add_records(records)
    elif format is vllm_log.FORMAT or isinstance(file, Log):
        raise InputError(f"{path}: the file cannot be read as {format.name}; remove {setting('format')}")
    elif format.records:
        _add_rows(scan, path, format.records, file.values() if isinstance(file, Json) else _table_rows(file))
    else:
        table.add_table(scan, path, file)


def _is_from_a_transcript(row: object) -> bool:
    """Whether a row is from a session's file of Claude Code or of Codex."""
    if not isinstance(row, dict):
        return False
    return "parentUuid" in row or ("payload" in row and row.get("type") in ("session_meta", "response_item"))


def _detected_format(file: Json | Table | Log) -> Format:
    if isinstance(file, Log):
        return vllm_log.FORMAT
    if isinstance(file, Table):
        sample = Sample(set(map(fold, file.names)), [])
        return next(each for each in FORMATS.values() if each.header_names and each.matches(sample))
    rows = [row for row in file.sample if isinstance(row, dict)]
    sample = Sample({fold(key) for row in rows for key in row}, rows)
    # Where every line is broken, the native reader says what is wrong with the first.
    return next(each for each in FORMATS.values() if each.matches(sample)) if rows else native.FORMAT


def _chosen_format(file: Json | Table | Log, source: TraceSource) -> Format:
    """The detected format, unless the user names another, or maps columns and so asks for a table."""
    if (detected := _detected_format(file)) is openai.BATCH_OUTPUT:
        return detected
    format = FORMATS[source.format] if source.format else detected
    if format.columns.issuperset(source.columns.items()):
        return format
    is_table = not format.records and format is not vllm_log.FORMAT
    return table.ANY if source.columns and not is_table and not isinstance(file, Log) else format


def _add_rows(scan: Scan, path: Path, read: RowReader, values: Values) -> None:
    """Adds each row's records. A row that cannot be read counts as malformed, or is an error in a native trace."""
    for lines, rows in values:
        records: list[Record] = []
        size, state = 0, scan.state
        for line, row in zip(lines, rows, strict=True):
            try:
                if type(row) is BrokenLine:
                    if not row.cut:
                        raise ValueError(row.problem)
                    scan.count_dropped("truncated")
                    continue
                found = tuple(read(row, state))
            except RecursionError:
                raise LineError(line, TOO_DEEP) from None
            except ODD_SHAPES as error:
                found = (malformed(error),)
                if scan.format is native.FORMAT:
                    raise LineError(line, found[0].problem) from None
            for record in found:
                record.line = line
                records.append(record)
                size += record.characters + len(record.answer or "")
                if record.problem and not scan.first_malformed:
                    scan.first_malformed = f"{path}, line {line}: {record.problem}"
            # Records can hold far more text than their rows: a conversation's history, or a batch's answers.
            if size >= _BATCH_CHARACTERS:
                scan.add_records(records)
                records, size = [], 0
        scan.add_records(records)


def _table_rows(file: Table) -> Values:
    for lines, columns in file.read(set(file.names)):
        rows = zip(*map(as_list, columns.values()), strict=True)
        yield lines, [dict(zip(columns, row, strict=True)) for row in rows]
