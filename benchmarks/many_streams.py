"""1,000 open streams at 100 ms steps: the client's send lag, and how well it reads known timings."""

import tempfile
from pathlib import Path

from benchmarks.harness import metronome, run_replay, verdict

TTFT_MS, STEP_MS, TOKENS, REQUESTS = 500, 100, 96, 3000
# A request takes 10 s, so 105 arrivals a second keep a little over 1,000 open.
LOADS = {"closed loop": ("--concurrency", 1000), "open loop": ("--rate", 105)}


def main():
    prompts = [f"This is request number {n}." for n in range(REQUESTS)]
    for mode in ("staggered", "lockstep"):
        for name, options in LOADS.items():
            with tempfile.TemporaryDirectory() as folder, metronome(TTFT_MS, STEP_MS, mode) as url:
                metrics, _ = run_replay(Path(folder), url, prompts, TOKENS, *options)
            assert metrics["completed"] == REQUESTS
            assert metrics["peak_in_flight"] >= 1000
            known = {"tpot_p50_ms": STEP_MS, "itl_p50_ms": STEP_MS, "itl_p95_ms": STEP_MS, "chunk_gap_mean_ms": STEP_MS}
            # In lockstep a request also waits for the next step, so only its steps are known.
            if mode == "staggered":
                known |= {"ttft_p50_ms": TTFT_MS, "e2e_p50_ms": TTFT_MS + (TOKENS - 1) * STEP_MS}
            errors = {metric: abs(metrics[metric] / value - 1) for metric, value in known.items()}
            worst, lag_ms = max(errors, key=errors.get), metrics["send_lag_p99_ms"]
            print(
                f"{mode}, {name}, {metrics['peak_in_flight']} streams: send lag p99 {lag_ms:.1f} ms "
                f"(under 5: {verdict(lag_ms < 5)}); worst error {errors[worst]:.2%} in {worst} "
                f"(within 2%: {verdict(errors[worst] <= 0.02)})"
            )


if __name__ == "__main__":
    main()
