"""How near the rate search comes to the true capacity of simulated servers, and in how many steps.

It drives the product's own search, steps and rules for leaving a step, in virtual time. The search's constants were
chosen on the worlds 5000 to 5249: run `python -m benchmarks.capacity 250 5000` to work on it.
"""

import math
import sys
from statistics import fmean, median

import numpy as np

from benchmarks.capacity_world import World
from benchmarks.harness import verdict
from tuner.replay.loads import plan_loads
from tuner.replay.rate_search import STEPS, STEPS_UNAIDED, Guess, RateSearch
from tuner.replay.rate_step import Watch, observe, sends_of
from tuner.search.budget import REQUEST_SETS
from tuner.search.noise import ratio_margin
from tuner.study.metrics import Metrics, Timing
from tuner.study.schema import Load

WORLDS, LOOKS = 200, 25


def timings_of(server, step, sends):
    lines = np.array([send.request.line for send in sends])
    if step.rate:
        sent = np.array([send.due_s for send in sends])
        first, last = server.serve(lines, sent.tolist())
    else:
        sent, first, last = server.alone(lines)
    columns = (each.tolist() for each in (lines, sent, first, last, server.outputs[lines]))
    return [
        Timing(position, line, "completed", at, at, at, end, begin, end, None, tokens, (end - begin) / (tokens - 1))
        for position, (line, at, begin, end, tokens) in enumerate(zip(*columns, strict=True))
    ]


def run_step(server, step, slo, requests, seed):
    """What the runner does with a step, with the world in place of the client and vLLM."""
    sends = sends_of(step, requests, seed)[1]
    watch, timings = Watch(step, slo, sends), timings_of(server, step, sends)
    finished = sorted(timings, key=lambda each: each.end_s)
    ends = [each.end_s for each in finished]
    for now_s in np.linspace(0, timings[-1].start_s, LOOKS + 1)[1:-1]:
        if watch.is_clear(finished[: np.searchsorted(ends, now_s)], now_s):
            # What is in flight ends on a server that gets no more.
            timings = timings_of(server, step, sends[: sum(each.start_s <= now_s for each in timings)])
            break
    return observe(step, slo, sends, timings, watch.missed)


def search(server, load, requests, seed, baseline=None):
    """The metrics that a trial would store. A candidate begins at its `baseline`'s rate."""
    guess = baseline and Guess.of(baseline, same_config=False)
    rates = RateSearch(load, guess, STEPS if baseline else STEPS_UNAIDED)
    while step := rates.ask():
        rates.tell(step, run_step(server, step, load.slo, requests, seed))
    rate, capacity = rates.result()
    steps = [step for step in capacity.steps if step.rate and rate]
    nearest = min(steps, key=lambda step: (step.outcome != "met", abs(math.log(step.rate / rate))), default=None)
    latency_ms = nearest and 1000 * nearest.mean_in_flight / nearest.rate
    return Metrics(sustained_requests_per_s=rate, capacity=capacity, e2e_mean_ms=latency_ms)


def measure(seed):
    """The baseline's and the candidate's metrics, each with its truth."""
    world = World(seed)
    load = Load(name="capacity", slo=world.slo)
    plan = plan_loads([load], world.requests, seed, [load.name], REQUEST_SETS)[0][load.name]
    requests = [send.request for send in plan.sends]
    baseline = search(world.baseline, load, requests, str(seed))
    candidate = search(world.candidate, load, requests, str(seed), baseline)
    return (baseline, world.truth(world.baseline)), (candidate, world.truth(world.candidate))


def report(name, found):
    rates = [(metrics.sustained_requests_per_s, truth) for metrics, truth in found]
    errors = np.array([rate / truth - 1 if truth else float(rate > 0) for rate, truth in rates])
    steps = [sum(bool(step.rate) for step in metrics.capacity.steps) for metrics, _ in found]
    covered = fmean(each.capacity.low <= truth <= (each.capacity.high or math.inf) for each, truth in found)
    minutes = median(sum(step.duration_s for step in metrics.capacity.steps) for metrics, _ in found) / 60
    off, over = np.abs(errors).mean(), (errors > 0.1).mean()
    few = f" (at most 6: {verdict(max(steps) <= 6)})" if name == "candidates" else ""
    print(f"{len(found)} {name}")
    print(f"  off by {off:.1%} on average (within 5%: {verdict(off <= 0.05)}), and by {errors.mean():+.1%} with signs")
    print(f"  over 10% too high in {over:.1%} (at most 1%: {verdict(over <= 0.01)}); the worst is {errors.max():+.1%}")
    print(f"  over 10% too low in {(errors < -0.1).mean():.1%}; the worst is {errors.min():+.1%}")
    print(f"  the interval holds the truth in {covered:.0%}")
    print(f"  {fmean(steps):.1f} rate steps on average, {max(steps)} at most{few}; a median of {minutes:.0f} minutes")


def main(worlds=WORLDS, first=1000):
    pairs = [measure(seed) for seed in range(first, first + worlds)]
    for name, found in zip(("baselines", "candidates"), zip(*pairs, strict=True), strict=True):
        report(name, found)
    gains = [
        (abs(math.log(ours.sustained_requests_per_s / base.sustained_requests_per_s * b / a)), ratio_margin(ours, base))
        for (base, b), (ours, a) in pairs
        if a and b and ours.sustained_requests_per_s and base.sustained_requests_per_s
    ]
    off, covered = fmean(error for error, _ in gains), fmean(error <= margin for error, margin in gains)
    print(f"gains: off by {off:.1%} on average; the interval of one round holds the truth in {covered:.0%}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
