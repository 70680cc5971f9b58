"""Why a study came out as it did, and what a reader must know before trusting its figures."""

import itertools
import math
from dataclasses import dataclass

from tuner.report.figures import cache_hit_rate, shared_load, shared_loads
from tuner.search.confirmation import search_trial_of
from tuner.search.noise import PRIOR, measured_noise, unequal_conditions
from tuner.search.verdict import unmeasured_text
from tuner.study.metrics import Metrics, RequestMetrics
from tuner.study.names import at_load, family_name, metric_at, segment_name, sentence
from tuner.study.results import Study, Trial, baseline_of
from tuner.study.schema import StudySpec
from tuner.study.wording import candidate_label, counted, number_text, speed_text

SIMULATED = "Simulated: these figures come from the simulator and say nothing about a real server."

_LOW_TOKENS_PER_STEP = 1.3
_PREFILL_DOMINATES = 0.4
_NOTABLE = 0.03
_MIN_SEGMENT = 5
_SEGMENTS_SHOWN = 3
# The gain lies in a segment whose speed-up is this many times that of its counterpart.
_CONTRAST = 1.1
_CONTRASTED = ("calls_a_tool", "structured_output", "reasoning", "context_tokens")
_CACHE_LOSS = 0.05
_TOKENS_A_BASELINE_CHUNK = 1.05
_IDLE = 0.1


@dataclass(frozen=True)
class BreakEven:
    """Where, between a lighter and a heavier load, speculation stops paying."""

    in_flight: float
    """The baseline's requests in flight at which speculation stops paying, interpolated between two loads."""
    gains_at: str
    loses_at: str


@dataclass(frozen=True)
class SegmentGain:
    load: str
    kind: str
    name: str
    requests: int
    ratio: float


@dataclass(frozen=True)
class Explanation:
    sentences: list[str]
    break_even: BreakEven | None
    worse_segments: list[SegmentGain]


def explain(study: Study) -> Explanation:
    """Explain the candidate that the verdict names, from its search trial, which covers every load."""
    baseline, featured = baseline_of(study.trials), study.featured
    trial = search_trial_of(study.trials, featured) if featured else None
    if not baseline or not trial or not trial.speculative_config or not trial.gain or not trial.loads:
        return Explanation([], None, [])
    gains = gains_by_load(trial, baseline)
    crossing, shared = break_even(gains, baseline), shared_load(study, trial)
    segments = segment_gains(trial, baseline)
    worse = [each for each in segments if each.ratio < 1 - _NOTABLE]
    spec, load = study.spec, shared or study.spec.main_load
    ours, theirs = trial.loads[load].metrics, baseline.loads[load].metrics
    sentences = [
        shared and _steps(candidate_label(trial.candidate), at_load(spec, load), ours, theirs),
        shared and _prefill(at_load(spec, load), theirs),
        _loads(spec, gains, crossing),
        _saturation(spec, trial, baseline),
        _memory(ours, theirs),
        *(_where_it_gains(spec, kind, segments, load) for kind in _CONTRASTED),
        _segments(spec, worse, gains),
        _fidelity(trial),
    ]
    return Explanation([each for each in sentences if each], crossing, worse)


def _speed_up(ours: RequestMetrics, theirs: RequestMetrics) -> float | None:
    """The gain in mean end-to-end time. Per token where both counted them, since sampled answers differ in length."""
    if not (ours.e2e_mean_ms and theirs.e2e_mean_ms):
        return None
    if not (ours.output_tokens and theirs.output_tokens) or "output_tokens" in ours.approximate + theirs.approximate:
        return theirs.e2e_mean_ms / ours.e2e_mean_ms
    mine = ours.e2e_mean_ms * (ours.completed / ours.output_tokens)
    return theirs.e2e_mean_ms * (theirs.completed / theirs.output_tokens) / mine


def gains_by_load(trial: Trial, baseline: Trial) -> dict[str, float]:
    """The trial's speed-up at each load, from the lightest to the heaviest."""
    names = sorted(shared_loads(trial), key=lambda name: baseline.loads[name].metrics.mean_in_flight)
    return {
        name: gain for name in names if (gain := _speed_up(trial.loads[name].metrics, baseline.loads[name].metrics))
    }


