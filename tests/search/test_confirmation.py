import math

import pytest
from pytest import approx

from tests.search.studies import all_sound, confirmed, judged, measured, spec
from tests.support import ngram
from tuner.report.leaderboard import result_text
from tuner.search.contenders import contenders
from tuner.search.search import sampler_for
from tuner.search.soundness import Score
from tuner.search.verdict import decide
from tuner.study.answers import Logprobs
from tuner.study.space import parse_space


def head(depth):
    return {"method": "eagle", "model": "head", "num_speculative_tokens": depth}


def run(searched, later, scores=all_sound, new_requests=True, **keys):
    """`searched` is each config with its latency. `later` is the latency of each confirmation, or that and metrics."""
    study, later = spec(**keys), iter(later)

    def seconds(_trial):
        each = next(later)
        return ([each[0]] * 10, each[1]) if isinstance(each, tuple) else ([each] * 10, {})

    trials = [measured(number, [each] * 10, config) for number, (config, each) in enumerate([(None, 1), *searched])]
    trials = confirmed(study, judged(study, *trials), seconds, scores, new_requests)
    assert next(later, None) is None
    return decide(study, trials), trials


def confirmations(trials):
    return [trial.speculative_config for trial in trials if trial.role == "confirmation"]


def test_the_gain_on_offer_is_the_confirmations_and_not_the_searchs():
    verdict, trials = run([(ngram(1), 0.4)], [1, 0.5])
    assert (verdict.name, verdict.trial, trials[3].against, trials[3].gain.ratio) == ("enable", 3, 2, approx(2))


def test_the_interval_widens_with_the_difference_between_the_baseline_starts():
    (_, quiet), (_, noisy) = (run([(ngram(1), 0.4)], [(1, {"anchor_step_ms": ms}), 0.5]) for ms in (10, 10.6))
    # The prior of 3% and two agreements, at Student's t for three degrees of freedom.
    assert quiet[3].gain.low == approx(2 / math.exp(3.18 * 0.03 * math.sqrt(2 / 3)), rel=0.001)
    assert noisy[3].gain.low == approx(2 / 1.142, rel=0.01)


def test_the_interval_widens_with_the_difference_between_the_configs_own_starts():
    _, trials = run([(ngram(1), 0.4)], [1, (0.5, {"chunk_gap_p50_ms": 10.6})])
    assert trials[3].gain.low == approx(2 / 1.142, rel=0.01)


def test_a_gain_near_the_noise_gets_more_starts_if_there_are_any():
    verdict, trials = run([(ngram(1), 0.96)], [1, 0.96] * 3)
    assert (verdict.name, confirmations(trials)) == ("enable", [None, ngram(1)] * 3)
    verdict, _ = run([(ngram(1), 0.96)], [1, 0.96], budget={"starts": 5})
    assert verdict.name == "inconclusive"
    assert "2 more starts" in verdict.summary


def test_starts_that_keep_disagreeing_end_without_an_answer():
    later = [(1, {"anchor_step_ms": 11}), 0.93, (1, {"anchor_step_ms": 9}), 0.97]
    verdict, _ = run([(ngram(1), 0.9)], later)
    assert verdict.name == "inconclusive"
    assert "quieter machine" in verdict.summary


def test_a_confirmation_on_a_loud_machine_does_not_refute_the_search():
    verdict, _ = run([(ngram(1), 0.7)], [(1, {"anchor_step_ms": 18}), 1.1], budget={"starts": 4})
    assert (verdict.name, "quieter machine" in verdict.summary) == ("inconclusive", True)


def test_only_new_requests_narrow_the_doubt_that_comes_from_the_requests():
    study, uneven, margins = spec(objective={"metric": "e2e_mean_ms"}), [0.2, 1.7] * 5, []
    for new_requests in (True, False):
        trials = judged(study, measured(0, [1] * 10), measured(1, uneven))
        confirmed(study, trials, lambda t: (uneven if t.speculative_config else [1] * 10, {}), all_sound, new_requests)
        assert (len(trials), "more requests" in decide(study, trials).summary) == (6, True)
        margins.append(math.log(trials[5].gain.ratio / trials[5].gain.low))
    assert margins[1] / margins[0] == approx(2**0.5, rel=0.02)


