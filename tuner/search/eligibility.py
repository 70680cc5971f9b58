"""Why a load's measurement must not be ranked, however fast it looks."""

from tuner.search.fidelity import departure
from tuner.study.results import LoadResult
from tuner.study.wording import counted

# At a load that saturates the baseline too, the count of timeouts is noisy.
_MORE_TIMEOUTS = 1.1


def disqualification(name: str, load: LoadResult, baseline: LoadResult | None) -> str | None:
    metrics = load.metrics
    if baseline and (shed := _sheds_requests(name, load, baseline)):
        return shed
    if baseline and (departs := departure(name, load, baseline)):
        return departs
    if metrics["throttled"]:
        return (
            f"the client throttled the load {name} (send lag p99 {metrics['send_lag_p99_ms']:.1f} ms against a median "
            f"TTFT of {metrics['ttft_p50_ms']:.0f} ms); free some cores on the worker or lower the load"
        )
    return None


def _sheds_requests(name: str, load: LoadResult, baseline: LoadResult) -> str | None:
    ours, theirs = load.metrics, baseline.metrics
    served = {timing.position for timing in baseline.timings if timing.outcome == "completed"}
    lost = [timing for timing in load.timings if timing.position in served and timing.outcome != "completed"]
    refused = [timing for timing in lost if timing.outcome in ("refused", "too_long")]
    broken = [timing for timing in lost if timing.outcome == "error"]
    if refused:
        return f"it refused {counted(len(refused), 'request')} at {name} that the baseline served: {refused[0].error}"
    if broken and ours["failed"] - ours["timeouts"] > theirs["failed"] - theirs["timeouts"]:
        return f"it failed {counted(len(broken), 'request')} at {name} that the baseline served: {broken[0].error}"
    if ours["timeouts"] > theirs["timeouts"] * _MORE_TIMEOUTS:
        return f"it left {counted(ours['timeouts'], 'request')} unfinished at {name}, the baseline {theirs['timeouts']}"
    return None
