"""Show progress on stderr: one line that updates in a terminal, and occasional lines in a log."""

import shutil
import sys
import time

from tuner.cli.output import plain, say
from tuner.report.leaderboard import progress_text, trial_heading
from tuner.study.results import Progress, Trial

_LOG_EVERY_S = 15


class StatusLine:
    def __init__(self) -> None:
        self._stage: object = None
        self._logged = 0.0

    def show(self, text: str, stage: object = "") -> None:
        if sys.stderr.isatty():
            # A line that wrapped could not be overwritten, and its end matters most.
            width = max(20, shutil.get_terminal_size().columns - 1)
            text = plain(text if len(text) <= width else f"{text[:12]}...{text[15 - width :]}")
            print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)
        elif stage != self._stage or time.monotonic() - self._logged >= _LOG_EVERY_S:
            self._stage, self._logged = stage, time.monotonic()
            say(text)

    def clear(self) -> None:
        if sys.stderr.isatty():
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)


class StudyProgress(StatusLine):
    def say(self, message: str) -> None:
        self.clear()
        say(message)

    def progress(self, progress: Progress) -> None:
        self.show(progress_text(progress), stage=(progress.trial, progress.phase))

    def finished(self, trial: Trial) -> None:
        self.say(f"{trial_heading(trial)} ({trial.duration_s:.0f} s)")
