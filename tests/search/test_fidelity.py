import json
import random

import pytest

from tests.search.studies import judged, measured, spec
from tests.support import ROOT, ngram
from tests.timings import summary, timing
from tuner.search.fidelity import Score, apply_scores, departure, loops

PROSE = "The harbour was quiet that morning, and nobody had yet noticed that the ferry had left without its captain. "


@pytest.mark.parametrize("answer", ["!" * 48, " the" * 30, PROSE + "and so on, " * 60, "哈" * 50, "\n" * 100])
def test_an_answer_that_ends_in_a_loop(answer):
    assert loops(answer)


def test_sound_answers_do_not_loop():
    rows = map(json.loads, (ROOT / "traces" / "code_and_json.jsonl").read_text().splitlines())
    texts = [message["content"] for row in rows for message in row["body"]["messages"]]
    texts += ["", "yes", PROSE, "-" * 80 + PROSE, json.dumps([{"id": n * 37, "name": f"item {n}"} for n in range(40)])]
    assert not any(map(loops, texts))


def load(lengths, looped=0, **fields):
    found = summary([timing(position, output_tokens=each, **fields) for position, each in enumerate(lengths)])
    found.metrics["looped"] = looped
    return found


@pytest.mark.parametrize(("ours", "theirs", "departs"), [(40, 0, True), (10, 0, True), (2, 0, False), (24, 18, False)])
def test_loops_are_compared_with_the_baselines(ours, theirs, departs):
    assert bool(departure("a", load([50] * 40, ours), load([50] * 40, theirs))) == departs


def test_lengths_depart_by_a_shift_but_not_by_sampling():
    draws = random.Random(0)

    def sampled(count, scale=1):
        return load([int(scale * draws.lognormvariate(5, 0.6)) for _ in range(count)])

    assert not any(departure("a", sampled(count), sampled(count)) for count in (5, 10, 30, 100) * 25)
    assert "times as long" in departure("a", sampled(100, 0.5), sampled(100))
    assert "3.82 times as long" in departure("a", load([64] * 8), load([16] * 8))
    assert departure("a", load([16] * 8, counted="none"), load([64] * 8)) is None


def scored(scores):
    other = {"method": "eagle", "model": "head", "num_speculative_tokens": 1}
    trials = judged(
        spec(), *(measured(n, [1] * 5, config) for n, config in enumerate([None, ngram(1), ngram(2), other]))
    )
    apply_scores(trials, {1: scores})
    return [trial.state for trial in trials[1:]]


def test_a_clear_drop_disqualifies_a_config_at_every_depth_even_in_one_kind_of_request():
    sound = [Score(True, -0.4, -0.4)] * 8
    for drop in ([Score(False, -13, -2.2)], [Score(False, -3.2, -2.2)] * 8, [Score(True, -11, -1)] * 2):
        assert scored(sound + drop) == ["disqualified", "disqualified", "complete"]


def test_sound_samples_that_merely_differ_pass():
    assert scored([Score(False, -3.5, -0.2)])[0] == "complete"
    draws = random.Random(0)
    for count in (0, 1, 2, 4, 8) * 20:
        assert scored([Score(False, draws.gauss(-2, 0.4), draws.gauss(-2, 0.4)) for _ in range(count)])[0] == "complete"
