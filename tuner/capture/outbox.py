"""The pipe to the writer process. What it can take goes in at once, where a SIGKILL of this process cannot lose it."""

import fcntl
import os
import pickle
import queue
import select
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import IO

from tuner.capture.exchange import Exchange

_PIPE_BYTES = 2**20


class Outbox:
    def __init__(self, pipe: IO[bytes], release: Callable[[int], object]) -> None:
        """`release` gets the size of each exchange that has left memory."""
        self._pipe, self._release = pipe, release
        self._waiting: queue.SimpleQueue[tuple[Exchange | memoryview, int] | None] = queue.SimpleQueue()
        self._backlog, self._lock = 0, threading.Lock()
        os.set_blocking(pipe.fileno(), False)
        with suppress(AttributeError, OSError):
            fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)

    def put(self, exchange: Exchange, size: int) -> None:
        """Never blocks. A large exchange, and all behind a full pipe, is left to `drain`."""
        with self._lock:
            rest: Exchange | memoryview = exchange
            if not self._backlog and size <= _PIPE_BYTES:
                rest = self._write(memoryview(pickle.dumps(exchange)))
            if left := not isinstance(rest, memoryview) or len(rest) > 0:
                self._backlog += 1
                self._waiting.put((rest, size))
        if not left:
            self._release(size)

    def close(self) -> None:
        self._waiting.put(None)

    def drain(self) -> None:
        """For a thread of its own, until `close`."""
        poll = select.poll()
        poll.register(self._pipe, select.POLLOUT)
        while item := self._waiting.get():
            rest = item[0] if isinstance(item[0], memoryview) else memoryview(pickle.dumps(item[0]))
            while rest := self._write(rest):
                poll.poll()
            with self._lock:
                self._backlog -= 1
            self._release(item[1])
            del item, rest
        with suppress(OSError):
            self._pipe.close()

    def _write(self, data: memoryview) -> memoryview:
        """Returns what did not fit."""
        try:
            return data[os.write(self._pipe.fileno(), data) :]
        except BlockingIOError:
            return data
        except (OSError, ValueError):
            # The writer is gone, which the recorder reports.
            return data[:0]
