"""A real PostgreSQL server on loopback, in a temporary folder."""

import itertools
import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import psycopg

from tests.contract.server import eventually, free_port
from tests.support import program

PASSWORD = "elephant-5678"


class Postgres(ExitStack):
    def __init__(self):
        super().__init__()
        # Debian keeps the server's programs off PATH.
        debians = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
        self._programs = Path(debians[-1] if debians else program("initdb")).parent
        self._folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="postgres-", dir="/tmp")))
        self._port, self._numbers = free_port(), itertools.count()
        # It refuses to run as root.
        self._as = {"user": "nobody", "cwd": self._folder} if os.geteuid() == 0 else {}
        if self._as:
            shutil.chown(self._folder, "nobody")
        (self._folder / "password").write_text(PASSWORD)
        options = ["--username=spectune", f"--pwfile={self._folder / 'password'}", "--auth=scram-sha-256"]
        options += ["--encoding=UTF8", "--no-locale", "--no-sync"]
        command = [self._programs / "initdb", self._folder / "data", *options]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, **self._as)
        self.start()
        self.callback(self.crash)

    def start(self):
        command = [self._programs / "postgres", "-D", self._folder / "data", "-p", str(self._port)]
        # Not UTC, as a team's server may well be.
        command += ["-h", "127.0.0.1", "-k", "", "-c", "timezone=Asia/Kolkata"]
        self._process = subprocess.Popen(command, stderr=subprocess.DEVNULL, start_new_session=True, **self._as)
        eventually(self._answers, timeout_s=60)

    def crash(self):
        """An immediate shutdown: no checkpoint, and every connection is cut."""
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait()

    def database(self):
        """The URL of a new, empty one."""
        name = f"test{next(self._numbers)}"
        with psycopg.connect(self._url("postgres"), autocommit=True) as connection:
            connection.execute(f"create database {name}")
        return self._url(name)

    def _url(self, name):
        return f"postgresql://spectune:{PASSWORD}@127.0.0.1:{self._port}/{name}"

    def _answers(self):
        assert self._process.poll() is None, "PostgreSQL did not start"
        try:
            psycopg.connect(self._url("postgres")).close()
        except psycopg.OperationalError:
            return False
        return True
