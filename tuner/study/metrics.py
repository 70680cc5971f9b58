"""What is measured of each request and of each load. docs/formats.md defines the metrics."""

from typing import Literal

from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import asdict, replace

LATENCIES = ("ttft", "tpot", "itl", "chunk_gap", "e2e")
PERCENTILES = {"p50": 50, "p95": 95, "p99": 99}
STATISTICS = (*PERCENTILES, "mean")

LATENCY_METRICS = {
    f"{latency}_{statistic}_ms": (latency, statistic) for latency in LATENCIES for statistic in STATISTICS
}
RATE_METRICS = ("requests_per_s", "output_tokens_per_s", "goodput_per_s")
# Only a load with an `slo` has it.
SUSTAINED = "sustained_requests_per_s"
OBJECTIVE_METRICS = (*LATENCY_METRICS, *RATE_METRICS, SUSTAINED)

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

ANSWER_COUNTS = (
    "answers",
    "tool_calls",
    "invalid_tool_calls",
    "answers_with_calls",
    "answers_with_several_calls",
    "structured_answers",
    "invalid_structured_answers",
    "looped",
    "empty_answers",
)

Outcome = Literal["completed", "too_long", "refused", "error", "timeout"]
Counted = Literal["chunks", "total", "late", "none"]
"""Whether a server counted an answer's tokens in every chunk, only at the end, or not at all.

`late` is `total` for an answer that began with tokens for which no event came, so that its later tokens are fewer than
its count says.
"""


def lower_is_better(objective_metric: str) -> bool:
    return objective_metric in LATENCY_METRICS


class Timing(Struct, gc=False, array_like=True):
    """The measurements of one replayed request. Times are seconds from the start of its load."""

    position: int
    """Its place in the load, the same under every config."""
    line: int
    """Its line in the trace."""
    outcome: Outcome
    due_s: float
    sent_s: float | None
    """None when the deadline came first."""
    start_s: float
    """Where its latencies count from: `due_s` in an open loop, `sent_s` in a closed one."""
    end_s: float
    first_token_s: float | None = None
    last_token_s: float | None = None
    prompt_tokens: int | None = None
    output_tokens: int = 0
    tpot_s: float | None = None
    gaps: bytes = b""
    """For each chunk after the first, its gap in seconds and its tokens, as little-endian float32 pairs."""
    counted: Counted = "chunks"
    drafts: int | None = None
    draft_tokens: int | None = None
    accepted_tokens: int | None = None
    error: str | None = None
    called_tool: bool | None = None
    reasoned: bool | None = None
    """Both are None without an answer, and in old trials."""
    idle_s: float = 0.0
    """How long its stream of a closed loop stood idle before it, because every session was waiting for a tool."""
    traits: str | None = None
    """What kind of request it is, such as `task sql, temperature 0`. None in old trials."""
    session: int | None = None
    """Equal for the turns of one session."""
    stratum: int | None = None
    """Equal for requests of which the load was given a fixed share."""


class RateStep(Struct, kw_only=True):
    """One rate that was tried in the search for the highest that meets an SLO."""

    rate: float | None
    """Poisson arrivals a second. None for the step that sends one request at a time."""
    outcome: Literal["met", "missed"]
    limit: str
    """What it missed by most, or came nearest to: a metric of the SLO, `queue` if that grew, or `error_rate`."""
    requests: int
    duration_s: float
    mean_in_flight: float
    output_tokens_per_s: float | None
    """Of the whole server."""
    tokens_per_s_per_user: float | None
    """One over the mean time per output token."""
    latencies: dict[str, float]
    """The SLO's metrics, and the p50 and p95 of TTFT, TPOT and end-to-end latency, over completed requests."""


class Capacity(Struct, kw_only=True):
    """How a load with an `slo` arrived at its `sustained_requests_per_s`, which is 0 if no rate meets the SLO."""

    low: float
    high: float | None
    """The 95% interval, for this start. `high` is None if the highest rate that could be tried met the SLO."""
    limit: str | None
    """What binds, as in a step; with a rate of 0, what fails with one request at a time. None if nothing was missed."""
    sensitivity: float = 1.0
    """By how many percent the rate moves for each percent of the server's speed."""
    output_tokens_per_request: float | None
    steps: list[RateStep]
    """In the order in which they ran."""


