"""A gain's interval against the true gain, on loads that are drawn from a trace as a study draws them."""

import numpy as np
import pytest
from msgspec.structs import replace

from tests.timings import timing
from tuner.replay.loads import plan_loads
from tuner.search.noise import log_deviations
from tuner.study.schema import Load
from tuner.trace.request import Request

SIZE, STUDIES = 400, 100


def tagged(random, kinds):
    """A trace, and each request's time under the config. Under the baseline all take 1 s."""
    kind, sizes = random.integers(kinds, size=SIZE), random.integers(100, 900, SIZE).tolist()
    requests = [Request(line, (0, sizes[line]), True, tags=(("task", str(kind[line])),)) for line in range(SIZE)]
    return requests, np.linspace(0.3, 1.1, kinds)[kind] * random.lognormal(0, 0.1, SIZE)


def in_sessions(random, turns):
    requests = [Request(line, (0, 9), True, session=str(1 + line // turns)) for line in range(SIZE)]
    return requests, np.repeat(random.lognormal(-0.5, 0.3, SIZE // turns), turns) * random.lognormal(0, 0.1, SIZE)


def coverage_and_width(draw_trace, groups, count, *, grouped):
    covered, widths = 0, []
    for seed in range(STUDIES):
        requests, seconds = draw_trace(np.random.default_rng(seed), groups)
        sends = plan_loads([Load(name="a", concurrency=1, requests=count)], requests, seed)[0]["a"].sends
        theirs = [timing(send.position, ttft_s=1) for send in sends]
        ours = [timing(send.position, ttft_s=seconds[send.request.line]) for send in sends]
        if grouped:
            own = [{"stratum": each.stratum, "session": each.request.session} for each in sends]
            ours = [replace(each, **fields) for each, fields in zip(ours, own, strict=True)]
        low, high = np.percentile(log_deviations("ttft_mean_ms", ours, theirs, {}, seed), [2.5, 97.5])
        covered += low <= np.log(seconds.mean() / np.mean([seconds[send.request.line] for send in sends])) <= high
        widths.append(high - low)
    return covered / STUDIES, np.mean(widths)


@pytest.mark.parametrize(("count", "kinds"), [(14, 2), (40, 5)])
def test_a_mix_that_every_load_keeps_does_not_widen_the_interval(count, kinds):
    (covered, width), (_, plain) = (coverage_and_width(tagged, kinds, count, grouped=each) for each in (True, False))
    assert covered >= 0.93
    assert width < 0.7 * plain


def test_an_interval_from_four_sessions_still_covers_the_truth():
    assert coverage_and_width(in_sessions, 5, 20, grouped=True)[0] >= 0.9


def test_the_turns_of_a_session_are_not_taken_for_independent_evidence():
    (covered, _), (plain, _) = (coverage_and_width(in_sessions, 5, 80, grouped=each) for each in (True, False))
    assert plain < 0.8 < 0.9 <= covered
