"""Read the text files that users bring, however their editor saved them."""

import codecs
import io
from collections.abc import Iterator
from pathlib import Path

from tuner.errors import InputError

MAX_LINE_CHARACTERS = 64 * 2**20


def read_lines(path: Path) -> Iterator[str]:
    """The lines of a UTF-8 or UTF-16 file, with any line ending and with or without a byte order mark."""
    try:
        with path.open("rb") as raw:
            encoding = _encoding(raw.peek(4)[:4], path)
            text = io.TextIOWrapper(raw, encoding=encoding, errors="surrogateescape")
            for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARACTERS), ""), start=1):
                if len(line) == MAX_LINE_CHARACTERS:
                    raise InputError(f"{path}, line {number}: the line is over 64 MiB; put one record on each line")
                if not line.isascii():
                    _require_decoded(line, f"{path}, line {number}")
                # Files that were joined carry a byte order mark in the middle.
                yield line.removeprefix("\ufeff")
    except UnicodeError:
        raise InputError(f"{path}: the file starts as UTF-16 but is cut or damaged; save it as UTF-8") from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}); check the path") from None


def _encoding(head: bytes, path: Path) -> str:
    if head.startswith(b"\x1f\x8b"):
        raise InputError(f"{path}: the file is gzip-compressed; unpack it first")
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if head[1::2] == b"\0\0":
        return "utf-16-le"
    return "utf-16-be" if head[::2] == b"\0\0" else "utf-8"


def _require_decoded(line: str, place: str) -> None:
    try:
        line.encode()
    except UnicodeEncodeError:
        raise InputError(f"{place}: the text is not UTF-8; save the file as UTF-8") from None
