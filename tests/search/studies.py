"""Judged trials with known latencies."""

from tests.support import ngram
from tests.timings import summary, timing
from tuner.search.ranking import judge
from tuner.study.results import Trial
from tuner.study.schema import StudySpec


def spec(**keys):
    required = {"name": "s", "model": "m", "trace": "t", "search_space": [ngram(1)]}
    return StudySpec.model_validate(required | {"loads": [{"name": "a", "concurrency": 1}]} | keys)


def measured(number, seconds, config=None, **metrics):
    """A trial whose requests, one after the other, take these times; trial 0 is the baseline."""
    timings, start_s = [], 0.0
    for position, each in enumerate(seconds):
        timings.append(timing(position, start_s, ttft_s=each / 10, chunks=[(each / 10, 1)] * 9))
        start_s += each
    load = summary(timings, concurrency=1)
    load.metrics |= metrics
    config = config or (ngram(number) if number else None)
    return Trial(number, "search" if number else "baseline", config, "complete", loads={"a": load})


def judged(study, *trials):
    for trial in trials:
        if trial.state == "complete":
            judge(study, trial, trials[0])
    return list(trials)
