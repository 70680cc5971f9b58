"""Write a trace in the native format."""

import gzip
import os
import tempfile
from collections import deque
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import msgspec

from tuner.errors import InputError, SpectuneError
from tuner.study.expansion import GZIP_RATIO, ExpandsTooFar, gunzipped
from tuner.trace.trace import Trace


def native_lines(trace: Trace) -> Iterator[bytes]:
    # Tool time is told from the durations.
    has_tool_time = any(request.tool_s for request in trace.requests)
    for request in trace.requests:
        response = {
            "text": request.answer and trace.bodies.read(request.answer).decode(),
            "message": request.message and msgspec.Raw(trace.bodies.read(request.message)),
            "prompt_tokens": request.prompt_tokens,
            "output_tokens": request.output_tokens,
            "duration_s": request.duration_s if has_tool_time else None,
        }
        row = {
            "time": request.time,
            "route": request.route,
            "body": msgspec.Raw(trace.bodies.read(request.body)),
            "response": _given(response) or None,
            "session": trace.stated_session(request),
            "tags": dict(request.tags) or None,
        }
        yield msgspec.json.encode(_given(row)) + b"\n"


def check_destination(path: Path, inputs: list[Path], replace: bool) -> None:
    if os.path.exists(path) and any(path.samefile(each) for each in inputs):
        raise InputError(f"{path}: this is an input, and is never written over; give --out another name")
    if os.path.exists(path) and not os.path.isfile(path):
        raise InputError(f"{path}: this is not a plain file; give --out a file's name, or leave it out for stdout")
    if os.path.lexists(path) and not replace:
        raise InputError(f"{path}: the file exists; give --out another name, or add --force to replace it")
    if not (os.path.isdir(path.parent) and os.access(path.parent, os.W_OK)):
        raise InputError(f"{path}: there is no folder {path.parent} to write in; check --out")


def write_trace(trace: Trace, path: Path, replace: bool) -> None:
    """Writes a file that is private to its owner, and appears only when it is whole."""
    try:
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".spectune-") as folder:
            draft = Path(folder, path.name)
            draft.touch(mode=0o600)
            with draft.open("wb") as raw:
                zipped = path.suffix.lower() == ".gz"
                with (
                    gzip.GzipFile(fileobj=raw, mode="wb", compresslevel=6, mtime=0)
                    if zipped
                    else nullcontext(raw) as file
                ):
                    file.writelines(native_lines(trace))
                raw.flush()
                os.fsync(raw.fileno())
            if zipped:
                _require_readable(draft, path)
            if not replace:
                # Fails if another process has made the file meanwhile.
                path.touch(mode=0o600, exist_ok=False)
            draft.replace(path)
    except OSError as error:
        raise SpectuneError(f"{path}: cannot be written ({error.strerror}); nothing was changed") from None


def _require_readable(draft: Path, path: Path) -> None:
    try:
        with draft.open("rb") as raw:
            deque(gunzipped(raw, path), maxlen=0)
    except ExpandsTooFar:
        cause = f"gzip packs this trace more than {GZIP_RATIO} times, so spectune would refuse to read the file"
        raise InputError(f"{path}: {cause}; give --out a name without .gz") from None


def _given(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}