@pytest.mark.parametrize("new_requests", [True, False])
def test_the_verdict_says_when_the_confirmation_reused_requests(new_requests):
    verdict, _ = run([(ngram(1), 0.5)], [1, 0.5], new_requests=new_requests)
    assert ("reused 10 of its 10 requests" in verdict.summary) is not new_requests
    verdict, _ = run([(ngram(1), 0.5)], [1, 1.1], new_requests=new_requests)
    assert (verdict.name, "reused" in verdict.summary) == ("leave_off", not new_requests)


def test_a_win_that_was_luck_gives_way_to_another_drafter_or_to_leave_off():
    searched = [(ngram(1), 0.8), (ngram(2), 0.85), (head(1), 0.9)]
    verdict, trials = run(searched, [1, 1.01, 0.9])
    assert (verdict.name, confirmations(trials)) == ("enable", [None, ngram(1), head(1)])
    verdict, trials = run(searched, [1, 1.01, 0.995])
    assert verdict.name == "leave_off"
    assert "short of the 2% gain required" in verdict.summary


def test_a_winner_that_breaks_a_constraint_in_its_confirmation_gives_way_to_the_runner_up():
    keys = {"constraints": [{"metric": "itl_p95_ms", "max": 120}]}
    verdict, trials = run([(ngram(2), 0.5), (ngram(1), 0.6)], [1, (0.5, {"itl_p95_ms": 130}), 0.6], **keys)
    assert (verdict.name, trials[verdict.trial].speculative_config) == ("enable", ngram(1))
    verdict, _ = run([(ngram(2), 0.5)], [1, (0.5, {"itl_p95_ms": 130})], **keys)
    assert verdict.name == "leave_off"
    assert "in its confirmation p95 inter-token latency with one request at a time is 130 ms" in verdict.summary


def rate(value, seconds=0.5):
    return seconds, {"requests_per_s": value}


RATE = {"constraints": [{"metric": "requests_per_s", "min_vs_baseline": 0.9}]}


def test_a_constraint_with_room_takes_one_round_and_has_an_interval():
    verdict, trials = run([(ngram(1), 0.5)], [1, rate(1.0)], **RATE)
    (check,) = trials[3].checks
    assert (verdict.name, check.marginal) == ("enable", False)
    assert 0.9 < check.low < check.value < check.high


@pytest.mark.parametrize(
    ("rates", "expected"), [([0.89, 1.02], "enable"), ([0.91, 0.8], "leave_off"), ([0.91, 0.9], "inconclusive")]
)
def test_a_constraint_in_doubt_gets_more_requests_and_is_never_judged_on_noise(rates, expected):
    verdict, trials = run([(ngram(1), 0.5)], [each for value in rates for each in (1, rate(value))], **RATE)
    assert (trials[3].checks[0].marginal, trials[5].checks[0].value) == (True, approx(sum(rates) / 2))
    assert verdict.name == expected
    assert ("by less than its noise" in verdict.summary) is (expected == "inconclusive")


@pytest.mark.parametrize(("searched", "expected"), [(0.85, "enable"), (0.6, "leave_off")])
def test_a_search_trial_that_misses_a_limit_by_noise_is_still_confirmed(searched, expected):
    study = spec(**RATE)
    trials = judged(study, measured(0, [1] * 10), measured(1, [0.5] * 10, requests_per_s=searched))
    confirmed(study, trials, lambda trial: ([0.5 if trial.speculative_config else 1] * 10, {"requests_per_s": 1}))
    assert decide(study, trials).name == expected


def test_a_leader_in_lasting_doubt_gives_way_to_the_runner_up():
    verdict, trials = run([(ngram(2), 0.5), (ngram(1), 0.6)], [1, rate(0.91), 1, rate(0.9), rate(1, 0.6)], **RATE)
    assert (verdict.name, trials[verdict.trial].speculative_config) == ("enable", ngram(1))


def test_a_limit_gets_up_to_five_rounds_while_they_would_settle_it():
    verdict, trials = run([(ngram(1), 0.5)], [1, rate(0.918)] * 4, **RATE)
    assert (verdict.name, [each.checks[0].marginal for each in trials[3::2]]) == ("enable", [True] * 3 + [False])


