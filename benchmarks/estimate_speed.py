"""How long `spectune estimate` takes for 10,000 requests, with its default depths and windows.

The text is the source of Python's standard library. Lengths are log-normal, with means near 1,200 prompt tokens and
250 output tokens. An answer mixes passages of its prompt, of other answers' stock phrases and of unrelated text.
"""

import json
import random
import resource
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

from benchmarks.harness import TOKENIZER, cpu_seconds, verdict
from tests.support import SPECTUNE

REQUESTS = 10_000
CHARACTERS_PER_TOKEN = 3.7


def passage(rng, text, tokens):
    size = min(len(text), round(tokens * CHARACTERS_PER_TOKEN))
    start = rng.randint(0, len(text) - size)
    return text[start : start + size]


def write_trace(path, count):
    rng = random.Random(0)
    text = "".join(each.read_text("utf-8") for each in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
    system, stock = passage(rng, text, 150), passage(rng, text, 3000)
    with path.open("w") as trace:
        for number in range(count):
            prompt = passage(rng, text, 700 * rng.lognormvariate(0, 0.9))
            answer, length = "", 170 * rng.lognormvariate(0, 0.9) * CHARACTERS_PER_TOKEN
            while len(answer) < length:
                answer += passage(rng, rng.choice([prompt, stock, text]), rng.randint(5, 60))
            body = {"messages": [{"role": "system", "content": system}, {"role": "user", "content": prompt}]}
            row = {"time": number / 10, "body": body, "response": {"text": answer}, "tags": {"team": number % 5}}
            trace.write(json.dumps(row) + "\n")


def main(count=REQUESTS):
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace.jsonl")
        command = [SPECTUNE, "estimate", str(trace), "--model", TOKENIZER, "--json"]
        # The tokenizer's download is not part of the time.
        write_trace(trace, 1)
        cpu_seconds(command)
        write_trace(trace, count)
        started = time.perf_counter()
        output, cpu_s = cpu_seconds(command)
        wall_s = time.perf_counter() - started
    result, memory_mb = json.loads(output), resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
    print(
        f"{result['requests']:,} requests, {result['prompt_tokens']:,} prompt and {result['output_tokens']:,} output "
        f"tokens, {len(result['estimates'])} configs: {wall_s:.1f} s, {cpu_s:.1f} s of CPU, {memory_mb:.0f} MB"
        + (f" (under 60 s: {verdict(wall_s < 60)})" if count == REQUESTS else "")
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
