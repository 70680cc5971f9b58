"""What a worker does with answers: sample them, replay lookup proposers over them, and score them."""

import hashlib
import random
from collections import Counter
from typing import Any

import msgspec

from tuner.engine.scorer import Scorer
from tuner.plan.estimate.offline import steps_per_request
from tuner.runner.job import Job
from tuner.search.fidelity import Score
from tuner.study.answers import Answer, Differing
from tuner.study.space import SpeculativeConfig, config_key
from tuner.workload.request import LoadPlan

_SAMPLED_OF_A_KIND = 32
_OPENING_CHARACTERS = 600
# Scoring holds logits for a whole prompt, which a long one could not afford.
_MAX_SCORED_BYTES = 16_000
_REPLAYED_OF_A_LOAD = 200
_MAX_LOOKUPS = 200


def sample(plans: dict[str, LoadPlan], texts: dict[str, dict[int, str]], whole: bool) -> list[Answer]:
    """A digest of each answer, and the opening of some: the same ones in every trial."""
    sends = [(name, send) for name, plan in plans.items() for send in plan.sends]
    sends.sort(key=lambda each: (max(each[1].request.body[1], _MAX_SCORED_BYTES), hash((each[1].request.line, 0))))
    answers, seen = [], Counter[bool]()
    for name, send in sends:
        greedy = send.request.temperature == 0
        seen[greedy] += 1
        if (text := texts.get(name, {}).get(send.position)) is not None:
            opening = text[:_OPENING_CHARACTERS] if seen[greedy] <= _SAMPLED_OF_A_KIND else None
            digest = hashlib.sha256(text.encode()).hexdigest()[:16]
            answers.append(Answer(name, send.position, greedy, digest, opening, text if whole and opening else None))
    return answers


def replay_offline(
    job: Job, scorer: Scorer, texts: dict[str, dict[int, str]], configs: list[SpeculativeConfig]
) -> dict[str, dict[str, float]]:
    """By load and config, the tokens per step on these answers. Empty if the server cannot tokenise."""
    configs = random.Random(job.spec.seed).sample(configs, min(len(configs), _MAX_LOOKUPS))
    exchanges: list[tuple[Any, Any]] = []
    spans = {}
    # In the order sent, since suffix remembers earlier loads.
    for name, answers in texts.items():
        start = len(exchanges)
        for position in sorted(answers)[:_REPLAYED_OF_A_LOAD]:
            prompt = scorer.prompt_ids(_body(job, name, position))
            if prompt and answers[position] and (answer := scorer.text_ids(answers[position])):
                exchanges.append((prompt, answer))
        spans[name] = slice(start, len(exchanges))
    steps = steps_per_request(exchanges, configs, job.engine_version) if exchanges else []
    return {
        name: {
            config_key(config): tokens / sum(counts[span])
            for config, counts in zip(configs, steps, strict=True)
            if counts
        }
        for name, span in spans.items()
        if (tokens := sum(len(answer) - 1 for _, answer in exchanges[span]))
    }


def score(job: Job, scorer: Scorer, to_score: dict[int, list[Differing]]) -> dict[int, list[Score]]:
    """A trial whose differing answers could not be scored is left out."""
    known: dict[Answer, float | None] = {}

    def logprob(answer: Answer) -> float | None:
        if answer not in known:
            body = _body(job, answer.load, answer.position)
            prompt, tokens = scorer.prompt_ids(body), scorer.text_ids(answer.opening or "")
            known[answer] = scorer.mean_logprob(body, prompt, tokens) if prompt and tokens else None
        return known[answer]

    scores = {}
    for number, pairs in to_score.items():
        both = [(ours.greedy, logprob(ours), logprob(theirs)) for ours, theirs in pairs]
        found = [
            Score(greedy, ours, theirs) for greedy, ours, theirs in both if ours is not None and theirs is not None
        ]
        if found or not pairs:
            scores[number] = found
    return scores


def _body(job: Job, load: str, position: int) -> dict[str, Any]:
    body: dict[str, Any] = msgspec.json.decode(job.bodies.read(job.loads[load].sends[position].request.body))
    return body
