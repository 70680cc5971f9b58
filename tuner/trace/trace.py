"""Load a trace of any format, select its requests, and make them ready to be replayed."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from tuner.errors import InputError
from tuner.study.document import PlacedError
from tuner.study.schema import TraceSource, setting
from tuner.trace.files.opening import find_files
from tuner.trace.importing import scan_files, unknown_format
from tuner.trace.pairing import PromptPool
from tuner.trace.record import UNKNOWN
from tuner.trace.request import RESPONSES, ROUTES, Request
from tuner.trace.scan import Scan, dropped_text, no_text_reason, reading_notes
from tuner.trace.selection import select
from tuner.trace.spool import Spool

_MAX_PAIRED = 1_000_000
# The completions API's own cap, for a request that sets none.
_COMPLETION_TOKENS = 16
_COLUMNS = ("line", "body_offset", "body_size", "answer_size", "chat", "session", "temperature", "tags")
_AGENT_COLUMNS = ("route", "structured", "duration_s", "message_size")


@dataclass(frozen=True)
class Trace:
    """Requests that are ready to be replayed, with their text on disk in `bodies`."""

    requests: list[Request]
    """The selected requests, in order of arrival."""
    bodies: Spool
    sha256: str
    """The digest of what is replayed, which is the same for every way of saving the trace."""
    notes: tuple[str, ...] = ()
    """What was dropped, assumed or selected on the way."""
    peak_per_s: float | None = None
    """The peak of all the traffic, of which `requests` may be one replica's share or a sample."""
    inferred: frozenset[str | None] = frozenset()
    """The sessions that were told from their messages. Like tool time, they follow from the rest."""

    def stated_session(self, request: Request) -> str | None:
        return None if request.session in self.inferred else request.session

    @property
    def timed(self) -> bool:
        return self.requests[0].time is not None


def read_source(source: TraceSource, seed: int, max_paired_bytes: int | None = None) -> Trace:
    """The trace that a study's `trace` section stands for."""
    if problem := unknown_format(source.format):
        raise PlacedError(("trace", "format"), problem)
    for key, pattern in (("path", source.path), ("prompts", source.prompts)):
        if pattern and not find_files(pattern):
            raise PlacedError(("trace", key), f"there is no file {pattern}; the path is relative to the study")
    return load_trace(trace_files([source.path]), source, seed, max_paired_bytes)


def trace_files(patterns: list[str]) -> list[Path]:
    files: dict[Path, Path] = {}
    for pattern in patterns:
        if not (found := find_files(pattern)):
            raise InputError(f"{pattern}: cannot be read (No such file or directory); check the path")
        files |= {path.resolve(): path for path in found}
    return list(files.values())


def load_trace(files: list[Path], source: TraceSource, seed: int, max_paired_bytes: int | None = None) -> Trace:
    """Reads the files and selects from them. `max_paired_bytes` limits the text that is taken from `prompts`."""
    scan = scan_files(files, source, Spool())
    notes = reading_notes(scan)
    selection = select(scan, seed, with_peak=True)
    trace = build_trace(scan, [*notes, *selection.notes], seed, max_paired_bytes)
    return replace(trace, peak_per_s=selection.peak_per_s)


def build_trace(scan: Scan, notes: list[str], seed: int, max_paired_bytes: int | None = None) -> Trace:
    """The trace of a scan that kept its text. Requests without any are paired with `prompts`."""
    source, spool = scan.source, scan.spool
    assert spool is not None
    without_text = _require_requests(scan)
    prompts = None
    if source.prompts:
        if without_text > _MAX_PAIRED:
            raise _too_much(source, f"{without_text:,} requests are too many to pair with prompts")
        prompts, prompt_notes = _read_prompts(source.prompts, spool, seed)
        notes = [*notes, *prompt_notes]
    requests = _requests(scan, spool, prompts, max_paired_bytes)
    if prompts:
        notes += prompts.notes(Path(source.prompts or "").name)
    if source.max_tokens:
        requests = [_capped(request, spool, source.max_tokens) for request in requests]
        notes = [*notes, f"Answers are cut at {source.max_tokens:,} tokens, so rates may be higher than in production."]
    trace, digest = Trace(requests, spool, "", tuple(notes), inferred=frozenset(scan.inferred)), hashlib.sha256()
    for request in requests:
        digest.update(msgspec.json.encode((request.time, trace.stated_session(request), request.tags)))
        digest.update(spool.read(request.body))
        if request.route:
            digest.update(request.route.encode())
    return replace(trace, sha256=digest.hexdigest())


