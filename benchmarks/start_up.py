"""How long `spectune --help` and `spectune demo --simulate` take."""

import statistics
import subprocess
import tempfile
import time

from benchmarks.harness import ENVIRONMENT, verdict
from tests.support import SPECTUNE


def seconds(*arguments):
    with tempfile.TemporaryDirectory() as home:
        started = time.perf_counter()
        subprocess.run(
            [SPECTUNE, *arguments], env=ENVIRONMENT | {"SPECTUNE_HOME": home}, capture_output=True, check=True
        )
        return time.perf_counter() - started


def main():
    help_s, demo_s = statistics.median(seconds("--help") for _ in range(9)), seconds("demo", "--simulate")
    print(f"--help: {help_s:.2f} s (under 0.5: {verdict(help_s < 0.5)})")
    print(f"demo --simulate: {demo_s:.0f} s (under 90: {verdict(demo_s < 90)})")


if __name__ == "__main__":
    main()
