"""Pictures of one trial against its baseline. Both need their timings."""

import numpy as np

from tuner.report.charts.chart import Chart, Rows, category, chart, colour, layer, number, rules
from tuner.report.explanation import segment_gains
from tuner.study.latency import samples_ms
from tuner.study.results import Trial
from tuner.study.wording import config_label

_LATENCIES = {"e2e": "End-to-end latency", "ttft": "Time to the first token", "itl": "Time for each token"}
_LEVELS = np.linspace(0, 1, 101)
_MAX_SEGMENTS = 30


def trial_charts(trial: Trial, baseline: Trial, load: str) -> list[Chart]:
    charts = [_positions(trial), _segments(trial, baseline, load)]
    charts += [_distribution(trial, baseline, load, latency) for latency in _LATENCIES]
    return [each for each in charts if each]


def _positions(trial: Trial) -> Chart | None:
    rows = [
        {"load": name, "position": position, "accepted": share}
        for name, load in trial.loads.items()
        for position, share in enumerate(load.metrics.get("acceptance_per_position") or [], start=1)
    ]
    if not rows:
        return None
    x = {"field": "position", "type": "ordinal", "title": "position in the draft", "axis": {"labelAngle": 0}}
    y = number("accepted", "drafts accepted this far", axis={"format": "%"}, domain=[0, 1])
    by_load = {"color": colour("load", list(trial.loads)), "xOffset": {"field": "load", "sort": None}}
    return chart("Acceptance by position.", layer(rows, {"type": "bar"}, x=x, y=y, **by_load))


def _segments(trial: Trial, baseline: Trial, load: str) -> Chart | None:
    found = [each for each in segment_gains(trial, baseline) if each.load == load][:_MAX_SEGMENTS]
    rows = [{"segment": f"{each.kind} {each.name}", "requests": each.requests, "gain": each.ratio} for each in found]
    if not rows:
        return None
    x = number("gain", "mean speed-up per token", padding=10)
    tint = {"condition": {"test": "datum.gain < 1", "value": "#d55e00"}, "value": "#0072b2"}
    return chart(
        f"Gain by segment at {load}, worst first. Segments of under five requests are left out.",
        layer(rows, {"type": "bar"}, x=x, x2={"datum": 1}, y=category("segment"), color=tint),
        rules("x", x, [1]),
        height=max(160, 80 + 26 * len(rows)),
    )


def _distribution(trial: Trial, baseline: Trial, load: str, latency: str) -> Chart | None:
    rows: Rows = []
    for each in (trial, baseline):
        completed = [timing for timing in each.loads[load].timings if timing.outcome == "completed"]
        values, weights = samples_ms(completed, latency)
        if not len(values):
            return None
        quantiles = np.quantile(values, _LEVELS, weights=weights, method="inverted_cdf").tolist()
        label = config_label(each.speculative_config)
        rows += [
            {"config": label, "ms": ms, "share": float(level)} for ms, level in zip(quantiles, _LEVELS, strict=True)
        ]
    return chart(
        f"{_LATENCIES[latency]} at {load}, against the baseline: further left is faster.",
        layer(
            rows,
            {"type": "line", "interpolate": "step-before"},
            x=number("ms", f"{latency} (ms)"),
            y=number("share", "share at or below", axis={"format": "%"}, domain=[0, 1]),
            color=colour("config", [row["config"] for row in rows]),
            order={"field": "share"},
        ),
    )