def _capped(request: Request, spool: Spool, most: int) -> Request:
    """The request with an answer of at most this many tokens. A lower cap of its own stays."""
    body = msgspec.json.decode(spool.read(request.body))
    caps = [key for key in ("max_tokens", "max_completion_tokens", "max_output_tokens") if body.get(key) is not None]
    if not caps and (request.chat or "max_tokens" in body):
        body["max_output_tokens" if request.route == RESPONSES else "max_tokens"] = most
    elif not caps and most < _COMPLETION_TOKENS:
        body["max_tokens"] = most
    elif over := [key for key in caps if isinstance(body[key], int | float) and body[key] > most]:
        body |= dict.fromkeys(over, most)
    else:
        return request
    # vLLM refuses a least length above the cap.
    if isinstance(body.get("min_tokens"), int):
        body["min_tokens"] = min(body["min_tokens"], most)
    return msgspec.structs.replace(request, body=spool.append(msgspec.json.encode(body)))


def _too_much(source: TraceSource, cause: str) -> InputError:
    fix = f"select a part with {setting('busiest_s')}, {setting('end')} or {setting('sample')}"
    return InputError(f"{source.path}: {cause}; {fix}")


def _require_requests(scan: Scan) -> int:
    """Raises unless the scan has requests that can be sent. Returns how many of them need a prompt."""
    if not len(scan.requests):
        found = f"of {dropped_text(scan)}" if scan.rows else "it holds no call of a model"
        found += "".join(f"; in {number:,}, {remark}" for remark, number in scan.remarks.most_common(1))
        fix = "check that it is the right file"
        if scan.dropped.keys() & {"redacted", "truncated"}:
            fix = f"record the whole text with `spectune trace capture`, or set {setting('prompts')}"
        raise InputError(f"{scan.source.path}: the trace has no requests: read as {scan.format.name}, {found}; {fix}")
    without_text = scan.requests.count(lambda batch: batch["characters"] < 0)
    if without_text and not scan.source.prompts:
        raise InputError(f"{scan.source.path}: {no_text_reason(scan)}")
    return without_text


def _read_prompts(pattern: str, spool: Spool, seed: int) -> tuple[PromptPool, list[str]]:
    files = trace_files([pattern])
    try:
        scan = scan_files(files, TraceSource(path=pattern), spool, with_times=False)
    except InputError as error:
        hint = ". The options apply to the trace alone, so run `spectune trace convert` on the prompts first"
        raise InputError(f"{error}{hint * ('`trace.' in str(error))}") from None
    if not scan.requests.count(lambda batch: batch["characters"] >= 0):
        raise InputError(f"{pattern}: {setting('prompts')} needs a file with prompts, and this one has none")
    return PromptPool(scan.requests, spool, seed), [f"{Path(pattern).name}: {note}" for note in reading_notes(scan)]


def _requests(scan: Scan, spool: Spool, prompts: PromptPool | None, max_paired_bytes: int | None) -> list[Request]:
    rows, tag_sets = scan.requests, list(scan.requests.tags)
    times = rows.column("time")
    order = np.argsort(times, kind="stable")
    times = np.round(times[order] - times[order[0]], 6)
    columns = [rows.column(name)[order] for name in (*_COLUMNS, "prompt_tokens", "output_tokens", *_AGENT_COLUMNS)]
    columns.append(np.nan_to_num(rows.tool_seconds())[order])
    requests, paired_bytes = [], 0
    values: tuple[Any, ...]
    # One row at a time: whole columns as lists would take more memory than the requests do.
    for values in zip(
        map(float, times), *(map(float if c.dtype.kind == "f" else int, c) for c in columns), strict=True
    ):
        time, line, offset, size, answer_size, chat, session, temperature, tags = values[:9]
        prompt_tokens, output_tokens, route_code, structured, duration_s, message_size, tool_s = values[9:]
        body, own_tags, route = (offset, size), tag_sets[tags], ROUTES[route_code]
        if not size and prompts:
            taken, taken_tags, route, structured = prompts.take(prompt_tokens, output_tokens)
            if temperature == temperature:
                taken["temperature"] = temperature
            body, chat, temperature = (
                spool.append(msgspec.json.encode(taken)),
                bool(route) or "messages" in taken,
                taken.get("temperature"),
            )
            paired_bytes += body[1]
            if max_paired_bytes and paired_bytes > max_paired_bytes:
                raise _too_much(scan.source, f"with its prompts it is over the limit of {max_paired_bytes >> 20:,} MiB")
            own_tags = tuple(sorted((dict(taken_tags) | dict(own_tags)).items()))
            # The recorded counts are those of another text.
            prompt_tokens = output_tokens = UNKNOWN
        requests.append(
            Request(
                line=line,
                body=body,
                chat=bool(chat),
                time=time if time == time else None,
                session=scan.session_names.get(session, f"{session:x}") if session else None,
                temperature=temperature if temperature == temperature else None,
                tags=own_tags,
                answer=(offset + size, answer_size) if answer_size >= 0 else None,
                prompt_tokens=prompt_tokens if prompt_tokens >= 0 else None,
                output_tokens=output_tokens if output_tokens >= 0 else None,
                route=route,
                structured=bool(structured),
                duration_s=round(duration_s, 4) if duration_s == duration_s else None,
                tool_s=tool_s or 0.0,
                message=(offset + size + max(answer_size, 0), message_size) if message_size else None,
            )
        )
    return requests
