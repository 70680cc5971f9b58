"""The `engine` section of the demo's study, for each kind of machine."""

import os
import sys
from pathlib import Path
from typing import Any


def gpu_engine(vllm: Path) -> dict[str, Any]:
    return {"command": [str(vllm)], "args": ["--max-model-len", "2048"], "env": {}, "gpus": 1}


def cpu_engine(vllm: Path) -> dict[str, Any]:
    env = {
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": str(_cores()),
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_HOST_IP": "127.0.0.1",
    }
    openmp = vllm.resolve().parent.parent / "lib" / "libiomp5.so"
    if openmp.exists():
        env["LD_PRELOAD"] = str(openmp)
    # bfloat16 is emulated, and much slower, on processors without AVX-512.
    args = ["--dtype", "float32", "--enforce-eager", "--max-model-len", "2048", "--kv-cache-memory-bytes", "1G"]
    return {"command": [str(vllm)], "args": args, "env": env, "gpus": 0}


def simulated_engine() -> dict[str, Any]:
    return {"command": [sys.executable, "-m", "tuner.sim"], "args": [], "env": {}, "gpus": 0}


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