@pytest.mark.parametrize(("seconds", "first"), [(0.58, ngram(1)), (0.3, ngram(2))])
def test_a_config_near_a_limit_is_confirmed_first_only_for_a_lead_that_is_worth_its_rounds(seconds, first):
    near, clear = measured(1, [seconds] * 10, ngram(2), requests_per_s=0.91), measured(2, [0.6] * 10, ngram(1))
    order = contenders(spec(**RATE), judged(spec(**RATE), measured(0, [1] * 10), near, clear))
    assert order[0].speculative_config == first


def test_a_lag_widens_the_interval_of_the_figure_that_it_could_move():
    keys = {"constraints": [{"metric": "ttft_p95_ms", "max": 60}], "budget": {"starts": 4}}
    assert run([(ngram(1), 0.5)], [1, (0.5, {"lagged": {"ttft_p95_ms": 4}})], **keys)[0].name == "enable"
    assert run([(ngram(1), 0.5)], [1, (0.5, {"lagged": {"ttft_p95_ms": 13}})], **keys)[0].name == "inconclusive"


def test_a_baseline_that_misses_a_limit_by_noise_does_not_waive_the_gain():
    study = spec(constraints=[{"metric": "ttft_p95_ms", "max": 99.5}])
    trials = judged(study, measured(0, [1] * 10), measured(1, [1.2] * 10, ttft_p95_ms=50))
    confirmed(study, trials, lambda t: ([1.2] * 10, {"ttft_p95_ms": 50}) if t.speculative_config else ([1] * 10, {}))
    assert decide(study, trials).name == "inconclusive"


def scores_by_baselines(found):
    """The config's own server clears nothing, and the search's samples are lost."""
    return lambda step: {number: found for number in step.to_score if number > 1 and step.baseline is None}


@pytest.mark.parametrize(("logprob", "expected"), [(-2, "enable"), (-12, "leave_off")])
def test_answers_that_their_own_server_does_not_clear_are_scored_by_one_more_baseline(logprob, expected):
    found = [Score(True, Logprobs(logprob, logprob), Logprobs(-2, -2))] * 5
    verdict, trials = run([(ngram(1), 0.5)], [1, 0.5, 1], scores_by_baselines(found))
    assert (verdict.name, trials[3].fidelity.scored) == (expected, 5)
    assert ("5 answers scored" if expected == "enable" else "answers are unsound") in verdict.summary
    assert trials[1].state == ("complete" if expected == "enable" else "disqualified")


def test_without_scores_there_is_no_enable_unless_the_engine_cannot_score():
    verdict, _ = run([(ngram(1), 0.5)], [1, 0.5, 1, 0.5, 1], lambda step: {})
    assert (verdict.name, "no scoring has shown" in verdict.summary) == ("inconclusive", True)
    verdict, _ = run([(ngram(1), 0.5)], [(1, {"can_score": False}), 0.5], lambda step: {})
    assert (verdict.name, "the engine cannot score" in verdict.summary) == ("enable", True)


def calls(invalid, seconds=0.5, first=0):
    lines = {"tool_calls": list(range(first, first + invalid)), "structured_answers": []}
    return seconds, {"tool_calls": 10, "invalid_tool_calls": invalid, "invalid_lines": lines}


def rounds_with(invalid):
    return [each for n, count in enumerate(invalid) for each in (calls(0, 1), calls(count, first=10 * n))]


def test_a_lasting_doubt_about_answers_falls_on_the_drafter():
    searched = [(ngram(2), 0.5), (ngram(1), 0.55), (head(1), 0.6)]
    verdict, trials = run(searched, [*rounds_with([1, 1, 1]), calls(0, 0.6)])
    assert (verdict.name, trials[verdict.trial].speculative_config) == ("enable", head(1))
    assert result_text(trials[-2]).startswith("in doubt: 3 of its 30 tool calls are invalid")


@pytest.mark.parametrize(
    ("invalid", "expected"),
    [([0], "enable"), ([2, 2, 3], "leave_off"), ([1, 0, 0], "enable"), ([1, 1, 1], "inconclusive")],
)
def test_a_few_invalid_tool_calls_get_more_requests(invalid, expected):
    verdict, _ = run([(ngram(1), 0.5)], rounds_with(invalid))
    total = 10 * len(invalid)
    valid, spoilt = (
        f"{total - sum(invalid)} of {total} tool calls valid",
        f"{sum(invalid)} of its {total} tool calls are",
    )
    assert verdict.name == expected
    assert (valid if expected == "enable" else spoilt) in verdict.summary


