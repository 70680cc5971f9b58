"""What the search makes of a probed start, and when it ends a load early."""

import numpy as np
import pytest
from msgspec.structs import replace
from pytest import approx

from benchmarks.world import PROBEABLE, World
from benchmarks.world_study import Question
from tests.search.studies import in_optuna, measured, spec
from tests.support import ngram
from tests.timings import summary, timing
from tuner.engine.probe import Step
from tuner.search.budget import has_time, starts_left
from tuner.search.guided.curve import Curve
from tuner.search.guided.depths import Drafting, batch_of, depth_figures, drafting_of, with_whole_loads
from tuner.search.guided.early_end import EarlyEnd
from tuner.search.guided.opening import replayed_ceiling, speed_to_beat
from tuner.search.search import sampler_for
from tuner.study.metrics import SUSTAINED, Capacity, Metrics
from tuner.study.results import DepthFigures, ServerFacts, Trial
from tuner.study.schema import Budget
from tuner.study.space import BASELINE, DEPTH, SCHEDULE, config_key, drafter_of, parse_space


def step(depth, ms, batch=1, drafted=None, accepted=0, steady=True):
    return Step(depth, steady, batch, 0, depth * batch if drafted is None else drafted, accepted, ms)


def test_a_cost_leaves_out_prefills_pauses_and_the_tail_of_a_wave_and_is_taken_at_one_batch():
    steps = [step(depth, 10 + batch * depth, batch) for depth, batch in [(1, 8), (1, 9), (1, 9), (4, 9), (4, 10)] * 4]
    steps += [step(1, 25, 9, steady=False), step(4, 900, 9), step(4, 12, 2)]
    figures = depth_figures("a", steps, {1: Drafting(1.5, 1), 4: Drafting(3, 4)}, 10)
    assert [(each.depth, each.batch, each.step_ms) for each in figures] == [(1, 9, approx(19)), (4, 9, approx(46))]
    assert [each.gain for each in figures] == approx([15 / 19, 30 / 46])


def test_a_lookups_cost_is_for_as_many_drafts_as_it_finds_at_a_fixed_depth():
    """While the depth switches, nine steps in ten find a draft. At a fixed depth one in four does."""
    steps = [step(8, 10 + drafted, drafted=drafted) for drafted in [8] * 9 + [0]]
    (figures,) = depth_figures("a", steps, {8: Drafting(2, 2)}, None)
    assert (figures.step_ms, figures.gain) == (approx(12), None)


def test_a_depth_that_was_never_timed_leaves_the_load_without_figures():
    assert depth_figures("a", [step(1, 10)], {1: Drafting(), 2: Drafting()}, 10) == []


def test_drafts_that_are_accepted_past_the_end_of_an_answer_do_not_count():
    steps = [step(4, 50, drafted=0, steady=False), step(4, 10, accepted=4), step(4, 10, accepted=4)]
    assert drafting_of(steps, [timing(0, chunks=[(0.01, 5), (0.01, 2)])]) == Drafting(3.5, 4)


@pytest.mark.parametrize(
    ("load", "batch"),
    [
        ({}, 20),
        ({"concurrency": 60}, 60),
        ({"capacity": Capacity(low=1, high=2, limit=None, output_tokens_per_request=9, steps=[])}, 60),
    ],
)
def test_quicker_answers_shrink_the_probed_batch_only_at_a_fixed_rate(load, batch):
    assert batch_of(Metrics(mean_in_flight=60, **load), [Drafting(4, 5)]) == batch


@pytest.mark.parametrize(("lost_s", "minutes", "goes_on"), [(1, 2.5, False), (600, 3.5, True)])
def test_an_interrupted_baseline_has_no_bearing_on_the_time_for_a_further_depth(lost_s, minutes, goes_on):
    trials = [Trial(0, "baseline", BASELINE, "interrupted", duration_s=lost_s)]
    trials.append(Trial(1, "baseline", BASELINE, "complete", duration_s=60))
    assert has_time(spec(budget={"minutes": minutes}), trials) is goes_on


def test_a_long_probed_start_does_not_make_the_plain_starts_after_it_seem_long():
    trials = [Trial(0, "baseline", BASELINE, "complete", duration_s=60)]
    trials.append(Trial(1, "search", BASELINE, "complete", duration_s=240, server=ServerFacts(probed=True)))
    assert starts_left(Budget(minutes=10), trials) == 5
    engines = [{}, {"tune": {"--max-num-seqs": [8]}}]
    assert [has_time(spec(budget={"minutes": 10}, engine=each), trials) for each in engines] == [True, False]


