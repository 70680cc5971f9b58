"""Runs the scheduler's steps in real time and hands their tokens to the requests."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tuner.sim.scheduler import Scheduler, Sequence

# After a longer pause, such as a suspended process, the lost time is written off rather than made up in a burst.
_MAX_CATCH_UP_S = 0.1


class Progress(NamedTuple):
    choice: int
    generated: int


class Engine:
    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self._listeners: dict[Sequence, tuple[int, asyncio.Queue[Progress]]] = {}
        self._arrival = asyncio.Event()

    @contextmanager
    def generate(self, sequences: list[Sequence]) -> Iterator[asyncio.Queue[Progress]]:
        """Report each step of the sequences; leaving the block aborts those that are unfinished."""
        progress: asyncio.Queue[Progress] = asyncio.Queue()
        for choice, sequence in enumerate(sequences):
            self._listeners[sequence] = choice, progress
            self.scheduler.add(sequence, time.monotonic())
        self._arrival.set()
        try:
            yield progress
        finally:
            for sequence in sequences:
                del self._listeners[sequence]
                if not sequence.finished:
                    self.scheduler.abort(sequence, time.monotonic())

    async def run(self) -> None:
        # A step starts at the last one's deadline, not when its sleep returned, so late wake-ups do not add up.
        clock = 0.0
        while True:
            while not self.scheduler.running:
                self._arrival.clear()
                await self._arrival.wait()
            clock = self.scheduler.next_start(max(clock, time.monotonic() - _MAX_CATCH_UP_S))
            step = self.scheduler.schedule(clock)
            clock += step.seconds
            await asyncio.sleep(max(0, clock - time.monotonic()))
            for sequence in self.scheduler.complete(step, clock):
                choice, progress = self._listeners[sequence]
                progress.put_nowait(Progress(choice, sequence.generated))