def break_even(gains: dict[str, float], baseline: Trial) -> BreakEven | None:
    """None unless the trial gains at every load up to some size, and at none beyond."""
    pays = [gain > 1 for gain in gains.values()]
    for (light, above), (heavy, below) in itertools.pairwise(gains.items()):
        if above > 1 >= below and pays == sorted(pays, reverse=True):
            low, high = (baseline.loads[name].metrics.mean_in_flight for name in (light, heavy))
            return BreakEven(low * (high / low) ** (math.log(above) / math.log(above / below)), light, heavy)
    return None


def segment_gains(trial: Trial, baseline: Trial) -> list[SegmentGain]:
    """The trial's speed-up in each segment that has enough requests, worst first."""
    found = []
    for load_name in shared_loads(trial):
        load = trial.loads[load_name]
        for kind, named in load.segments.items():
            for name, ours in named.items():
                theirs = baseline.loads[load_name].segments.get(kind, {}).get(name)
                is_part = _MIN_SEGMENT <= ours.completed < load.metrics.completed
                if theirs and is_part and (ratio := _speed_up(ours, theirs)):
                    found.append(SegmentGain(load_name, kind, name, ours.completed, ratio))
    return sorted(found, key=lambda segment: segment.ratio)


def _steps(label: str, where: str, ours: Metrics, theirs: Metrics) -> str | None:
    step, token, base = ours.chunk_gap_mean_ms, ours.itl_mean_ms, theirs.chunk_gap_mean_ms
    if not (step and token and base) or "output_tokens" in ours.approximate:
        return None
    # A tool parser sends no chunk for some steps, and then chunks say nothing of steps.
    if (ours.approximate or ours.answers_with_calls) and base > _TOKENS_A_BASELINE_CHUNK * (theirs.itl_mean_ms or 0):
        return None
    tokens, slowdown = step / token, step / base
    text = f"A step of {label} yields {tokens:.2f} tokens and takes {slowdown:.2f} times as long as the baseline's"
    return f"{text}, {where}{': too few drafts are accepted' * (tokens < min(slowdown, _LOW_TOKENS_PER_STEP))}."


def _prefill(where: str, theirs: Metrics) -> str | None:
    if not theirs.e2e_mean_ms or (share := (theirs.ttft_mean_ms or 0) / theirs.e2e_mean_ms) < _PREFILL_DOMINATES:
        return None
    return f"Prefill and queueing take {share:.0%} of the baseline's time {where}, and drafts do not shorten prefill."


def _loads(spec: StudySpec, gains: dict[str, float], crossing: BreakEven | None) -> str | None:
    listed = [f"{speed_text(gain)} {at_load(spec, name)}" for name, gain in gains.items()]
    if len(gains) < 2:
        alone = gains and not spec.slo_loads
        return f"It was measured only {at_load(spec, *gains)}, so other loads may differ." if alone else None
    near = crossing and number_text(float(f"{crossing.in_flight:.2g}"))
    ending = f" By interpolation it breaks even near {near} requests in flight." if near else ""
    return f"In the search, by mean response time per token, it was {', '.join(listed[:-1])} and {listed[-1]}.{ending}"


def _saturation(spec: StudySpec, trial: Trial, baseline: Trial) -> str | None:
    places = [
        at_load(spec, name)
        for name in shared_loads(trial)
        if trial.loads[name].metrics.saturated and not baseline.loads[name].metrics.saturated
    ]
    return f"It saturates the server {' and '.join(places)}, where the baseline keeps up." if places else None


def _memory(ours: Metrics, theirs: Metrics) -> str | None:
    mine, other = ours.kv_cache_tokens, theirs.kv_cache_tokens
    if not mine or not other or mine > other * (1 - _NOTABLE):
        return None
    return f"It costs {1 - mine / other:.0%} of the KV cache ({mine:,} tokens are left of {other:,})."


