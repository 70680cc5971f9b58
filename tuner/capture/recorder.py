"""Hand exchanges to the writer process, within the limits on count, time and memory.

Nothing that the event loop calls here blocks or parses. A thread would not do as the writer: a regular expression
holds the GIL for as long as it runs.
"""

import os
import pickle
import queue
import subprocess
import sys
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, cast

from tuner.capture import trace_file
from tuner.capture.exchange import SKIPPED, Exchange, send
from tuner.capture.outbox import Outbox
from tuner.capture.settings import Settings
from tuner.errors import SpectuneError

MAX_HELD_BYTES = 256 * 2**20
_WRITER = "import sys; sys.path.append(sys.argv[1]); from tuner.capture.writer import main; main(int(sys.argv[2]))"
_PATIENCE_S = 5


@dataclass(frozen=True)
class Summary:
    out: str
    recorded: int
    failed: int
    skipped: dict[str, int]
    stopped: str | None

    def sentence(self) -> str:
        failed = f", {self.failed} of them failed" if self.failed else ""
        skipped = ", ".join(f"{count} {reason}" for reason, count in self.skipped.items())
        recorded = f"Recorded {self.recorded} request{'s' * (self.recorded != 1)} in {self.out}{failed}."
        return f"{recorded} Skipped: {skipped}." if skipped else recorded


class Recorder:
    def __init__(self, settings: Settings, say: Callable[[str], None]) -> None:
        self.settings = settings
        self.stopped: str | None = None
        self.fault = False
        self._say, self._said = say, set[str]()
        self._outcomes: Counter[str] = Counter()
        self._held = self._pending = self._rows = 0
        self._lock = threading.RLock()
        self._notes: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._writer = self._start_writer()
        self._outbox = Outbox(cast(IO[bytes], self._writer.stdin), lambda size: self.hold(-size))
        jobs = (self._outbox.drain, self._listen, self._tell)
        self._threads = [threading.Thread(target=job, daemon=True) for job in jobs]
        self._timer = threading.Timer(
            min(settings.duration_s or threading.TIMEOUT_MAX, threading.TIMEOUT_MAX / 2),
            self._stop,
            ["the time limit is reached"],
        )
        self._timer.daemon = True
        for thread in (*self._threads, self._timer):
            thread.start()
        self._stop_if_full()

    def hold(self, size: int) -> bool:
        """Take memory from the budget, or give it back with a negative size."""
        with self._lock:
            if fits := self._held + size <= MAX_HELD_BYTES:
                self._held += size
        return fits

    def admit(self) -> bool:
        """Reserve a row on arrival. To count requests as they end would favour the short ones."""
        with self._lock:
            if room := not self.settings.requests or self._rows + self._pending < self.settings.requests:
                self._pending += 1
        return room

    def submit(self, exchange: Exchange, held: int) -> None:
        self._outbox.put(exchange, held)

    def count(self, outcome: str, *, admitted: bool = False) -> None:
        with self._lock:
            self._outcomes[outcome] += 1
            self._pending -= admitted
        if outcome in SKIPPED and outcome not in ("not_sampled", "stopped"):
            self.note(f"A request was passed on but not recorded: {SKIPPED[outcome]}.")

    def note(self, message: str) -> None:
        """Say something once, from another thread: the log may be as slow as the disk."""
        if message not in self._said:
            self._said.add(message)
            self._notes.put(message)

    def close(self) -> Summary:
        """Wait for the writer for as long as it makes progress."""
        _, listener, teller = self._threads
        self._timer.cancel()
        self._outbox.close()
        pending = None
        while listener.is_alive() and pending != (pending := self._pending):
            listener.join(_PATIENCE_S)
        if listener.is_alive():
            self._stop(f"nothing could be written for {_PATIENCE_S} s", fault=True)
            self._writer.kill()
        self._notes.put(None)
        teller.join(1)
        with self._lock:
            outcomes = self._outcomes + Counter(stopped=self._pending)
        return Summary(
            out=str(self.settings.out),
            recorded=outcomes["answered"] + outcomes["failed"],
            failed=outcomes["failed"],
            skipped={reason: outcomes[reason] for reason in SKIPPED if outcomes[reason]},
            stopped=self.stopped,
        )

    def _start_writer(self) -> subprocess.Popen[bytes]:
        descriptor = trace_file.open_private(self.settings.out)
        try:
            if os.fstat(descriptor).st_size:
                self.note(f"{self.settings.out} holds an earlier capture; new requests are added to it.")
            secret = self.settings.secret or trace_file.secret_beside(self.settings.out, descriptor)
            # In a process group of its own it outlives a signal to ours, and writes what it has been given.
            writer = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _WRITER, str(Path(__file__).parents[2]), str(descriptor)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                pass_fds=[descriptor],
                process_group=0,
            )
            send(cast(IO[bytes], writer.stdin), (self.settings, secret))
            self._rows = pickle.load(cast(IO[bytes], writer.stdout))
        except (OSError, EOFError) as error:
            raise SpectuneError(f"the process that writes the trace did not start ({error})") from None
        finally:
            os.close(descriptor)
        return writer

    def _listen(self) -> None:
        with cast(IO[bytes], self._writer.stdout) as pipe, suppress(EOFError, pickle.UnpicklingError):
            while True:
                outcome, rows, fault = pickle.load(pipe)
                with self._lock:
                    self._rows = rows
                    self.count(outcome, admitted=True)
                if fault:
                    self._stop(fault, fault=True)
                self._stop_if_full()
        if status := self._writer.wait():
            self._stop(f"the process that writes the trace ended with status {status}", fault=True)

    def _tell(self) -> None:
        while message := self._notes.get():
            with suppress(OSError, ValueError):
                self._say(message)

    def _stop_if_full(self) -> None:
        if self.settings.requests and self._rows >= self.settings.requests:
            self._stop(f"the file has reached its limit of {self.settings.requests} requests")

    def _stop(self, reason: str, *, fault: bool = False) -> None:
        with self._lock:
            if not self.stopped or (fault and not self.fault):
                self.stopped, self.fault = reason, fault
                self.note(f"Recording stopped: {reason}. Traffic is not affected.")