@pytest.mark.parametrize(("first", "second", "expected"), [(300, 300, "enable"), (300, 99, "inconclusive")])
def test_a_slower_config_wins_only_if_the_baseline_always_breaks_a_constraint(first, second, expected):
    study = spec(constraints=[{"metric": "preemptions", "max": 100}])
    trials = judged(study, measured(0, [1] * 10, preemptions=first), measured(1, [1.2] * 10, preemptions=0))
    confirmed(study, trials, lambda trial: ([1.2] * 10, {"preemptions": 0 if trial.speculative_config else second}))
    assert decide(study, trials).name == expected


def test_one_bad_start_of_the_baseline_does_not_waive_the_gain():
    keys = {"constraints": [{"metric": "itl_p95_ms", "max": 125}]}
    verdict, _ = run([(ngram(1), 0.5)], [(1, {"itl_p95_ms": 126}), 1.2], **keys)
    assert (verdict.name, "only some of its starts" in verdict.summary) == ("inconclusive", True)


def test_a_throttled_start_is_repeated_once_and_never_counts_against_the_config():
    throttled = (0.5, {"throttled": True})
    assert run([(ngram(1), 0.5)], [1, throttled, 0.5])[0].name == "enable"
    for later in ([1, throttled, throttled], [throttled, throttled]):
        verdict, _ = run([(ngram(1), 0.5)], later)
        assert (verdict.name, "could not be confirmed" in verdict.summary) == ("inconclusive", True)


def test_a_trial_that_was_pruned_behind_a_leader_is_confirmed_when_that_falls():
    trials = judged(spec(), measured(0, [1] * 10), measured(1, [0.5] * 10), measured(2, [0.7] * 10, head(1)))
    trials[2].state, trials[2].feasible = "pruned", None
    confirmed(spec(), trials, lambda trial: ([0.7 if trial.speculative_config == head(1) else 1] * 10, {}))
    assert trials[decide(spec(), trials).trial].speculative_config == head(1)


def test_a_drafter_that_the_budget_never_reached_prevents_leave_off():
    study = spec(search_space=[ngram(1), head(1)])
    trials = judged(study, measured(0, [1] * 10), measured(1, [1.1] * 10))
    verdict = decide(study, trials, sampler_for(study, parse_space(study.search_space)).pending(trials))
    assert (verdict.name, "before eagle head k=1 was tried" in verdict.summary) == ("inconclusive", True)


def test_an_unconfirmed_winner_is_never_recommended():
    verdict, _ = run([(ngram(1), 0.2)], [], budget={"starts": 3})
    assert verdict.name == "inconclusive"


def test_a_baseline_from_an_earlier_run_is_not_paired_with_a_new_start():
    _, trials = run([(ngram(1), 0.5)], [1, 0.5])
    trials[3].state = "interrupted"
    confirmed(spec(budget={"starts": 4}), trials, lambda trial: ([0.5 if trial.speculative_config else 1] * 10, {}))
    assert [(trial.speculative_config, trial.against) for trial in trials[4:]] == [(None, None), (ngram(1), 4)]


def test_among_equals_less_memory_wins_and_then_the_shallower():
    entries = [(None, 1, 100), (head(2), 0.5, 70), (ngram(6), 0.502, 100), (ngram(4), 0.504, 99), (ngram(1), 0.51, 100)]
    trials = [measured(n, [each] * 10, config, kv_cache_tokens=kv) for n, (config, each, kv) in enumerate(entries)]
    order = contenders(spec(), judged(spec(), *trials))
    assert [trial.speculative_config for trial in order] == [ngram(4), ngram(6), head(2), ngram(1)]


def test_a_weighted_objective_is_the_geometric_mean_of_its_loads():
    loads = [{"name": name, "concurrency": 1} for name in "abc"]
    study = spec(loads=loads, objective={"weights": {"a": 3, "b": 1}})
    trials = [measured(0, [1] * 10), measured(1, [0.5] * 10)]
    for trial, seconds in zip(trials, (8, 16), strict=True):
        trial.loads["b"] = measured(0, [seconds] * 10).loads["a"]
    gain = judged(study, *trials)[1].gain
    assert (gain.load, gain.ratio, study.confirmed_loads) == ("a+b", approx(2**0.5), ["a", "b"])
