"""Stream a multipart request into an upload."""

import asyncio
import contextlib
import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.requests import ClientDisconnect, Request

from tuner.errors import InputError
from tuner.service.unpacked import unpacked_size
from tuner.service.uploads import ROLES, TooLarge, Upload, disk_faults

MAX_FILES = 1000
MAX_DOCUMENT_BYTES = 2**20
IDLE_TIMEOUT_S = 120

_DOCUMENTS = ("study", "search_space")
# Room for the boundaries and headers of that many parts.
_FRAMING_BYTES = 2**20
_FIX = "send it with `spectune submit`"


async def receive(request: Request, limit_bytes: int) -> Upload:
    """Raises TooLarge, InputError, or SpectuneError for the disk, and then leaves nothing behind."""
    kind, options = parse_options_header(request.headers.get("content-type"))
    if kind != b"multipart/form-data" or not options.get(b"boundary"):
        raise InputError(f"the request is not multipart/form-data; {_FIX}")
    stated = request.headers.get("content-length", "")
    if stated.isdecimal() and float(stated) > limit_bytes + _FRAMING_BYTES:
        raise _over_limit("the upload is", limit_bytes)
    # One thread, so that cleaning up after a cancellation waits for the write in progress.
    loop, thread = asyncio.get_running_loop(), ThreadPoolExecutor(1)
    parts = _Parts(Upload.incoming(), limit_bytes)
    try:
        parser, chunks = parts.parser(options[b"boundary"]), request.stream()
        while chunk := await asyncio.wait_for(anext(chunks, b""), IDLE_TIMEOUT_S):
            await loop.run_in_executor(thread, parts.feed, parser, chunk)
        await loop.run_in_executor(thread, parts.finish)
    except BaseException as error:
        await asyncio.shield(loop.run_in_executor(thread, parts.discard))
        if isinstance(error, ClientDisconnect | TimeoutError):
            raise InputError("the upload broke off; submit the study again") from None
        if isinstance(error, FormParserError):
            raise InputError(f"the request's multipart body is malformed; {_FIX}") from None
        raise
    finally:
        thread.shutdown(wait=False)
    return parts.upload


class _Parts:
    """Writes each part to a file as the parser finds it."""

    def __init__(self, upload: Upload, limit_bytes: int) -> None:
        self.upload, self._limit = upload, limit_bytes
        self._received = self._written = 0
        self._counts = Counter[str]()
        self._header, self._disposition = bytearray(), b""
        self._role, self._complete = "", False
        self._file: BinaryIO | None = None

    def parser(self, boundary: bytes) -> MultipartParser:
        return MultipartParser(
            boundary,
            {
                "on_header_field": self._add_to_header,
                "on_header_value": self._add_to_header,
                "on_header_end": self._end_header,
                "on_headers_finished": self._open,
                "on_part_data": self._write,
                "on_part_end": self._close,
                "on_end": self._end,
            },
        )

    def feed(self, parser: MultipartParser, chunk: bytes) -> None:
        self._received += len(chunk)
        if self._received > self._limit + _FRAMING_BYTES:
            raise _over_limit("the upload is", self._limit)
        with disk_faults():
            parser.write(chunk)

    def finish(self) -> None:
        if not self._complete:
            raise InputError("the upload broke off; submit the study again")
        if not self._counts["study"]:
            raise InputError(f"the request has no part named `study`; {_FIX}")
        try:
            with disk_faults():
                self._measure()
        except InputError as error:
            raise type(error)(self.upload.with_own_names(str(error))) from None

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            self._close()
        self.upload.remove()

    def _measure(self) -> None:
        room = self._limit
        for role in ROLES:
            for path in self.upload.files(role):
                size = unpacked_size(path, MAX_DOCUMENT_BYTES if role in _DOCUMENTS else room)
                if role in _DOCUMENTS and size > MAX_DOCUMENT_BYTES:
                    raise _large_document(role)
                if (room := room - size) < 0:
                    raise _over_limit(f"{path}: after decompression, the upload is", self._limit)

    def _add_to_header(self, data: bytes, start: int, end: int) -> None:
        self._header += data[start:end]

    def _end_header(self) -> None:
        if self._header.lower().startswith(name := b"content-disposition"):
            self._disposition = bytes(self._header[len(name) :])
        self._header.clear()

    def _open(self) -> None:
        options, self._disposition = parse_options_header(self._disposition)[1], b""
        role = self._role = options.get(b"name", b"").decode(errors="replace")
        if role not in ROLES:
            raise InputError(f"the request has a part of an unknown name; use one of: {', '.join(ROLES)}")
        if role in _DOCUMENTS and self._counts[role]:
            raise InputError(f"the request has two parts named `{role}`; send one")
        if self._counts.total() == MAX_FILES:
            raise TooLarge(f"the upload has over {MAX_FILES:,} files; join them with `spectune trace convert`")
        path = self.upload.new_file(role, self._counts[role], options.get(b"filename", b"").decode(errors="replace"))
        self._counts[role] += 1
        self._file = os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb")

    def _write(self, data: bytes, start: int, end: int) -> None:
        assert self._file is not None
        self._written += end - start
        if self._role in _DOCUMENTS and self._file.tell() + end - start > MAX_DOCUMENT_BYTES:
            raise _large_document(self._role)
        if self._written > self._limit:
            raise _over_limit("the upload is", self._limit)
        self._file.write(data[start:end])

    def _close(self) -> None:
        if self._file:
            self._file.close()

    def _end(self) -> None:
        self._complete = True


def _over_limit(subject: str, limit_bytes: int) -> TooLarge:
    fix = "send a part of the trace (`spectune trace convert` selects one), or ask the operator to raise it"
    return TooLarge(f"{subject} over this server's limit of {limit_bytes / 2**20:,.10g} MiB (`max_upload_mib`); {fix}")


def _large_document(role: str) -> TooLarge:
    return TooLarge(f"the `{role}` file is over the limit of 1 MiB; check that it is the right file")
