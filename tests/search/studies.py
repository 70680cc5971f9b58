"""Judged trials with known latencies."""

import optuna

from tests.support import ngram
from tests.timings import summary, timing
from tuner.search.course import Course
from tuner.search.noise import ANCHOR
from tuner.search.optimizer import Optimizer, strategy_of
from tuner.search.ranking import judge
from tuner.study.results import Trial
from tuner.study.schema import StudySpec


def spec(**keys):
    required = {"name": "s", "model": "m", "trace": "t", "search_space": [ngram(1)]}
    return StudySpec.model_validate(required | {"loads": [{"name": "a", "concurrency": 1}], "strategy": "grid"} | keys)


def measured(number, seconds, config=None, **metrics):
    """A trial whose requests, one after the other, take these times; trial 0 is the baseline."""
    timings, start_s = [], 0.0
    for position, each in enumerate(seconds):
        timings.append(timing(position, start_s, ttft_s=each / 10, chunks=[(each / 10, 1)] * 9))
        start_s += each
    load = summary(timings, concurrency=1)
    load.metrics |= metrics
    config = config or (ngram(number) if number else None)
    server = {} if number else {ANCHOR: 10}
    return Trial(number, "search" if number else "baseline", config, "complete", loads={"a": load}, server=server)


def confirmed(study, trials, seconds):
    """Run the confirmations that the study asks for. `seconds(trial)` gives each one's request times and metrics."""
    sampler, _ = strategy_of(study, [], ())
    course = Course(study, Optimizer(study, sampler, optuna.storages.InMemoryStorage(), trials), trials)
    while step := course.next_step():
        times, metrics = seconds(step.trial)
        trial = step.trial
        trial.loads, trial.state = measured(0, times, **metrics).loads, "complete"
        if trial.throttled:
            trial.state, trial.reason = "disqualified", "the client throttled"
        if trial.speculative_config is None:
            trial.server = {ANCHOR: metrics.get(ANCHOR, 10)}
        course.judge(step, trial, {})
        trials.append(trial)
    return trials


def judged(study, *trials):
    for trial in trials:
        if trial.state == "complete":
            judge(study, trial, trials[0])
    return list(trials)