def _where_it_gains(spec: StudySpec, kind: str, segments: list[SegmentGain], main_load: str) -> str | None:
    """The segment of this kind with the most gain, if another has clearly less. `segments` are worst first."""
    by_load: dict[str, list[SegmentGain]] = {main_load: []}
    for each in segments:
        if each.kind == kind and each.name != "unknown":
            by_load.setdefault(each.load, []).append(each)
    found = next((each for each in by_load.values() if len(each) > 1), None)
    if not found or found[-1].ratio < max(1 + _NOTABLE, _CONTRAST * found[0].ratio):
        return None
    worst, best = found[0], found[-1]
    most = f"It gains most in {segment_name(kind, best.name)}: {speed_text(best.ratio)} {at_load(spec, best.load)}"
    return f"{most}, against {speed_text(worst.ratio)} in {segment_name(kind, worst.name)}."


def _segments(spec: StudySpec, worse: list[SegmentGain], gains: dict[str, float]) -> str | None:
    """The slower segments. Those at a load that is slower as a whole say least, and nothing if every load is."""
    if not worse or all(gain < 1 for gain in gains.values()):
        return None
    worse = sorted(worse, key=lambda each: gains.get(each.load, 1) < 1)
    shown = [segment_text(spec, each) for each in worse[:_SEGMENTS_SHOWN]]
    shown += [f"and {len(worse) - _SEGMENTS_SHOWN} more"] if len(worse) > _SEGMENTS_SHOWN else []
    return f"These requests were slower in the search: {'; '.join(shown)}."


def segment_text(spec: StudySpec, segment: SegmentGain) -> str:
    """Such as `prompts of 0-255 tokens with 8 requests at a time (1.20 times as slow, over 14 requests)`."""
    found = f"{speed_text(segment.ratio)}, over {counted(segment.requests, 'request')}"
    return f"{segment_name(segment.kind, segment.name)} {at_load(spec, segment.load)} ({found})"


def _fidelity(trial: Trial) -> str | None:
    if (found := trial.fidelity) is None or trial.state == "disqualified":
        return None
    sentences = []
    if found.greedy_match_rate is not None:
        sentences.append(f"{found.greedy_match_rate:.0%} of its greedy answers equal the baseline's.")
    if found.scored:
        sentences.append(
            f"The model gives {counted(found.scored, 'differing answer')} a log probability of {found.logprob:.2f} "
            f"per token, and the baseline's {found.baseline_logprob:.2f}."
        )
    return " ".join(sentences)


def load_caveats(metrics: Metrics) -> list[str]:
    """What makes a load's figures doubtful, as clauses."""
    caveats = []
    if lagged := metrics.lagged:
        names = ", ".join(dict.fromkeys(map(family_name, lagged)))
        caveats.append(f"the client throttled this load enough to move the figures marked `!` by over 5% ({names})")
    elif metrics.throttled:
        caveats.append("the client throttled this load, so its figures are not the server's")
    if metrics.saturated and not metrics.capacity:
        caveats.append("the server is saturated, so latencies grow with the length of the load")
    if metrics.peak_in_flight < (metrics.concurrency or 0):
        caveats.append(f"there were sessions for only {metrics.peak_in_flight} of {metrics.concurrency} streams")
    elif metrics.steady is False:
        caveats.append("there are too few requests for this concurrency, so rates include ramp-up and drain")
    if metrics.delayed_turns:
        caveats.append(f"{counted(metrics.delayed_turns, 'turn')} waited for an answer or a tool, lightening the load")
    if metrics.idle_share and metrics.idle_share >= _IDLE:
        idle = f"streams stood idle for {metrics.idle_share:.0%} of the time while their sessions waited for tools"
        caveats.append(f"{idle}, so the rates are not the server's most")
    if metrics.left_out:
        caveats.append(f"{counted(metrics.left_out, 'request')} too long for the baseline, left out of every config")
    if metrics.failed:
        commonest = next(iter(metrics.errors))
        caveats.append(f"{metrics.failed:,} of {counted(metrics.requests, 'request')} failed ({commonest})")
    if metrics.approximate:
        caveats.append("the server does not count tokens in each chunk, so per-token figures are approximate")
    if metrics.kv_cache_tokens is None:
        caveats.append("the server's /metrics are missing or partial, so some figures were not measured")
    return caveats


