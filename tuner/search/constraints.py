"""Hold a trial's metrics against the study's constraints."""

from tuner.study.metrics import SPECULATION_METRICS
from tuner.study.results import Check, Metrics, Trial
from tuner.study.schema import StudySpec
from tuner.study.wording import counted, number_text


def check_constraints(spec: StudySpec, trial: Trial, baseline: Trial) -> list[Check]:
    """At the loads that the trial measured."""
    return [
        _check(constraint.metric, name, kind, limit, trial.loads[name].metrics, baseline.loads[name].metrics)
        for constraint in spec.constraints
        if trial.speculative_config or constraint.metric not in SPECULATION_METRICS
        for name in (load.name for load in spec.loads)
        if name in trial.loads and constraint.load in (None, name)
        for kind, limit in constraint.limits.items()
    ]


def feasibility(checks: list[Check]) -> tuple[bool | None, str | None]:
    """Whether every check is met, and if not the worst one. None when that hangs on an unmeasured metric."""
    if broken := [check for check in checks if check.met is False]:
        return False, max(broken, key=lambda check: check.violation).text
    if unknown := [check for check in checks if check.met is None]:
        return None, unknown[0].text
    return True, None


def _check(metric: str, load: str, kind: str, limit: float, metrics: Metrics, baseline: Metrics) -> Check:
    value, relative, upper = metrics.get(metric), kind.endswith("_vs_baseline"), kind.startswith("max")
    scale = baseline.get(metric) if relative else 1
    subject = f"{metric} at {load}"
    if kind == "max" and metric.startswith(("ttft", "e2e")) and metrics["timeouts"]:
        # The slowest requests are missing from the figure, so it cannot show that the limit holds.
        text = f"{subject} leaves out {counted(metrics['timeouts'], 'request')} that timed out"
        return Check(metric, load, kind, limit, value, False, 1.0, text)
    if value is None or scale is None:
        return Check(metric, load, kind, limit, None, None, 1.0, f"{subject} was not measured")
    bound = limit * scale
    excess = value - bound if upper else bound - value
    met = excess <= 0
    relation = ("meeting" if met else "above" if upper else "below") + (" the maximum" if upper else " the minimum")
    if not relative:
        shown, text = value, f"{subject} is {_apart(value, limit)}, {relation} of {limit:g}"
    elif scale:
        shown = value / scale
        text = f"{subject} is {_apart(shown, limit)} of the baseline's, {relation} of {limit:g}"
    else:
        shown, text = None, f"{subject} is {number_text(value)} against the baseline's 0, {relation}"
    return Check(metric, load, kind, limit, shown, met, excess / (abs(bound) or 1), text)


def _apart(value: float, limit: float) -> str:
    """With enough digits that a near miss does not read as the limit itself."""
    text = number_text(value)
    return f"{value:.6g}" if text == number_text(limit) else text
