"""The latency that capture adds with 200 open streams: `capture_latency [SECONDS_PER_ROUND]`.

The server stamps each chunk as it writes it, and the client as it reads it, on the same clock. A request's latency is
from its sending, connecting included, to the head of its response. Rounds with and without capture alternate, and the
added latency is the difference between the same percentile of the two. Every request is recorded, with all masks on.
"""

import asyncio
import gc
import json
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy
import uvloop

from benchmarks.harness import ENVIRONMENT, verdict
from tests.contract.server import eventually, free_port
from tests.support import ROOT, SPECTUNE
from tuner.engine.api import Api

STREAMS, STEP_S, ROUNDS, WARM_UP_S = 200, 0.025, 3, 1.0
MASKS = "email,phone,key"
STAMP = re.compile(rb'"stamp":(\d+)')
EXAMPLES = [json.loads(line)["body"] for line in (ROOT / "traces" / "code_and_json.jsonl").read_text().splitlines()]
CASES = {
    "proxy, staggered": ("proxy", "staggered", True),
    "proxy, staggered, a new connection for each request": ("proxy", "staggered", False),
    "proxy, lockstep": ("proxy", "lockstep", True),
    "middleware, staggered": ("middleware", "staggered", True),
}


class Client(asyncio.Protocol):
    def __init__(self, samples):
        self.samples = samples

    def ask(self, transport, request, since):
        self.since, self.ended = since, asyncio.get_running_loop().create_future()
        transport.write(request)
        return self.ended

    def data_received(self, data):
        now = time.monotonic_ns()
        if self.since:
            self.samples["request"].append((now, now - self.since))
            self.since = None
        self.samples["chunk"] += [(now, now - int(stamp)) for stamp in STAMP.findall(data)]
        if data.endswith(b"0\r\n\r\n"):
            self.ended.set_result(None)


async def one_round(port, seconds, keep_alive):
    """The latencies in ms while all streams were open, and the number of requests."""
    loop, samples = asyncio.get_running_loop(), {"chunk": [], "request": []}
    start = time.monotonic_ns() + WARM_UP_S * 1e9
    end = start + seconds * 1e9

    async def stream(dice):
        await asyncio.sleep(dice.random() * WARM_UP_S * 0.9)
        transport = None
        while time.monotonic_ns() < end:
            tokens = min(dice.randint(32, 96), 2 + int((end - time.monotonic_ns()) / 1e9 / STEP_S))
            body = json.dumps(dice.choice(EXAMPLES) | {"max_tokens": tokens, "stream": True}).encode()
            request = b"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n" % len(body)
            since = time.monotonic_ns()
            if not transport:
                transport, client = await loop.create_connection(lambda: Client(samples), "127.0.0.1", port)
            await client.ask(transport, request + body, since)
            if not keep_alive:
                transport = transport.close()
        if transport:
            transport.close()

    await asyncio.gather(*(stream(random.Random(number)) for number in range(STREAMS)))
    kept = {kind: [took / 1e6 for at, took in each if start <= at < end] for kind, each in samples.items()}
    return kept, len(samples["request"])


@contextmanager
def running(command, **env):
    port = free_port()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*map(str, command), "--port", str(port)], env=ENVIRONMENT | env, **quiet) as process:
        try:
            eventually(lambda: Api(f"http://127.0.0.1:{port}").get("/health"))
            yield port
        finally:
            process.send_signal(signal.SIGTERM)


def measure(through, mode, keep_alive, seconds, out):
    server = [sys.executable, "-m", "benchmarks.stamping_server", STEP_S, mode]
    with ExitStack() as stack:
        if through == "proxy":
            direct = stack.enter_context(running([*server, "bare"]))
            options = ["--upstream", f"127.0.0.1:{direct}", "--out", out, "--mask", MASKS]
            captured = stack.enter_context(running([SPECTUNE, "trace", "capture", *options]))
        else:
            direct = stack.enter_context(running([*server, "asgi"]))
            settings = {"SPECTUNE_CAPTURE_OUT": str(out), "SPECTUNE_CAPTURE_MASK": MASKS}
            captured = stack.enter_context(running([*server, "asgi"], **settings))
        latencies, sent = {port: {"chunk": [], "request": []} for port in (direct, captured)}, 0
        for port in (direct, captured) * ROUNDS:
            kept, count = uvloop.run(one_round(port, seconds, keep_alive))
            sent += count * (port == captured)
            for kind, each in kept.items():
                latencies[port][kind] += each
    rows = [json.loads(line) for line in out.read_text().splitlines()]
    assert len(rows) == sent
    assert all(row["response"]["text"] == " word" * row["body"]["max_tokens"] for row in rows)
    return latencies[direct], latencies[captured]


def main():
    seconds = float(sys.argv[1]) if sys.argv[1:] else 5
    gc.disable()
    print(f"{STREAMS} streams, a chunk every {STEP_S * 1000:g} ms on each, {os.cpu_count()} cores for all processes")
    for name, case in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            direct, captured = measure(*case, seconds, Path(folder) / "trace.jsonl")
        for kind in direct:
            before = numpy.percentile(direct[kind], (50, 99))
            median, p99 = numpy.percentile(captured[kind], (50, 99)) - before
            print(
                f"{name}, {len(captured[kind]):,} {kind}s: median {median:+.2f} ms on {before[0]:.2f} "
                f"(under 1: {verdict(median < 1)}); p99 {p99:+.2f} ms on {before[1]:.2f} (under 5: {verdict(p99 < 5)})",
                flush=True,
            )


if __name__ == "__main__":
    main()
