"""Request bodies, kept on disk so that a trace's size does not become memory."""

import os
import tempfile
import weakref

from tuner.errors import SpectuneError

Span = tuple[int, int]


class Spool:
    """An append-only file without a name: private to its owner, and gone when the process ends."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (lives as long as the spool)
        self._size = 0
        weakref.finalize(self, self._file.close)

    def append(self, body: bytes) -> Span:
        offset = self._size
        try:
            self._size += self._file.write(body)
        except OSError as error:
            where = f"{tempfile.gettempdir()} cannot hold the trace's text ({error.strerror})"
            raise SpectuneError(f"{where}; set TMPDIR to a folder with more room") from None
        return offset, len(body)

    def fileno(self) -> int:
        self._file.flush()
        return self._file.fileno()

    def read(self, span: Span) -> bytes:
        return read_span(self.fileno(), span)


def read_span(descriptor: int, span: Span) -> bytes:
    return os.pread(descriptor, span[1], span[0])