class RequestMetrics(Struct, kw_only=True):
    """What the timings of a group of requests give, which is all that a segment has. None means not measured."""

    requests: int = 0
    completed: int = 0
    failed: int = 0
    timeouts: int = 0
    error_rate: float | None = None
    output_tokens: int | None = None
    requests_per_s: float = 0.0
    output_tokens_per_s: float | None = None
    goodput_per_s: float = 0.0
    sustained_requests_per_s: float | UnsetType = UNSET
    """Only of a whole load with an `slo`."""
    ttft_p50_ms: float | None = None
    ttft_p95_ms: float | None = None
    ttft_p99_ms: float | None = None
    ttft_mean_ms: float | None = None
    tpot_p50_ms: float | None = None
    tpot_p95_ms: float | None = None
    tpot_p99_ms: float | None = None
    tpot_mean_ms: float | None = None
    itl_p50_ms: float | None = None
    itl_p95_ms: float | None = None
    itl_p99_ms: float | None = None
    itl_mean_ms: float | None = None
    chunk_gap_p50_ms: float | None = None
    chunk_gap_p95_ms: float | None = None
    chunk_gap_p99_ms: float | None = None
    chunk_gap_mean_ms: float | None = None
    e2e_p50_ms: float | None = None
    e2e_p95_ms: float | None = None
    e2e_p99_ms: float | None = None
    e2e_mean_ms: float | None = None
    few_samples: list[str] = []
    """The percentiles that rest on too few samples."""
    acceptance_rate: float | None = None
    acceptance_length: float | None = None
    approximate: list[str] = []
    """The metrics that rest on counting chunks as tokens."""

    def value(self, metric: str) -> float | None:
        """The metric that an objective or a constraint names."""
        value: float | UnsetType | None = getattr(self, metric)
        return None if value is UNSET else value


class Metrics(RequestMetrics, kw_only=True):
    """The metrics of one load. A field that is UNSET is left out of the JSON."""

    # How the load went, as the client saw it.
    send_lag_p99_ms: float | None = None
    lagged: dict[str, float] | UnsetType = UNSET
    """For each metric that the client's lag could have moved by over 5%, how far. UNSET in old trials."""
    steady: bool | None = None
    saturated: bool | None = None
    delayed_turns: int | None = None
    """In an open loop, the turns that went late because the answer before them was unfinished."""
    idle_share: float | UnsetType = UNSET
    """The share of a closed loop's time in which a stream had only sessions that waited for tools, if there was any."""
    duration_s: float = 0.0
    stalled_s: float | None = None
    """If answers ran out of time in mid-stream: for how long the server had sent no token at all."""
    concurrency: int | None = None
    peak_in_flight: int = 0
    mean_in_flight: int | float = 0
    throttled: bool = False
    client_processes: int = 1
    """One for each 128 streams or 50 arrivals a second, on at most half the cores."""
    errors: dict[str, int] = {}
    """The commonest messages."""
    capacity: Capacity | UnsetType = UNSET
    """Of a load with an `slo`. Its latencies and rates are those of the step nearest to the sustained rate."""

    # From the server's /metrics.
    acceptance_per_position: list[float] | None = None
    """For each position, the share of drafts in which it was accepted."""
    accepted_length_distribution: list[float] | None = None
    """The share of drafts with 0, 1, ... k accepted tokens."""
    step_rejection_rate: float | None = None
    step_mean_ms: float | None = None
    queue_mean_ms: float | None = None
    prefill_share: float | None = None
    """Prefill time over prefill and decode time, summed over requests."""
    prefix_cache_hit_rate: float | None = None
    preemptions: int | None = None
    kv_cache_tokens: int | None = None
    server_output_tokens: int | None = None
    kv_usage_peak: float | None = None

    # Only a study measures these.
    memory_peak_gib: float | None = None
    proposer_overhead_estimate_ms: float | None = None
    left_out: int = 0

    # Counts of the answers and their flaws. UNSET for `spectune replay`, and in old trials all but `looped`.
    answers: int | UnsetType = UNSET
    tool_calls: int | UnsetType = UNSET
    invalid_tool_calls: int | UnsetType = UNSET
    answers_with_calls: int | UnsetType = UNSET
    answers_with_several_calls: int | UnsetType = UNSET
    structured_answers: int | UnsetType = UNSET
    invalid_structured_answers: int | UnsetType = UNSET
    looped: int | UnsetType = UNSET
    empty_answers: int | UnsetType = UNSET
    finish_reasons: dict[str, int] | UnsetType = UNSET
    invalid_lines: dict[str, list[int]] | UnsetType = UNSET
    """For `tool_calls` and `structured_answers`, the trace's lines that got an invalid one."""

    def updated(self, other: "Metrics") -> "Metrics":
        """A copy that takes every field which `other` has measured, that is, which is not at its default there."""
        defaults = asdict(Metrics())
        return replace(self, **{name: value for name, value in asdict(other).items() if value != defaults[name]})
