"""Peak memory of `spectune replay` for 100,000 requests, with short and with ten times longer text."""

import json
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.harness import ENVIRONMENT, metronome, replay_command, verdict, write_trace

REQUESTS = 100_000


def peak_megabytes(words, tokens):
    """The summed resident memory of the command and its senders."""
    with tempfile.TemporaryDirectory() as name, metronome(1, 0.01, "staggered") as url, tempfile.TemporaryFile() as out:
        trace = write_trace(Path(name), (f"Request {n}. " + "word " * words for n in range(REQUESTS)), tokens)
        command = replay_command(trace, url, "--concurrency", 64)
        process, peak = psutil.Popen(command, env=ENVIRONMENT, stdout=out, stderr=subprocess.DEVNULL), 0
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(each.memory_info().rss for each in [process, *process.children(recursive=True)]))
            time.sleep(0.05)
        out.seek(0)
        assert json.load(out)["output_tokens"] == REQUESTS * tokens
    return peak / 1e6


def main():
    short, long = peak_megabytes(words=80, tokens=15), peak_megabytes(words=800, tokens=150)
    print(f"15-token answers to 0.4 kB prompts: {short:.0f} MB; 150-token answers to 4 kB prompts: {long:.0f} MB")
    print(f"ratio {long / short:.2f} for ten times the text; target under 300 MB: {verdict(max(short, long) < 300)}")


if __name__ == "__main__":
    main()