def predicted_rate(depth, queue_ms):
    """Depth 3 doubles both the tokens of a step and the rate. Half of the baseline's latency is its first token's."""
    loads = []
    for rate, chunks in ((10, [(0.05, 1)] * 10), (20, [(0.05, 2)] * 5)):
        loads.append(load := summary([timing(place, place, ttft_s=0.5, chunks=chunks) for place in range(10)]))
        load.metrics.sustained_requests_per_s, load.metrics.queue_mean_ms = rate, queue_ms
    figures = [DepthFigures(k, "a", 8, 10, tokens, None) for k, tokens in [(0, 1), (1, 1.5), (3, 2)]]
    return Curve([(ngram(3), loads[1])], loads[0], {}, probed=figures).estimate(ngram(depth), SUSTAINED).value


def test_no_drafts_are_never_predicted_to_beat_the_baseline():
    assert predicted_rate(0, queue_ms=None) == approx(10)


def test_the_wait_in_the_queue_has_no_part_in_a_predicted_rate():
    assert predicted_rate(1, queue_ms=500) == approx(15)


def test_a_sample_that_copies_less_than_its_load_is_scaled_to_the_depth_that_had_the_load():
    sampled = [
        DepthFigures(depth, "a", 1, 10, tokens, tokens) for depth, tokens in ((0, 1), (1, 1.8), (2, 1.9), (4, 2))
    ]
    whole = measured(4, [1] * 5, chunk_gap_mean_ms=30, itl_mean_ms=10)
    figures = with_whole_loads(sampled, [whole])
    assert [each.tokens_per_step for each in figures] == [each.gain for each in figures] == approx([1, 2, 2.8, 3])


def ends_early(metric, speed, seed):
    """After how many of 100 requests a trial that needs 1.5x is cut. Lengths vary widely, and so does its gain."""
    random = np.random.default_rng(seed)
    seconds = random.lognormal(0, 0.5, 100)
    baseline = measured(0, seconds).loads["a"]
    ours = measured(1, random.permutation(seconds) / speed if speed >= 1.5 else seconds / speed).loads["a"].timings
    early = EarlyEnd(spec(objective={"metric": metric}), baseline, 1.5)
    return next((count for count in range(1, 100, 3) if early.is_clear(ours[:count], 0)), None)


@pytest.mark.parametrize("metric", ["e2e_p50_ms", "e2e_mean_ms", "requests_per_s"])
def test_a_load_ends_early_for_a_clear_loser_and_not_for_an_equal_however_often_one_looks(metric):
    assert ends_early(metric, 0.8, seed=0) < 40
    assert sum(ends_early(metric, 1.5, seed) is not None for seed in range(30)) == 0


def test_quick_requests_that_overtake_an_open_one_end_no_load():
    baseline, ours = measured(0, [1] * 50).loads["a"], measured(1, [9] * 50).loads["a"].timings
    early = EarlyEnd(spec(objective={"metric": "e2e_mean_ms"}), baseline, 1.5)
    assert (early.is_clear(ours[1:], 0), early.is_clear(ours[:5], 0)) == (False, True)
    assert early.outcome(ours[:5])[0].ratio == approx(1 / 9)


def test_a_trial_that_was_cut_short_is_pruned_in_optunas_copy():
    cut = measured(1, [9] * 5)
    cut.state, cut.loads = "pruned", {}
    assert [each.state.name for each in in_optuna(spec(), [measured(0, [1] * 5), cut]).trials] == ["PRUNED"]


def test_no_load_ends_early_on_a_metric_of_chunks():
    baseline, ours = measured(0, [1] * 50).loads["a"], measured(1, [9] * 50).loads["a"].timings
    assert not EarlyEnd(spec(objective={"metric": "itl_p95_ms"}), baseline, 1.5).is_clear(ours[:40], 0)


@pytest.fixture(scope="module")
def constrained():
    """A world in which the fastest depths break a limit on throughput, and ngram is far behind."""
    question = Question(World(24, 0.005))
    return question, *question.run("guided", 24)


