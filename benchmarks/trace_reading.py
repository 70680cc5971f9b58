"""Speed and peak memory of `spectune trace inspect` on large traces, each also at a part of its size.

An argument scales the sizes: `python -m benchmarks.trace_reading 0.1` is a quick look, and judges no speed.
TMPDIR needs 3 GB.
"""

import functools
import itertools
import json
import random
import subprocess
import sys
import tempfile
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

from benchmarks.harness import ENVIRONMENT, verdict
from benchmarks.trace_memory import SESSIONS_AT_ONCE, TURNS, agent_rows
from tests.support import ROOT, SPECTUNE

GIGABYTE = 10**9
CSV_ROWS = 17_000_000
START = datetime(2026, 3, 1, tzinfo=UTC)
# Rows are drawn from this many, each time with a new arrival time.
DISTINCT = 5000
# A child's peak starts at its parent's size, so the command is the child of this small process.
PEAK = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=sys.stderr)"
)


def native_rows(draws, prompt_characters, answer_characters):
    """As capture writes them. The text is this project's source and manual, with their quotes and line ends."""
    text = "".join(path.read_text() for path in sorted([*ROOT.glob("docs/*.md"), *ROOT.glob("tuner/**/*.py")]))

    def piece(mean):
        start = draws.randrange(len(text))
        return text[start : start + 1 + int(draws.expovariate(1 / mean))]

    def row():
        system, prompt, answer = (
            piece(prompt_characters / 4),
            piece(prompt_characters * 3 / 4),
            piece(answer_characters),
        )
        messages = [{"role": "system", "content": system}, {"role": "user", "content": prompt}]
        return {
            "body": {"model": "m", "messages": messages, "temperature": draws.choice([0, 0.7]), "max_tokens": 512},
            "response": {"text": answer, "prompt_tokens": len(system + prompt) // 4, "output_tokens": len(answer) // 4},
            "session": f"{draws.getrandbits(64):x}",
            "tags": {"task": draws.choice(["chat", "code", "sql"])},
        }

    rests = [json.dumps(row())[1:] for _ in range(DISTINCT)]
    return lambda n: f'{{"time": "{(START + timedelta(seconds=n * 0.0357)).isoformat()}", {rests[n % DISTINCT]}\n'


def mooncake_rows(draws):
    def row():
        length, first = 1 + int(draws.expovariate(1 / 12_000)), draws.randrange(180_000)
        blocks = list(range(first, first - (-length // 512)))
        return {"input_length": length, "output_length": draws.randrange(1, 700), "hash_ids": blocks}

    rests = [json.dumps(row())[1:] for _ in range(DISTINCT)]
    return lambda n: f'{{"timestamp": {n * 294}, {rests[n % DISTINCT]}\n'


def azure_rows(draws):
    """28 a second, so that 17 million fill a week as in Azure's code trace of 2024."""
    rests = [f"+00:00,{draws.randrange(1, 7700)},{1 + int(draws.expovariate(1 / 25))}\n" for _ in range(DISTINCT)]
    second = functools.lru_cache(1)(lambda n: f"{START + timedelta(seconds=n):%Y-%m-%d %H:%M:%S}")
    return lambda n: f"{second(n // 28)}.{n % 28 * 35_000 + n % 997:06}{rests[n % DISTINCT]}"


def session_rows(draws, as_messages_log):
    """Turns of agents with about 30,000 tokens each: native rows, or a log of bodies for the Messages API."""

    def for_messages(message):
        if message["role"] == "tool":
            result = {"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": message["content"]}
            return {"role": "user", "content": [result]}
        blocks = [{"type": "text", "text": message["content"]}]
        for call in message.get("tool_calls", ()):
            name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
            blocks.append({"type": "tool_use", "id": call["id"], "name": name, "input": arguments})
        return {"role": message["role"], "content": blocks}

    def rest(row):
        if not as_messages_log:
            return {"body": row["body"], "response": row["response"]}
        system, *messages = row["body"]["messages"]
        functions = (tool["function"] for tool in row["body"]["tools"])
        tools = [
            {"name": f["name"], "description": f["description"], "input_schema": f["parameters"]} for f in functions
        ]
        return row["body"] | {
            "system": system["content"],
            "messages": list(map(for_messages, messages)),
            "tools": tools,
        }

    # The turns of one session, which all sessions repeat.
    turns = itertools.islice(agent_rows(draws), 0, TURNS * SESSIONS_AT_ONCE, SESSIONS_AT_ONCE)
    # The text is this project's, which names the mark of a cut prompt.
    rests = [json.dumps(rest(row))[1:].replace("litellm_truncated", "litellm-truncated") for row in turns]
    # The log names no sessions, so its turns have to be told from their messages.
    session = "" if as_messages_log else '"session": "s{}", '
    return lambda n: f'{{"time": {n / 2}, {session.format(n // TURNS)}{rests[n % TURNS]}\n'


def write(path, row, header, written, rows, size):
    """Goes on from `written` rows until there are so many rows, or so many bytes. Returns the number of rows."""
    with path.open("a" if written else "w") as file:
        file.write("" if written else header)
        while written < rows and file.tell() < size:
            end = min(rows, written + max(1, 2**20 // len(row(written))))
            file.write("".join(map(row, range(written, end))))
            written = end
    return written


def inspect(path, rows, *options):
    """The seconds and the peak resident megabytes of the whole command, with the file in the page cache."""
    start = time.perf_counter()
    command = [SPECTUNE, "trace", "inspect", str(path), "--json", *options]
    done = subprocess.run(
        [sys.executable, "-S", "-c", PEAK, *command], env=ENVIRONMENT, capture_output=True, check=True
    )
    figures = json.loads(done.stdout)
    assert (figures["rows"], figures["dropped"]) == (rows, {}), figures
    return time.perf_counter() - start, int(done.stderr.split()[-1]) * 1024 / 1e6


def agent_sessions(path, draws, scale):
    """Time must grow no faster than the file, and memory not at all. Both ratios come from this one run."""
    for name, as_messages_log in (("native", False), ("Messages log", True)):
        row, rows, results = session_rows(draws, as_messages_log), 0, []
        for size in (0.3 * GIGABYTE * scale, 3 * GIGABYTE * scale):
            rows = write(path, row, "", rows, GIGABYTE, size)
            results.append(inspect(path, rows))
            seconds, megabytes = results[-1]
            figures = f"{rows:,} rows in {seconds:.1f} s, {size / 1e6 / seconds:.0f} MB/s, peak {megabytes:.0f} MB"
            print(f"{size / 1e6:,.0f} MB of 30,000-token sessions, {name}: {figures}")
        time_ratio, memory_ratio = (large / small for small, large in zip(*results, strict=True))
        print(f"  ten times the size takes {time_ratio:.1f} times as long; target under 12: {verdict(time_ratio < 12)}")
        print(f"  and {memory_ratio:.2f} times the memory; target under 1.2: {verdict(memory_ratio < 1.2)}", flush=True)


def main(scale):
    draws = random.Random(0)
    cases = [
        ("native, 2 kB of text a row", native_rows(draws, 1500, 500), ""),
        ("native, 0.3 kB of text a row", native_rows(draws, 200, 100), ""),
        ("Mooncake", mooncake_rows(draws), ""),
        ("Azure CSV", azure_rows(draws), "TIMESTAMP,ContextTokens,GeneratedTokens\n"),
    ]

    def judged(target, met):
        return f"; target {target}: {verdict(met)}" if scale == 1 else ""

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace")
        for name, row, header in cases:
            times, rows = [], 0
            for share in (scale / 4, scale):
                limits = (int(CSV_ROWS * share), float("inf")) if header else (GIGABYTE, GIGABYTE * share)
                rows = write(path, row, header, rows, *limits)
                seconds, megabytes = inspect(path, rows)
                times.append(seconds)
            speed = path.stat().st_size / 1e6 / seconds
            target = judged("500 MB", megabytes <= 500) if header else judged("100 MB/s", speed >= 100)
            print(f"{name}: {rows:,} rows in {seconds:.1f} s, {speed:.0f} MB/s, peak {megabytes:.0f} MB{target}")
            growth = times[1] / times[0]
            print(f"  four times the size takes {growth:.1f} times as long{judged('under 5', growth < 5)}", flush=True)
            for options in (["--busiest", "600"], ["--sample", "10000"]) if header else ():
                seconds, megabytes = inspect(path, rows, *options)
                target = judged("500 MB", megabytes <= 500)
                print(f"  {' '.join(options)}: {seconds:.1f} s, peak {megabytes:.0f} MB{target}")
        agent_sessions(path, draws, scale)


if __name__ == "__main__":
    main(float(sys.argv[1]) if sys.argv[1:] else 1)
