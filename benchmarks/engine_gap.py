"""spectune's own time between one engine's end and the next one's start."""

import itertools
import os
import select
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.harness import verdict
from tests.contract.server import SIMULATOR
from tests.postgres import Postgres
from tests.support import Workspace, ngram, rows

# The shell writes to a pipe before it becomes the simulator, so that Python's start counts as the engine's.
ANNOUNCED = ["sh", "-c", 'case " $* " in *" serve "*) echo $$ > starts;; esac; exec "$@"', "sh", *SIMULATOR]
DEPTHS = {"num_speculative_tokens": {"min": 1, "max": 8}}
SPACE = [ngram(1) | DEPTHS, *({"method": "draft_model", "model": f"org/{name}"} | DEPTHS for name in "ab")]
LOADS = [{"name": "low", "concurrency": 8, "requests": 32}, {"name": "high", "concurrency": 32, "requests": 256}]


def gaps_s(folder, strategy, database):
    workspace = Workspace(folder)
    workspace.trace(rows(1000))
    keys = {"search_space": SPACE, "loads": LOADS, "strategy": strategy, "budget": {"starts": 12}}
    study = workspace.study(sim={"output_tokens": 64}, engine={"command": ANNOUNCED}, **keys)
    os.mkfifo(folder / "starts")
    lives = []
    with (
        (folder / "starts").open("r+b", buffering=0) as pipe,
        workspace.started("run", study, *(["--db", database] if database else [])) as run,
    ):
        while run.poll() is None:
            if select.select([pipe], [], [], 1)[0]:
                started, engine = time.perf_counter(), os.pidfd_open(int(pipe.readline()))
                select.select([engine], [], [])
                lives.append((started, time.perf_counter()))
                os.close(engine)
        assert run.returncode == 0, (folder / "background.log").read_text()
    return [following[0] - earlier[1] for earlier, following in itertools.pairwise(lives)]


def main():
    with Postgres() as postgres:
        for strategy, store in (("grid", "SQLite"), ("tpe", "SQLite"), ("guided", "SQLite"), ("guided", "PostgreSQL")):
            with tempfile.TemporaryDirectory() as folder:
                gaps = gaps_s(Path(folder), strategy, postgres.database() if store == "PostgreSQL" else None)
            figures = f"median {statistics.median(gaps):.2f} s, longest {max(gaps):.2f} s of {len(gaps)}"
            print(f"{strategy} on {store}: {figures} (under 1: {verdict(max(gaps) < 1)})", flush=True)


if __name__ == "__main__":
    main()
