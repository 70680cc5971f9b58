"""One grid on one stand-in GPU, and on eight. The engines spend most of a trial asleep, as if loading weights."""

import tempfile
import time
from pathlib import Path

from benchmarks.harness import verdict
from tests.clusters import Cluster
from tests.support import UNBEATABLE, Workspace, ngram

SPACE = [ngram({"min": 1, "max": 8}) | {"prompt_lookup_min": 2, "prompt_lookup_max": list(range(2, 10))}]
CANDIDATES = 64
START_S = 15


def seconds(slots):
    """Of the whole `spectune run`, and of the part after the baseline, which runs alone."""
    with tempfile.TemporaryDirectory() as folder, Cluster() as cluster:
        cluster.add(slots)
        workspace = Workspace(Path(folder))
        workspace.env |= cluster.env
        keys = {"search_space": SPACE, "objective": UNBEATABLE, "budget": {"starts": CANDIDATES + 3}}
        study = workspace.study(sim={"start_s": START_S}, engine={"gpus": 1}, **keys)
        started, searching = time.monotonic(), None
        with workspace.started("run", study) as run:
            while run.poll() is None:
                time.sleep(0.1)
                if not searching and "baseline: feasible" in (workspace.folder / "background.log").read_text():
                    searching = time.monotonic()
            ended = time.monotonic()
        assert [trial["state"] for trial in workspace.json("trials", "s")] == ["complete"] * (CANDIDATES + 1)
    print(f"{slots} at once: {ended - started:.0f} s, {ended - searching:.0f} s after the baseline", flush=True)
    return ended - started, ended - searching


def main():
    eight, one = seconds(8), seconds(1)
    whole, search = (alone / together for alone, together in zip(one, eight, strict=True))
    print(f"the whole study: {whole:.2f}x (7: {verdict(whole >= 7)}); after the baseline: {search:.2f}x")


if __name__ == "__main__":
    main()
