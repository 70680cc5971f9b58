"""1,000 open streams at 100 ms steps: the client's send lag, and how well it reads known timings."""

import json
import random
import statistics
import tempfile
from pathlib import Path

from benchmarks.harness import metronome, run_replay, verdict
from tuner.engine.api import Api

TTFT_MS, STEP_MS, REQUESTS = 500, 100, 3000
MIXED = random.Random(0).choices(range(48, 145), k=REQUESTS)
# A request takes 10 s on average, so 105 arrivals a second keep a little over 1,000 open.
CLOSED, OPEN = ("--concurrency", 1000), ("--rate", 105)
CASES = {
    "staggered, closed loop": ("staggered", CLOSED, MIXED),
    "staggered, open loop": ("staggered", OPEN, MIXED),
    "lockstep, closed loop": ("lockstep", CLOSED, MIXED),
    "lockstep, open loop": ("lockstep", OPEN, MIXED),
    "lockstep, closed loop, all answers end together": ("lockstep", CLOSED, [96]),
}


def main():
    prompts = [f"This is request number {n}." for n in range(REQUESTS)]
    for name, (mode, options, tokens) in CASES.items():
        with tempfile.TemporaryDirectory() as folder, metronome(TTFT_MS, STEP_MS, mode) as url:
            metrics, _ = run_replay(Path(folder), url, prompts, tokens, *options)
            gaps_s = json.loads(Api(url).get("/gaps"))
        assert metrics["completed"] == REQUESTS
        assert metrics["peak_in_flight"] >= 1000
        known = {"tpot_p50_ms": STEP_MS, "itl_p50_ms": STEP_MS, "itl_p95_ms": gaps_s[94] * 1000}
        # In lockstep a request also waits for the next step, so only its steps are known.
        if mode == "staggered":
            known |= {"ttft_p50_ms": TTFT_MS, "e2e_mean_ms": TTFT_MS + (statistics.mean(tokens) - 1) * STEP_MS}
        errors = {metric: abs(metrics[metric] / value - 1) for metric, value in known.items()}
        worst, lag_ms = max(errors, key=errors.get), metrics["send_lag_p99_ms"]
        print(
            f"{name}, {metrics['peak_in_flight']} streams: send lag p99 {lag_ms:.1f} ms "
            f"(under 5: {verdict(lag_ms < 5)}); worst error {errors[worst]:.2%} in {worst} "
            f"(within 2%: {verdict(errors[worst] <= 0.02)})"
        )


if __name__ == "__main__":
    main()
