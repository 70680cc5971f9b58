"""The strategies on seeded simulated worlds of 3 drafters and 8 depths: `search_quality [WORLDS] [FIRST_SEED]`.

Nothing here is timed by the clock, so the figures are the same on any machine.
"""

import sys
from collections import Counter
from multiprocessing import Pool

import numpy as np

from benchmarks.harness import verdict
from benchmarks.world import World
from benchmarks.world_study import Question

# The search's constants were chosen on seeds below this.
FIRST_SEED, WORLDS = 10_000, 200
# A rate of 1% takes this many times as many worlds to tell from one of 2%.
MORE_WITHOUT_GAIN = 5
DRIFT, HIGH_DRIFT = 0.005, 0.03
# About the narrowest margin that a confirmation reaches at 0.5% and at 5% drift.
ROOMS = (0.02, 0.06)
# The strategy, the budget, whether with the probe, and the drift between starts.
RUNS = {
    "guided": ("guided", 24, True, DRIFT),
    "guided without the probe": ("guided", 24, False, DRIFT),
    "guided with 5% drift": ("guided", 24, True, 0.05),
    "grid": ("grid", 27, False, DRIFT),
}


def loss(question, best, config):
    """All is lost if the baseline is left to break a constraint that some config meets."""
    if np.isnan(best):
        return 0.0
    return 1.0 if config is None and not question.feasible(None) else max(0.0, 1 - question.gain(config) / best)


def outcome(question, best, strategy, starts, probe, drift):
    question.world.drift = drift
    trials, found = question.run(strategy, starts, probe=probe)
    config = trials[found.trial].speculative_config if found.name == "enable" else None
    return {
        "loss": loss(question, best, config),
        "starts": sum(trial.has_own_start for trial in trials),
        "seconds": sum(trial.duration_s for trial in trials),
        "breaks": config is not None and not question.feasible(config),
        "verdict": found.name,
    }


def compare(seed, rough, names):
    question = Question(World(seed, DRIFT, rough))
    best = question.best()
    return {name: outcome(question, best, *RUNS[name]) for name in names}


def least_losses(seed):
    """What is lost by knowing every config's true figures, but naming none that is within `ROOMS` of a limit."""
    question = Question(World(seed, DRIFT))
    best, order = question.best(), sorted(question.world.configs, key=question.gain, reverse=True)
    order = [each for each in order if question.gain(each) >= 1 or not question.feasible(None)]
    return [loss(question, best, next((c for c in order if question.feasible(c, room)), None)) for room in ROOMS]


def without_gain(seed, drift):
    """The hardest cases: the best config exactly equals the baseline, or in every other world all configs do."""
    world = World(seed, drift)
    world.inert, world.has_schedule = bool(seed % 2), False
    question = Question(world, constrained=False)
    while not world.inert and question.gain(best := max(world.configs, key=question.gain)) > 1:
        while (gain := question.gain(best)) > 1:
            world.slowdown *= max(gain**0.5, 1.002)
    trials, found = question.run("guided", 24)
    rounds = Counter(str(each.speculative_config) for each in trials if each.role == "confirmation" and each.gain)
    return found.name, sum(each.has_own_start for each in trials), max(rounds.values(), default=0)


def false_wins(pool, seeds, drift):
    outcomes = pool.starmap(without_gain, [(seed, drift) for seed in seeds], 1)
    verdicts, starts, rounds = zip(*outcomes, strict=True)
    print(
        f"{len(outcomes)} worlds with no true gain, {drift:.0%} drift: {dict(sorted(Counter(verdicts).items()))}; "
        f"{np.mean(starts):.1f} starts; {sum(each > 1 for each in rounds)} had repeated rounds"
    )
    return verdicts.count("enable") / len(verdicts)


def figures(pool, title, seeds, rough, names):
    """By strategy: the mean and the p95 of the loss, the mean starts, the engine time, and the share that breaks."""
    worlds, found = pool.starmap(compare, [(seed, rough, names) for seed in seeds], 1), {}
    print(f"{len(worlds)} {title}")
    for name in names:
        column = {key: np.array([each[name][key] for each in worlds]) for key in worlds[0][name]}
        mean, p95, starts = column["loss"].mean(), np.percentile(column["loss"], 95), column["starts"].mean()
        found[name] = mean, p95, starts, column["seconds"].sum(), column["breaks"].mean()
        print(
            f"  {name}: loss {mean:.2%} on average, {np.median(column['loss']):.2%} at the median, {p95:.1%} at p95; "
            f"{starts:.1f} starts, at most 6 in {np.mean(column['starts'] <= 6):.0%}; "
            f"{column['seconds'].mean() / 60:.0f} engine minutes; breaks a constraint in {found[name][-1]:.1%}; "
            f"{dict(Counter(column['verdict'].tolist()))}",
            flush=True,
        )
    return found


def main():
    worlds, first = [*map(int, sys.argv[1:]), *(WORLDS, FIRST_SEED)[len(sys.argv) - 1 :]]
    with Pool() as pool:
        usual = figures(pool, "simulated worlds", range(first, first + worlds), False, list(RUNS))
        for room, lost in zip(ROOMS, np.array(pool.map(least_losses, range(first, first + worlds))).T, strict=True):
            least = f"loss {lost.mean():.2%} on average, {np.percentile(lost, 95):.1%} at p95"
            print(f"  the true best of those that are {room:.0%} inside each limit: {least}")
        figures(pool, "rough simulated worlds", range(first + worlds, first + 2 * worlds), True, list(RUNS)[:2])
        false = false_wins(pool, range(first, first + MORE_WITHOUT_GAIN * worlds), HIGH_DRIFT)
    mean, p95, starts, seconds, breaks = usual["guided"]
    drifting = usual["guided with 5% drift"]
    targets = {
        "mean starts": (starts, 6),
        "mean loss": (mean, 0.005),
        "p95 loss": (p95, 0.02),
        "mean loss with 5% drift": (drifting[0], 0.015),
        "p95 loss with 5% drift": (drifting[1], 0.04),
        "engine time against the whole grid's": (seconds / usual["grid"][3], 0.15),
        "recommendations that break a constraint": (breaks, 0.02),
        "`enable` with no true gain and 3% drift": (false, 0.01),
    }
    for name, (value, most) in targets.items():
        print(f"{name}: {value:.3g}, at most {most:g}: {verdict(value <= most)}")


if __name__ == "__main__":
    main()
