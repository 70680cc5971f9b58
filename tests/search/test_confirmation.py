import random

import pytest
from pytest import approx

from tests.search.studies import confirmed, judged, measured, spec
from tests.support import ngram
from tuner.search.confirmation import contenders
from tuner.search.noise import ANCHOR
from tuner.search.optimizer import strategy_of
from tuner.search.verdict import decide
from tuner.study.space import parse_space


def head(depth):
    return {"method": "eagle", "model": "head", "num_speculative_tokens": depth}


def run(searched, later, **keys):
    """`searched` is each config with its latency. `later` is the latency of each confirmation, or that and metrics."""
    study, later = spec(**keys), iter(later)

    def seconds(_trial):
        each = next(later)
        return ([each[0]] * 10, each[1]) if isinstance(each, tuple) else ([each] * 10, {})

    trials = [measured(number, [each] * 10, config) for number, (config, each) in enumerate([(None, 1), *searched])]
    trials = confirmed(study, judged(study, *trials), seconds)
    assert next(later, None) is None
    return decide(study, trials), trials


def confirmations(trials):
    return [trial.speculative_config for trial in trials if trial.role == "confirmation"]


def test_the_gain_on_offer_is_the_confirmations_and_not_the_searchs():
    verdict, trials = run([(ngram(1), 0.4)], [1, 0.5])
    assert (verdict.name, verdict.trial, trials[3].against, trials[3].gain.ratio) == ("enable", 3, 2, approx(2))


def test_the_interval_widens_with_the_difference_between_the_baseline_starts():
    (_, quiet), (_, noisy) = (run([(ngram(1), 0.4)], [(1, {ANCHOR: ms}), 0.5]) for ms in (10, 10.6))
    # The floor of 1% a start, at Student's t for two degrees of freedom.
    assert quiet[3].gain.low == approx(2 / 1.0627, rel=0.001)
    assert noisy[3].gain.low == approx(2 / 1.2, rel=0.01)


def test_a_gain_near_the_noise_gets_more_starts_if_there_are_any():
    verdict, trials = run([(ngram(1), 0.96)], [1, 0.96, 1, 0.96])
    assert (verdict.name, confirmations(trials)) == ("enable", [None, ngram(1)] * 2)
    verdict, _ = run([(ngram(1), 0.96)], [1, 0.96], budget={"starts": 5})
    assert verdict.name == "inconclusive"
    assert "2 more starts" in verdict.summary


def test_starts_that_keep_disagreeing_end_without_an_answer():
    later = [(1, {ANCHOR: 11}), 0.93, (1, {ANCHOR: 9}), 0.97, (1, {ANCHOR: 10.5}), 0.9]
    verdict, _ = run([(ngram(1), 0.9)], later)
    assert verdict.name == "inconclusive"
    assert "quieter machine" in verdict.summary


def test_a_confirmation_on_a_loud_machine_does_not_refute_the_search():
    verdict, _ = run([(ngram(1), 0.7)], [(1, {ANCHOR: 18}), 1.1], budget={"starts": 4})
    assert (verdict.name, "quieter machine" in verdict.summary) == ("inconclusive", True)


def test_no_start_is_spent_on_doubt_that_comes_from_the_requests():
    study, draws = spec(objective={"metric": "e2e_mean_ms"}), random.Random(3)
    uneven = [0.2, 1.7] * 5
    trials = judged(study, measured(0, [1] * 10), measured(1, uneven))
    confirmed(study, trials, lambda trial: (draws.sample(uneven, 10) if trial.speculative_config else [1] * 10, {}))
    assert len(trials) == 4
    assert "more requests" in decide(study, trials).summary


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
    assert "in its confirmation itl_p95_ms at a is 130" in verdict.summary


@pytest.mark.parametrize(("limit", "marginal"), [(51, True), (60, False)])
def test_a_constraint_that_passes_within_its_noise_is_marginal(limit, marginal):
    verdict, trials = run([(ngram(1), 0.5)], [1, 0.5], constraints=[{"metric": "itl_p95_ms", "max": limit}])
    assert (verdict.name, trials[3].checks[0].marginal, "Marginal" in verdict.summary) == ("enable", marginal, marginal)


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
    verdict = decide(study, trials, strategy_of(study, parse_space(study.search_space), ())[0].pending(trials))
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
