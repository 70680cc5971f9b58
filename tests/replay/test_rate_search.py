"""The search for the highest rate that meets an SLO, on servers in virtual time."""

import dataclasses
from collections import defaultdict

import numpy as np
import pytest
from pytest import approx

from benchmarks.capacity import run_step, search, timings_of
from benchmarks.capacity_world import Server
from tuner.replay.rate_search import STEPS, Guess, RateSearch
from tuner.replay.rate_step import Step, Watch, observe, sends_of
from tuner.study.metrics import Metrics
from tuner.study.schema import Load
from tuner.trace.request import Request

SIZE = 600
REQUESTS = [Request(line, (0, 10), True) for line in range(SIZE)]
TTFT = {"ttft_p95_ms": 500}


def server(slots=20, step_s=0.02):
    """Every answer takes 100 steps, however many run. So it serves at most 10 requests a second."""
    each = np.ones(SIZE, dtype=int)
    return Server([step_s] * (slots + 1), 0, 0, 2048, 1e9, 10 * each, 100 * each, 99 * each)


def found(slo, on=None, guess=None):
    baseline = guess and Metrics(sustained_requests_per_s=guess, e2e_mean_ms=2000)
    return search(on or server(), Load(name="a", slo=slo), REQUESTS, "0", baseline)


def long_run_ttft_ms(rate):
    lines, sent = np.arange(20_000) % SIZE, np.random.default_rng(0).exponential(1 / rate, 20_000).cumsum()
    return server().latency_ms("ttft_p95_ms", lines, sent, *server().serve(lines, sent.tolist()))


@pytest.mark.parametrize("guess", [None, 3, 8, 25])
def test_a_long_run_meets_the_slo_just_below_the_rate_found_and_breaks_it_above(guess):
    metrics = found(TTFT, guess=guess)
    rate, capacity = metrics.sustained_requests_per_s, metrics.capacity
    assert long_run_ttft_ms(0.95 * rate) < 500 < long_run_ttft_ms(1.15 * rate)
    assert (capacity.low < rate < capacity.high, capacity.limit) == (True, "ttft_p95_ms")
    assert capacity.output_tokens_per_request == 100
    rates = [step.rate for step in capacity.steps if step.rate]
    assert guess is None or (rates[0], len(rates) <= STEPS) == (guess, True)


def test_a_growing_queue_misses_although_every_latency_is_within_its_limit():
    slo = {"ttft_p95_ms": 60_000}
    seen = run_step(server(), Step(0, 12.0, 480, 2.0), slo, REQUESTS, "0")
    assert seen.summary.latencies["ttft_p95_ms"] < 10_000
    assert (seen.summary.outcome, seen.summary.limit, seen.served) == ("missed", "queue", approx(10, rel=0.03))
    assert seen.summary.output_tokens_per_s == approx(1000, rel=0.03)
    metrics = found({"tpot_p95_ms": 30})
    assert (metrics.sustained_requests_per_s, metrics.capacity.limit) == (approx(9.6, abs=0.45), "queue")


def test_without_a_rate_it_names_what_fails_one_request_at_a_time():
    for guess in (None, 5):
        metrics = found(TTFT | {"tpot_p95_ms": 15}, guess=guess)
        last = metrics.capacity.steps[-1]
        assert (metrics.sustained_requests_per_s, metrics.capacity.limit) == (0, "tpot_p95_ms")
        assert (last.rate, last.latencies["tpot_p95_ms"], last.requests < 20) == (None, approx(20), True)


def test_a_search_that_never_misses_gives_a_lower_bound_that_it_has_served():
    metrics = found(TTFT, server(slots=4000, step_s=0.0001), guess=1)
    highest = max(step.rate for step in metrics.capacity.steps)
    assert (metrics.capacity.high, metrics.capacity.limit) == (None, None)
    assert metrics.sustained_requests_per_s == approx(highest, rel=0.2)


@pytest.mark.parametrize(
    ("every", "slow", "outcome", "limit"),
    [(33, 10**6, "met", "ttft_p95_ms"), (33, 32, "missed", "ttft_p95_ms"), (10, 10**6, "missed", "error_rate")],
)
def test_failures_count_as_misses(every, slow, outcome, limit):
    """3% of failures pass a p95, but not together with 3% of slow requests."""
    step = Step(0, 2.0, 400, 2.0)
    sends = sends_of(step, REQUESTS, "0")[1]
    timings = timings_of(server(), step, sends)
    for timing in timings[5::slow]:
        timing.first_token_s += 1
    for timing in timings[::every]:
        timing.outcome = "error"
    summary = observe(step, TTFT, sends, timings, None).summary
    assert (summary.outcome, summary.limit) == (outcome, limit)


def test_a_step_is_left_once_its_outcome_is_clear():
    def sent(rate, may_pass_early):
        summary = run_step(server(), Step(0, rate, 1200, 2.0, may_pass_early), TTFT, REQUESTS, "0").summary
        return summary.outcome, summary.requests < 300

    assert [sent(4.0, True), sent(4.0, False), sent(20.0, True)] == [("met", True), ("met", False), ("missed", True)]


