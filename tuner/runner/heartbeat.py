"""Keep a study's lease from a thread of its own, whatever its loop is waiting for."""

import threading

import sqlalchemy as sa

from tuner.store.lease import HEARTBEAT_S
from tuner.store.writer import LeaseLost, StudyWriter
from tuner.study.results import Progress


class Heartbeat:
    """Sets `stop` when the study is cancelled, or taken over."""

    def __init__(self, writer: StudyWriter, stop: threading.Event) -> None:
        self._writer, self._stop = writer, stop
        self.cancelled = False
        self.lost: LeaseLost | None = None
        self._news: tuple[Progress | None, dict[int, str]] = None, {}
        self._ended, self._due = False, threading.Event()
        threading.Thread(target=self._beat, name="heartbeat", daemon=True).start()

    def show(self, progress: Progress, logs: dict[int, str]) -> None:
        before, self._news = self._news[0], (progress, logs)
        if before is None or before.trial != progress.trial:
            self._due.set()

    def end(self) -> None:
        self._ended = True
        self._due.set()

    def _beat(self) -> None:
        written: dict[int, str] = {}
        while not self._ended:
            self._due.clear()
            progress, logs = self._news
            try:
                changed = {number: log for number, log in logs.items() if log != written.get(number, "")}
                self.cancelled |= self._writer.heartbeat(progress, changed)
                written = logs
            except LeaseLost as error:
                self.lost = error
            except sa.exc.SQLAlchemyError:
                # The loop reports an outage, once it has a result to write.
                pass
            if (self.cancelled or self.lost) and not self._ended:
                self._stop.set()
            self._due.wait(HEARTBEAT_S)
