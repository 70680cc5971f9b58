"""What on a cluster can slow a search trial and not its baseline."""

from tuner.study.results import Trial
from tuner.study.wording import counted

# Keys of `Trial.server`.
HOST = "host"
NEIGHBOURS = "neighbours"


def handicap(trial: Trial, baseline: Trial | None) -> str | None:
    if trial.role != "search" or baseline is None:
        return None
    if neighbours := trial.server.get(NEIGHBOURS):
        return f"shared its node with {counted(neighbours, 'other trial')}, where the baseline ran alone"
    return "ran on another host than the baseline" if trial.server.get(HOST) != baseline.server.get(HOST) else None