def test_no_number_of_looks_ends_a_step_whose_misses_all_come_first():
    step = Step(0, 2.0, 400, 2.0)
    sends = sends_of(step, REQUESTS, "0")[1]
    timings, watch = timings_of(server(), step, sends), Watch(step, TTFT, sends)
    for timing in timings[:19]:
        timing.first_token_s += 1
    assert not any(watch.is_clear(timings[: count + 1], each.end_s) for count, each in enumerate(timings))


def test_a_step_lasts_long_enough_for_slow_answers_unless_the_load_forbids_it():
    def seconds(latency_s, **keys):
        return RateSearch(Load(name="a", slo=TTFT, **keys), Guess(10, latency_s, 0.3), STEPS).ask().requests / 10

    assert [seconds(2), seconds(30), seconds(30, duration_s=120), seconds(2, requests=500)] == [120, 600, 120, 50]


def test_configs_get_the_same_requests_and_the_same_pattern_of_arrivals():
    slow, fast, later = (sends_of(Step(n, rate, 90, 1.0), REQUESTS, "0")[1] for n, rate in ((0, 2), (0, 3), (1, 2)))
    assert [each.request for each in slow] == [each.request for each in fast]
    assert [2 * each.due_s for each in slow] == approx([3 * each.due_s for each in fast])
    assert not {each.request for each in slow} & {each.request for each in later}


def test_a_step_repeats_a_request_only_under_another_salt_and_never_a_skipped_one():
    sends = sends_of(Step(2, 5.0, 1500, 1.0), REQUESTS, "0")[1]
    assert len({(each.request.line, each.lap) for each in sends}) == 1500
    fresh = sends_of(Step(2, 5.0, 300, 1.0), REQUESTS, "0", set(range(300)))[1]
    assert sorted(each.request.line for each in fresh) == list(range(300, 600))


def test_sessions_keep_their_order_and_their_history_and_every_stretch_has_all_turns():
    requests = [Request(line, (0, 10), True, session=str(line // 4)) for line in range(SIZE)]
    history, sends = sends_of(Step(1, 4.0, 400, 2.0), requests, "0")
    turns = defaultdict(list)
    for send in [*history, *sends]:
        turns[send.conversation].append(send.request.line % 4)
    assert all(each == list(range(each[0], each[-1] + 1)) for each in turns.values())
    primed = {send.conversation for send in history}
    assert primed and all(each[0] == 0 for conversation, each in turns.items() if conversation not in primed)
    for part in (sends[:100], sends[-100:]):
        assert np.bincount([send.request.line % 4 for send in part]) == approx([25] * 4, abs=1)


@pytest.mark.parametrize("tool_s", [0.5, 8, 60])
def test_turns_wait_for_their_tools_and_the_rate_stays_the_one_being_tried(tool_s):
    requests = [Request(n, (0, 10), True, session=str(n // 4), tool_s=tool_s * bool(n % 4)) for n in range(SIZE)]
    history, sends = sends_of(Step(1, 4.0, 800, 1.0), requests, "0")
    latest, gaps = {}, []
    for send in sends:
        assert send.tool_s == tool_s * (send.conversation in latest)
        gaps += [send.due_s - latest[send.conversation]] if send.tool_s else []
        latest[send.conversation] = send.due_s
    assert sends[-1].due_s == approx(200, rel=0.02)
    assert np.mean(np.array(gaps) > 1 + tool_s) > 0.85
    assert np.mean(gaps) < 1.1 * tool_s + 4
    # Little's law: three turns in four leave a session waiting, whose history the server must hold.
    assert len(history) == approx(0.75 * 4.0 * np.mean(gaps), rel=0.2)


def test_after_a_tool_that_outlasts_the_step_no_history_is_in_the_cache():
    requests = [Request(n, (0, 10), True, session=str(n // 2), tool_s=(0, 1, 0, 300)[n % 4]) for n in range(SIZE)]
    history, sends = sends_of(Step(1, 4.0, 400, 1.0), requests, "0")
    assert [{send.request.line % 4 for send in each} for each in (history, sends)] == [{0}, {0, 1, 2, 3}]


def test_history_is_sent_oldest_first():
    requests = [Request(n, (0, 10), True, session=str(n // 2), tool_s=(0, 1, 0, 30)[n % 4]) for n in range(SIZE)]
    history, _ = sends_of(Step(1, 4.0, 400, 1.0), requests, "0")
    slow = [send.request.line % 4 == 2 for send in history]
    assert all(slow[: len(slow) // 2]) and not all(slow)


def test_a_queue_that_grew_once_by_chance_does_not_hold_the_search_down():
    rates = RateSearch(Load(name="a", slo=TTFT), Guess(2, 2.0, 0.35), STEPS)
    while step := rates.ask():
        seen = run_step(server(), step, TTFT, REQUESTS, "0")
        rates.tell(step, seen if step.number else dataclasses.replace(seen, grew=True))
    assert rates.result()[0] > 6