def study_caveats(study: Study) -> list[str]:
    """What makes the trials that the verdict rests on doubtful, as sentences."""
    caveats = []
    if study.simulated:
        caveats.append(SIMULATED)
    if study.verdict and study.reason:
        caveats.append(f"It was submitted again and did not go on: {study.reason}.")
    if (baseline := baseline_of(study.trials)) is None:
        return caveats
    if study.setup.engine_version is None:
        caveats.append("The engine did not report its version.")
    if (noise := measured_noise(study.trials).deviation) > PRIOR:
        caveats.append(
            f"Starts of one config differ by about {noise:.0%}. The confirmation's intervals include that, "
            "but the search's order may be wrong."
        )
    if lost := unmeasured_text(study.trials):
        caveats.append(lost)
    fallen = [each for each in study.trials if each.state == "disqualified" and each.fidelity and each.fidelity.scored]
    reasons = {candidate_label(trial.candidate): trial.reason for trial in fallen}
    caveats += [f"{label} was a leading config, but {reason}." for label, reason in reasons.items()]
    caveats += _cache_losses(study, baseline)
    caveats += _trial_caveats(study, baseline, known=[])
    if (featured := study.featured) and featured is not baseline:
        prefix = candidate_label(featured.candidate)
        caveats += [f"{prefix}: {each}" for each in _trial_caveats(study, featured, known=caveats)]
        if how := unequal_conditions(featured, baseline):
            caveats.append(f"{prefix} {how}, which may have slowed it.")
        if study.rechecked:
            caveats.append("Only the earlier study's leader was measured again.")
        if study.recommended and study.changes and not any(_is_scored(each, featured) for each in study.trials):
            caveats.append(
                f"{prefix}: the soundness of its answers was not measured. That needs /tokenize and prompt_logprobs "
                "from the engine."
            )
    return caveats


def _cache_losses(study: Study, baseline: Trial) -> list[str]:
    """A sentence for each config that finds less of the same prompts in the prefix cache than the baseline did."""
    sentences = []
    for trial in (each for each in study.trials if each.role == "search" and each.speculative_config):
        rates = [
            (theirs - ours, name, ours, theirs)
            for name in shared_loads(trial)
            if (ours := cache_hit_rate(trial, name)) is not None and (theirs := cache_hit_rate(baseline, name))
        ]
        if rates and max(rates)[0] >= _CACHE_LOSS:
            _, name, ours, theirs = max(rates)
            lowers = f"lowers the prefix-cache hit rate {at_load(study.spec, name)} from {theirs:.0%} to {ours:.0%}"
            why = (
                "so it computes more of each prompt again" if ours else "which vLLM bugs have done; try a newer release"
            )
            sentences.append(f"{candidate_label(trial.candidate)} {lowers}, {why}.")
    return sentences


def _is_scored(trial: Trial, like: Trial) -> bool:
    return trial.speculative_config == like.speculative_config and bool(
        trial.fidelity and trial.fidelity.scored is not None
    )


def _trial_caveats(study: Study, trial: Trial, known: list[str]) -> list[str]:
    spec = study.spec
    uses = [(spec.objective.metric, name) for name in spec.objective_weights]
    uses += [(check.metric, check.load) for check in trial.checks]
    caveats = [
        sentence(f"{at_load(spec, name)}, {each}")
        for name, load in trial.loads.items()
        for each in load_caveats(load.metrics)
    ]
    caveats += [
        f"There are too few samples for the {metric_at(spec, metric, name)}."
        for metric, name in dict.fromkeys(uses)
        if name in trial.loads and metric in trial.loads[name].metrics.few_samples
    ]
    return [each for each in [*trial.warnings, *caveats] if each not in known]
