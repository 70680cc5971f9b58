"""The names of metrics, and which way is better. docs/metrics.md defines them."""

LATENCIES = ("ttft", "tpot", "itl", "chunk_gap", "e2e")
PERCENTILES = {"p50": 50, "p95": 95, "p99": 99}
STATISTICS = (*PERCENTILES, "mean")

LATENCY_METRICS = {
    f"{latency}_{statistic}_ms": (latency, statistic) for latency in LATENCIES for statistic in STATISTICS
}
RATE_METRICS = ("requests_per_s", "output_tokens_per_s", "goodput_per_s")
OBJECTIVE_METRICS = (*LATENCY_METRICS, *RATE_METRICS)

# A server without speculation has none of these.
SPECULATION_METRICS = ("acceptance_rate", "acceptance_length", "step_rejection_rate", "proposer_overhead_estimate_ms")

CONSTRAINT_METRICS = (
    *OBJECTIVE_METRICS,
    *SPECULATION_METRICS,
    "requests",
    "completed",
    "failed",
    "timeouts",
    "error_rate",
    "output_tokens",
    "kv_cache_tokens",
    "kv_usage_peak",
    "memory_peak_gib",
    "preemptions",
    "queue_mean_ms",
    "prefill_share",
    "prefix_cache_hit_rate",
    "send_lag_p99_ms",
)


def lower_is_better(objective_metric: str) -> bool:
    return objective_metric in LATENCY_METRICS
