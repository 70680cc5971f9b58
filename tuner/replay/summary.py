"""Turn a load's timings into its metrics. Only completed requests give latencies, tokens and rates."""

from collections import Counter

import numpy as np

from tuner.replay.collect import Replayed
from tuner.replay.rates import duration_s, peak_in_flight, steady_seconds, unsaturated_seconds
from tuner.replay.saturation import MIN_REQUESTS, delayed_turns, saturated, stalled_s
from tuner.replay.segments import Lengths, by_segment
from tuner.study.latency import PER_CHUNK, samples_ms, statistics
from tuner.study.metrics import LATENCIES, LATENCY_METRICS, STATISTICS
from tuner.study.results import LoadResult, Metrics
from tuner.study.timing import Timing
from tuner.workload.request import LoadPlan

# A tail percentile needs two samples beyond it to be more than the maximum.
_MIN_SAMPLES = {"p50": 5, "p95": 40, "p99": 200}
_LAG_FLOOR_MS = 5.0
_LAG_SHARE_OF_TTFT = 0.05


def summarize(plan: LoadPlan, replayed: Replayed, timings: list[Timing], lengths: Lengths) -> LoadResult:
    """Summarise `timings`, those of `replayed` that count."""
    if plan.concurrency:
        seconds = steady_seconds(plan, replayed, timings)
        loop: Metrics = {"steady": seconds is not None, "saturated": None, "delayed_turns": None}
    else:
        overloaded = saturated(plan, timings)
        seconds = None if overloaded or len(timings) < MIN_REQUESTS else unsaturated_seconds(plan, timings)
        loop = {"steady": None, "saturated": overloaded, "delayed_turns": delayed_turns(plan, timings)}
    seconds = seconds or duration_s(timings) or float("inf")
    metrics = _figures(timings, seconds, replayed)
    lags_ms = [max(0.0, timing.sent_s - timing.due_s) * 1000 for timing in timings if timing.sent_s is not None]
    lag_ms = float(np.percentile(lags_ms, 99)) if lags_ms else None
    ttft_ms = metrics["ttft_p50_ms"]
    metrics |= {
        **loop,
        "duration_s": duration_s(timings),
        "stalled_s": stalled_s(timings, replayed.cut_token_s),
        "concurrency": plan.concurrency,
        "peak_in_flight": peak_in_flight(timings),
        "mean_in_flight": _mean_in_flight(plan, timings),
        "send_lag_p99_ms": lag_ms,
        "throttled": bool(lag_ms and ttft_ms and lag_ms > max(_LAG_FLOOR_MS, _LAG_SHARE_OF_TTFT * ttft_ms)),
        "client_processes": replayed.processes,
        "errors": dict(Counter(timing.error for timing in timings if timing.error).most_common(5)),
    }
    segments = {
        kind: {name: _figures(members, seconds, replayed) for name, members in named.items()}
        for kind, named in by_segment(plan, timings, lengths).items()
    }
    return LoadResult(metrics, segments, replayed.timings)


def _mean_in_flight(plan: LoadPlan, timings: list[Timing]) -> float:
    if plan.concurrency:
        return peak_in_flight(timings)
    return sum(each.end_s - each.sent_s for each in timings if each.sent_s is not None) / (duration_s(timings) or 1)


def _figures(timings: list[Timing], seconds: float, replayed: Replayed) -> Metrics:
    completed = [timing for timing in timings if timing.outcome == "completed"]
    failed = len(timings) - len(completed)
    output_tokens = sum(timing.output_tokens for timing in completed)
    return {
        "requests": len(timings),
        "completed": len(completed),
        "failed": failed,
        "timeouts": sum(timing.outcome == "timeout" for timing in timings),
        "error_rate": failed / len(timings) if timings else None,
        "output_tokens": output_tokens,
        "requests_per_s": len(completed) / seconds,
        "output_tokens_per_s": output_tokens / seconds,
        "goodput_per_s": sum(timing.position not in replayed.over_limit for timing in completed) / seconds,
        **_latencies(completed, replayed),
        **_acceptance(completed),
        "approximate": _approximate(completed),
    }


def _latencies(completed: list[Timing], replayed: Replayed) -> Metrics:
    metrics: Metrics = {}
    few_samples = []
    sampled = [timing for timing in completed if replayed.sampled(timing)]
    for latency in LATENCIES:
        values, weights = samples_ms(sampled if latency in PER_CHUNK else completed, latency)
        found = statistics(values, weights) if len(values) else {}
        for statistic in STATISTICS:
            name = f"{latency}_{statistic}_ms"
            metrics[name] = found.get(statistic)
            if 0 < len(values) < _MIN_SAMPLES.get(statistic, 0):
                few_samples.append(name)
    return metrics | {"few_samples": few_samples}


def _acceptance(completed: list[Timing]) -> Metrics:
    drafts = sum(timing.drafts or 0 for timing in completed)
    proposed = sum(timing.draft_tokens or 0 for timing in completed)
    accepted = sum(timing.accepted_tokens or 0 for timing in completed)
    return {
        "acceptance_rate": accepted / proposed if proposed else None,
        "acceptance_length": 1 + accepted / drafts if drafts else None,
    }


def _approximate(completed: list[Timing]) -> list[str]:
    counted = {timing.counted for timing in completed}
    per_token = [name for name, (latency, _) in LATENCY_METRICS.items() if latency in ("itl", "tpot")]
    if "none" in counted:
        return [*per_token, "output_tokens", "output_tokens_per_s"]
    return [name for name in per_token if name.startswith("itl")] if "total" in counted else []
