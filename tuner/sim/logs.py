"""Output in the shape of vLLM's log, and the `request_log` that tests read."""

import json
import os
import sys
import time
from pathlib import Path

_RECORDED_VARIABLES = (
    "HOME",
    "CUDA_VISIBLE_DEVICES",
    "OMP_NUM_THREADS",
    "VLLM_NO_USAGE_STATS",
    "DO_NOT_TRACK",
    "HF_HUB_DISABLE_TELEMETRY",
)


def log(level: str, message: str, *, core_pid: int | None = None) -> None:
    process = f"EngineCore pid={core_pid}" if core_pid else f"APIServer pid={os.getpid()}"
    prefix = f"({process}) {level} {time.strftime('%m-%d %H:%M:%S')} [simulator.py:1]"
    print("\n".join(f"{prefix} {line}" for line in message.split("\n")), flush=True)


def traceback(error: str) -> str:
    return (
        f'Traceback (most recent call last):\n  File "vllm/simulator.py", line 1, in run_server\n    start()\n{error}'
    )


def record_start(path: str | None, child_pid: int) -> None:
    env = {name: os.environ.get(name) for name in _RECORDED_VARIABLES}
    _record(path, "start", child_pid=child_pid, argv=sys.argv[1:], nice=os.nice(0), env=env)


def record_request(path: str | None, route: str, body: object) -> None:
    _record(path, "request", route=route, body=body)


def _record(path: str | None, event: str, **fields: object) -> None:
    if path:
        line = json.dumps({"event": event, "pid": os.getpid(), "time": time.time(), **fields})
        # One unbuffered append for each line, so that several servers can share the file.
        with Path(path).open("ab", buffering=0) as file:
            file.write(f"{line}\n".encode())
