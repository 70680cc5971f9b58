"""Follow the HTTP/1 messages in one direction of a connection, without ever refusing one.

A parser that rebuilds messages would alter them, and reject some that the server accepts. This one only finds where
they begin and end. At the first thing that it does not understand it stops looking, and the bytes pass all the same.
"""

import re
from enum import Enum, auto
from typing import Protocol

from tuner.capture.exchange import Headers, header

_MAX_HEAD_BYTES = 2**17
_HEAD_END = re.compile(rb"\n\r?\n")
_HOST = re.compile(rb"(?i)(?<=\nhost:)[^\r\n]*")


class Body(Enum):
    NONE = auto()
    IF_DECLARED = auto()
    UNTIL_CLOSE = auto()
    """Unless the headers declare a length or chunks."""


class Watcher(Protocol):
    def head(self, start_line: bytes, headers: Headers) -> Body:
        """Raises ValueError if what follows is not HTTP."""

    def body(self, piece: bytes) -> None: ...

    def end(self) -> None: ...


# What comes next. Plain integers, since they are compared for every token.
_HEAD, _LENGTH, _CHUNK_SIZE, _CHUNK, _TRAILER, _REST, _UNKNOWN = range(7)


class Framing:
    def __init__(self, watcher: Watcher, host: bytes | None = None) -> None:
        self._watcher, self._host = watcher, host
        self._state, self._left, self._held = _HEAD, 0, b""

    @property
    def between_messages(self) -> bool:
        return self._state == _HEAD and not self._held

    def give_up(self) -> None:
        self._state = _UNKNOWN

    def feed(self, data: bytes) -> bytes:
        """Returns what can be passed on: all but an unfinished head or line, with `host` in each Host header."""
        # Nearly every read of a stream is exactly one chunk.
        if self._state == _CHUNK_SIZE and not self._held:
            size, _, rest = data.partition(b"\r\n")
            if len(rest) > 2 and size == b"%x" % (len(rest) - 2) and rest.endswith(b"\r\n"):
                self._watcher.body(rest[:-2])
                return data
        data, self._held, at = self._held + data, b"", 0
        try:
            while at < len(data) and (state := self._state) != _UNKNOWN:
                if state in (_CHUNK, _LENGTH, _REST):
                    at = self._body(data, at)
                elif state == _HEAD and data[at] in b"\r\n":
                    at += 1
                elif state == _HEAD and (found := _HEAD_END.search(data, at)):
                    head = data[at : found.end()]
                    self._head(head)
                    if host := self._host:
                        head = _HOST.sub(b" " + host, head, count=1)
                        data = data[:at] + head + data[found.end() :]
                    at += len(head)
                elif state != _HEAD and (end := data.find(b"\n", at)) >= 0:
                    self._line(data[at:end].strip())
                    at = end + 1
                elif len(data) - at > _MAX_HEAD_BYTES or (state == _HEAD and not data[at : at + 1].isalpha()):
                    raise ValueError
                else:
                    data, self._held = data[:at], data[at:]
        except ValueError:
            self.give_up()
        return data

    def close(self) -> None:
        if self._state == _REST:
            self._end()

    def _head(self, head: bytes) -> None:
        start_line, *lines = head.rstrip().splitlines()
        fields = (line.partition(b":") for line in lines)
        headers = [(name.lower(), value.strip()) for name, _, value in fields]
        body = self._watcher.head(start_line, headers)
        if body is Body.NONE:
            self._end()
        elif any(name == b"transfer-encoding" and b"chunked" in value.lower() for name, value in headers):
            self._state = _CHUNK_SIZE
        elif length := header(headers, b"content-length"):
            self._state, self._left = _LENGTH, _size(length, 10)
            if not self._left:
                self._end()
        elif body is Body.UNTIL_CLOSE:
            self._state, self._left = _REST, 2**63
        else:
            self._end()

    def _line(self, line: bytes) -> None:
        if self._state == _TRAILER:
            if not line:
                self._end()
        # The empty line is the one that closes the chunk before.
        elif line:
            self._left = _size(line.partition(b";")[0], 16)
            self._state = _CHUNK if self._left else _TRAILER

    def _body(self, data: bytes, at: int) -> int:
        piece = data[at : at + self._left]
        self._watcher.body(piece)
        self._left -= len(piece)
        if not self._left:
            if self._state == _CHUNK:
                self._state = _CHUNK_SIZE
            else:
                self._end()
        return at + len(piece)

    def _end(self) -> None:
        self._state = _HEAD
        self._watcher.end()


def _size(text: bytes, base: int) -> int:
    if (size := int(text, base)) < 0:
        raise ValueError
    return size