def test_each_drafter_has_one_start_in_which_the_search_works_down_to_a_feasible_depth(constrained):
    question, trials, verdict = constrained
    searched = [each for each in trials if each.role == "search"]
    starts = [each for each in searched if each.has_own_start]
    assert len(starts) == len({drafter_of(each.speculative_config) for each in starts}) == 2 < len(searched)
    assert all({each.depth for each in start.depths} == set(range(9)) for start in starts)
    assert not question.feasible(starts[0].speculative_config)
    assert verdict.name == "enable" and question.feasible(trials[verdict.trial].speculative_config)
    assert not any(each.server.probed for each in trials if each.role != "search")


def test_a_lookup_that_cannot_win_gets_no_start_and_the_verdict_says_why(constrained):
    question, trials, verdict = constrained
    ceiling = max(trials[0].offline["typical"].values())
    assert f"ngram needed no start: on the baseline's answers it yields at most {ceiling:.2f} tokens" in verdict.summary
    best = max(question.gain(each) for each in question.world.configs if each["method"] == "ngram")
    assert best < question.gain(trials[verdict.trial].speculative_config)


@pytest.mark.parametrize(
    ("method", "fields", "ceiling"),
    [
        ("ngram", {}, 1.5),
        ("suffix", {}, None),
        ("ngram", {"called_tool": True}, None),
        ("ngram", {"prompt_tokens": 30_000}, None),
    ],
)
def test_a_replay_that_may_understate_a_lookup_sets_no_ceiling(method, fields, ceiling):
    baseline, config = measured(0, [1] * 10), {"method": method, DEPTH: 4}
    baseline.offline = {"a": {config_key(config): 1.5}}
    baseline.loads["a"].timings = [replace(each, **fields) for each in baseline.loads["a"].timings]
    assert replayed_ceiling(spec(), baseline, [config]) == ceiling


def test_a_lookup_is_started_once_the_leader_has_fallen(constrained):
    question, trials, _ = constrained
    searched = [each for each in trials if each.role != "confirmation"]
    fallen = [replace(each, state="disqualified", feasible=False) if each.number else each for each in searched]
    sampler = sampler_for(question.spec, parse_space(question.spec.search_space), (), PROBEABLE)
    assert (sampler.pending(searched), sampler.pending(fallen)["method"]) == (None, "ngram")


@pytest.mark.parametrize("metric", ["e2e_p95_ms", "ttft_p50_ms", "goodput_per_s", "sustained_requests_per_s"])
def test_no_drafter_is_passed_over_where_the_objective_can_gain_more_than_decoding(metric):
    baseline, leader = measured(0, [1] * 10), measured(1, [0.5] * 10)
    assert speed_to_beat(spec(objective={"metric": "e2e_p50_ms"}), baseline, leader) == approx(2)
    assert speed_to_beat(spec(objective={"metric": metric}), baseline, leader) == 0


def test_a_drafter_that_the_probe_finds_far_behind_gets_no_loads():
    trials, _ = Question(World(74, 0.005)).run("guided", 24)
    (behind,) = [each for each in trials if (each.speculative_config or {}).get("method") == "mtp"]
    assert (behind.state, behind.loads, behind.gain, len(behind.depths) > 8) == ("pruned", {}, None, True)


def test_a_drafter_that_cannot_be_probed_begins_near_the_depth_that_suits_the_others():
    trials, _ = Question(World(100, 0.005)).run("guided", 24)
    opened = [(each.speculative_config["method"], each.speculative_config[DEPTH]) for each in trials[1:4]]
    assert opened == [("eagle3", 1), ("draft_model", 1), ("medusa", 1)]


def test_further_depths_cost_no_start_of_the_budget(constrained):
    trials = constrained[1]
    assert starts_left(Budget(starts=24), trials) == 24 - sum(each.has_own_start for each in trials) > 24 - len(trials)


def test_a_schedule_is_measured_in_the_start_that_found_it():
    trials, _ = Question(World(47, 0.005)).run("guided", 24)
    (scheduled,) = [each for each in trials if each.role == "search" and SCHEDULE in each.speculative_config]
    depths = [depth for _, _, depth in scheduled.speculative_config[SCHEDULE]]
    assert (scheduled.has_own_start, depths[0]) == (False, scheduled.speculative_config[DEPTH])
    assert depths == sorted(set(depths), reverse=True)
