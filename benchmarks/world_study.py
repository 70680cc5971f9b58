"""A study in a simulated world, through the product's own search, confirmation and verdict."""

import math
import random

from benchmarks.world import LOADS, METHODS, REQUESTS
from tuner.search.constraints import check_constraints
from tuner.search.guided.early_end import EarlyEnd
from tuner.search.messages import TrialResult
from tuner.search.ranking import oriented_ratio, weighted
from tuner.search.search import Search, sampler_for
from tuner.study.results import LoadResult, Trial
from tuner.study.schema import StudySpec
from tuner.study.space import Candidate, config_key, parse_space

OBJECTIVES = [
    *[{"metric": "e2e_p50_ms", "load": "typical"}] * 4,
    {"metric": "e2e_mean_ms", "load": "peak"},
    {"metric": "tpot_p50_ms", "load": "typical"},
    {"metric": "output_tokens_per_s", "load": "capacity"},
    {"metric": "e2e_mean_ms", "weights": {"typical": 2, "peak": 1}},
]


class Question:
    """A world with an objective and constraints, and their true answer."""

    def __init__(self, world, constrained=True):
        self.world, draws = world, random.Random(world.seed)
        itl_ms = world.truth(None, "peak", itl=True).itl_p95_ms
        constraints = [
            {"metric": "itl_p95_ms", "load": "peak", "max": itl_ms * draws.uniform(0.8, 2)},
            {"metric": "requests_per_s", "load": "capacity", "min_vs_baseline": draws.choice([0.9, 0.95, 0.98])},
            {"metric": "kv_cache_tokens", "min_vs_baseline": draws.choice([0.4, 0.6, 0.8])},
        ]
        self.spec = StudySpec.model_validate(
            {
                "name": "world",
                "model": "m",
                "trace": "t",
                "loads": [{"name": name} | load for name, load in world.loads.items()],
                "search_space": [{"method": m, "num_speculative_tokens": {"min": 1, "max": 8}} for m in world.drafters],
                "objective": draws.choice(OBJECTIVES),
                "constraints": [each for each in constraints if draws.random() < 0.5 and constrained],
                "seed": world.seed,
            }
        )
        self._known = {}

    def _true_metrics(self, config, load):
        if (key := (config_key(config), load, self.world.slowdown)) not in self._known:
            itl = any((each.metric, each.load) == ("itl_p95_ms", load) for each in self.spec.constraints)
            self._known[key] = self.world.truth(config, load, itl)
        return self._known[key]

    def gain(self, config):
        metric, loads = self.spec.objective.metric, self.spec.objective_weights
        both = {load: [self._true_metrics(each, load).value(metric) for each in (config, None)] for load in loads}
        return weighted(self.spec, {load: oriented_ratio(metric, *pair) for load, pair in both.items()})

    def feasible(self, config, room=0.0):
        """`room` is the share of a limit by which a timing must meet it."""
        ours, theirs = (
            Trial(
                0,
                "search",
                Candidate(each),
                loads={load: LoadResult(self._true_metrics(each, load), {}) for load in LOADS},
            )
            for each in (config, None)
        )
        checks = check_constraints(self.spec, ours, theirs)
        return all(each.met and (each.metric == "kv_cache_tokens" or each.violation <= -room) for each in checks)

    def best(self):
        """The true gain of the best feasible config of the space, or of none."""
        order = sorted([None, *self.world.configs], key=self.gain, reverse=True)
        return next((self.gain(config) for config in order if self.feasible(config)), math.nan)

    def run(self, strategy, starts, current=None, probe=True):
        """The study's trials and its verdict."""
        update = {"strategy": strategy, "budget": {"starts": starts}}
        update["current"] = current
        spec = StudySpec.model_validate(self.spec.model_dump() | update)
        branches = parse_space(spec.search_space)
        probeable = self.world.probeable if probe else []
        sampler = sampler_for(spec, branches, METHODS * self.world.has_schedule, probeable)
        search = Search(spec, sampler, [])
        while plan := search.ask():
            for trial in self._start(plan):
                # Every answer equals the baseline's, so none needs a score.
                search.tell(TrialResult(trial, scores={number: [] for number in plan.to_score}))
        return search.trials, search.verdict()

    def _start(self, plan):
        """The trials of one start."""
        speed, done = self.world.start(plan.trial), []
        if not plan.probe:
            return [self._measure(plan, speed)]
        figures, seconds = self.world.probe(plan.probe.configs, plan.baseline, self.spec.main_load, speed)
        plan.trial.duration_s += seconds
        while picked := plan.probe.follow(figures, done):
            done.append(self._measure(picked, speed))
        return done

    def _measure(self, plan, speed):
        trial = plan.trial
        if trial.state == "pruned":
            return trial
        trial.state = "complete"
        names = self.spec.confirmed_loads if trial.role == "confirmation" else LOADS
        for name in sorted(names, key=lambda name: name not in self.spec.objective_weights):
            if plan.hopeless and (reason := plan.hopeless(trial)):
                trial.state, trial.reason = "pruned", reason
                break
            load = self.world.measure(trial, name, speed, plan.round)
            sent, short = self._early_end(plan, name, load)
            trial.duration_s += sent / load.metrics.requests_per_s
            if short:
                trial.state, (trial.gain, trial.reason) = "pruned", short
                break
            trial.loads[name] = load
        return trial

    def _early_end(self, plan, name, load):
        """How many requests the load sends, and its outcome if that is not all. Those in flight are finished."""
        if plan.needed_gain and name == self.spec.objective_load:
            early = EarlyEnd(self.spec, plan.baseline.loads[name], plan.needed_gain)
            for ended in range(4, REQUESTS, 4):
                if early.is_clear(load.timings[:ended], 0):
                    sent = min(REQUESTS, ended + math.ceil(load.metrics.mean_in_flight))
                    return sent, early.outcome(load.timings[:sent])
        return REQUESTS, None
