"""Who is running a study, and whether they still are."""

import json
import socket
import time

import psutil

HEARTBEAT_S = 2.0
_STALE_S = 10.0


def this_process() -> str:
    process = psutil.Process()
    return json.dumps({"host": socket.gethostname(), "pid": process.pid, "since": process.create_time()})


def live_holder(holder: str | None, heartbeat: float | None) -> str | None:
    """The holder in words, if it is alive. On its own machine that is known; elsewhere its heartbeat tells."""
    if holder is None:
        return None
    who = json.loads(holder)
    alive = time.time() - (heartbeat or 0) < _STALE_S
    if who["host"] == socket.gethostname():
        try:
            process = psutil.Process(who["pid"])
            alive = abs(process.create_time() - who["since"]) < 2 and process.status() != psutil.STATUS_ZOMBIE
        except psutil.Error:
            alive = False
    return f"process {who['pid']} on {who['host']}" if alive else None
