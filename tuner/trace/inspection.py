"""The figures that `spectune trace inspect` reports, and what they mean for speculation."""

import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tuner.study.schema import TraceSource, setting
from tuner.trace.files.cells import Array
from tuner.trace.importing import scan_files
from tuner.trace.request import ROUTES
from tuner.trace.rows import Batch, Rows
from tuner.trace.scan import Scan, no_text_reason, reading_notes
from tuner.trace.selection import Selection, select
from tuner.trace.spool import Spool
from tuner.trace.trace import build_trace

ASSUMED_MS_PER_TOKEN = 25
"""The speed of decoding that is assumed for the concurrency of a trace that has no end times."""

_WINDOWS_S = (1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21_600, 43_200, 86_400)
_MAX_WINDOWS = 24
_PEAK_WINDOW_S = 60
_INSTANTS = 200_000
_MAX_SEGMENTS = 10

Figures = dict[str, Any]
_PREFILL_RATIO = 20
_SHORT_ANSWER = 32
_HOT = 0.7
_BUSY = 32
_BURSTY = 3


def inspect_trace(files: list[Path], source: TraceSource, seed: int) -> Figures:
    # Only pairing with prompts needs the text.
    scan = scan_files(files, source, Spool() if source.prompts else None)
    notes = reading_notes(scan)
    selection = select(scan, seed)
    notes += selection.notes
    figures = _figures(scan, selection)
    meaning = list(_findings(figures))
    if source.prompts and figures["requests"]:
        notes = list(build_trace(scan, notes, seed).notes)
    elif figures["requests"] and not figures["with_text"]:
        meaning.insert(0, f"A study will refuse it as it is: {no_text_reason(scan)}")
    return figures | {"notes": notes, "findings": meaning}


def _figures(scan: Scan, selection: Selection) -> Figures:
    """The figures: `rows`, `dropped` and the sums for the whole trace, and the rest for the selected requests."""
    rows = scan.requests
    times = rows.time_range()
    first, last = times if times and selection.left_out else (scan.first_s, scan.last_s)
    with_text = rows.count(lambda batch: batch["characters"] >= 0)
    spread = times if times and times[1] > times[0] else None
    return {
        "format": scan.format.name,
        "rows": scan.rows,
        "requests": len(rows),
        "dropped": dict(scan.dropped.most_common()),
        "left_out": selection.left_out,
        "with_text": with_text,
        "with_answer": rows.count(lambda batch: batch["answer_characters"] >= 0),
        "time_unit": scan.times.unit,
        "span_s": round(last - first, 6) if last >= first else None,
        "prompt_tokens": scan.tokens.get("prompt_tokens"),
        "output_tokens": scan.tokens.get("output_tokens"),
        "rate": _rate(rows, *spread) if spread else None,
        "concurrency": _concurrency(rows, *spread) if spread else None,
        "lengths": {side: _lengths(rows, side) for side in ("prompt", "output")},
        "temperatures": _temperatures(rows),
        "structured_share": rows.count(lambda batch: batch["structured"]) / with_text if with_text else None,
        "agents": _agents(rows),
        "segments": _segments(rows),
    }


def _agents(rows: Rows) -> Figures | None:
    """The requests that bring a tool's result, if there are any: their sessions, and how long the tools took."""
    if not (turns := rows.count(lambda batch: batch["after_tool"])):
        return None
    sessions, counts = rows.value_counts(lambda batch: batch["session"][batch["after_tool"] != 0])
    seconds = rows.tool_seconds()
    seconds = seconds[~np.isnan(seconds)]
    times = {f"p{rank}": round(float(np.percentile(seconds, rank)), 4) for rank in (50, 95) if len(seconds)}
    return {
        "tool_turns": turns,
        "sessions": int((sessions != 0).sum()),
        "without_session": int(counts[sessions == 0].sum()),
        "tool_s": times | {"requests": len(seconds)} if times else None,
    }


def _rate(rows: Rows, first: float, last: float) -> Figures:
    span = last - first
    days = 86_400 * math.ceil(span / _MAX_WINDOWS / 86_400 + 1e-9)
    width = next((each for each in _WINDOWS_S if span < each * _MAX_WINDOWS), days)
    peak_width = min(width, _PEAK_WINDOW_S)

    def counts(window_s: int) -> tuple[Array, Array]:
        return rows.value_counts(lambda batch: (np.round(batch["time"] - first, 6) // window_s).astype(np.int64))

    windows, numbers = counts(width)
    return {
        "mean_per_s": len(rows) / span,
        "peak_per_s": int(counts(peak_width)[1].max()) / peak_width,
        "peak_window_s": peak_width,
        "window_s": width,
        "requests_per_window": np.bincount(windows, numbers).astype(int).tolist(),
    }


def _concurrency(rows: Rows, first: float, last: float) -> Figures | None:
    """The requests in flight, looked at in evenly spaced instants from the first arrival to the last."""

    def durations(batch: Batch) -> Array:
        output = batch.length("output")
        assumed = np.where(output < 0, math.nan, output * ASSUMED_MS_PER_TOKEN / 1000)
        return np.where(np.isnan(batch["duration_s"]), assumed, batch["duration_s"])

    known = rows.count(lambda batch: ~np.isnan(durations(batch)))
    if known < len(rows) / 2:
        return None
    step, changes = (last - first) / _INSTANTS, np.zeros(_INSTANTS + 2, dtype=np.int64)
    for batch in rows:
        duration, start = durations(batch), batch["time"] - first
        for moments, change in ((start, 1), (start + duration, -1)):
            instants = np.ceil(np.round(moments[duration >= 0] / step, 6))
            np.add.at(changes, np.minimum(instants, _INSTANTS + 1).astype(np.int64), change)
    in_flight = np.cumsum(changes[:-1])
    return {
        "mean": float(in_flight.mean()),
        "p95": int(np.percentile(in_flight, 95, method="inverted_cdf")),
        "peak": int(in_flight.max()),
        "estimated": rows.count(lambda batch: ~np.isnan(batch["duration_s"])) < known,
        "requests": known,
    }


def _lengths(rows: Rows, side: str) -> Figures | None:
    lengths, counts = rows.value_counts(lambda batch: batch.length(side))
    lengths, counts = lengths[lengths >= 0], counts[lengths >= 0]
    if not (known := int(counts.sum())):
        return None
    running = np.cumsum(counts)
    return {
        "mean": float(lengths @ counts) / known,
        **{f"p{rank}": int(lengths[np.searchsorted(running * 100, rank * known)]) for rank in (5, 50, 95, 99)},
        "max": int(lengths[-1]),
        "estimated": rows.count(lambda batch: batch[f"{side}_tokens"] >= 0) < known,
        "requests": known,
    }


def _temperatures(rows: Rows) -> dict[str, int]:
    values, counts = rows.value_counts(lambda batch: np.round(batch["temperature"][~np.isnan(batch["temperature"])], 2))
    unset = rows.count(lambda batch: np.isnan(batch["temperature"]) & (batch["characters"] >= 0))
    named = {f"{value + 0:g}": int(count) for value, count in zip(values, counts, strict=True)}
    return named | ({"default": unset} if unset else {})


def _segments(rows: Rows) -> dict[str, dict[str, int]]:
    segments: dict[str, Counter[str]] = {}
    models, sets = list(rows.models), list(rows.tags)
    for index, count in zip(*rows.value_counts(lambda batch: batch["model"]), strict=True):
        if index:
            segments.setdefault("model", Counter())[models[index]] = int(count)
    if rows.count(lambda batch: batch["route"]):
        routes = zip(*rows.value_counts(lambda batch: batch["route"]), strict=True)
        segments["route"] = Counter({ROUTES[index] or "chat or completions": int(count) for index, count in routes})
    for index, count in zip(*rows.value_counts(lambda batch: batch["tags"]), strict=True):
        for key, value in sets[index]:
            segments.setdefault(f"tag:{key}", Counter())[value] += int(count)
    commonest = sorted(segments, key=lambda kind: (-segments[kind].total(), kind))[:_MAX_SEGMENTS]
    return {kind: _largest(segments[kind]) for kind in sorted(commonest)}


def _largest(counts: Counter[str]) -> dict[str, int]:
    largest = dict(sorted(counts.items(), key=lambda item: (-item[1], item[0]))[:_MAX_SEGMENTS])
    other = counts.total() - sum(largest.values())
    return largest | ({"(other)": other} if other else {})


def _findings(figures: Figures) -> Iterator[str]:
    """What the figures mean for speculation. The thresholds are rules of thumb."""
    yield from _length_findings(figures)
    yield from _sampling_findings(figures)
    yield from _load_findings(figures)
    if agents := figures["agents"]:
        yield (
            f"{agents['tool_turns'] / figures['requests']:.0%} of the requests bring a tool's result. Tool calls often "
            "copy from the context, which lookups draft well."
        )
        if agents["without_session"]:
            yield (
                f"{agents['without_session']:,} of those could not be joined to an earlier turn, so a replay finds "
                "less of them in the prefix cache. Record whole sessions with their times, or add a `session`."
            )
    if len(figures["segments"].get("model", ())) > 1:
        yield f"The trace mixes models, and all of it would go to one. {setting('only_model')} selects one's share."


def _length_findings(figures: Figures) -> Iterator[str]:
    prompt, output = figures["lengths"]["prompt"], figures["lengths"]["output"]
    if not (prompt and output and output["mean"]):
        return
    ratio = prompt["mean"] / output["mean"]
    if ratio >= _PREFILL_RATIO:
        yield (
            f"Prefill dominates: prompts are {ratio:,.0f} times as long as answers, and speculation speeds up only "
            "the answer. Unless prefixes are cached, expect little end-to-end gain."
        )
    if output["p50"] < _SHORT_ANSWER:
        yield f"Answers are short (median {output['p50']} tokens), which leaves few decoding steps to save."
    elif ratio < _PREFILL_RATIO:
        yield (
            f"Decoding is a large part of the work (median answer {output['p50']:,} tokens), "
            "and that is the part that speculation speeds up."
        )


def _sampling_findings(figures: Figures) -> Iterator[str]:
    counts = dict(figures["temperatures"])
    if not (total := sum(counts.values())):
        return
    unset = counts.pop("default", 0) / total
    hot = sum(count for value, count in counts.items() if float(value) >= _HOT) / total
    if hot >= 0.5:
        yield f"Sampling is hot: {hot:.0%} of the requests use a temperature of {_HOT} or more, so fewer drafts pass."
    elif counts.get("0", 0) / total > 0.5:
        yield f"{counts['0'] / total:.0%} of the requests are greedy, which gives drafts their best chance."
    if unset >= 0.5:
        yield (
            f"{unset:.0%} of the requests set no temperature, so the model's default applies, or else 1. "
            "If that is hot, fewer drafts pass."
        )
    if (figures["structured_share"] or 0) >= 0.1:
        yield (
            f"{figures['structured_share']:.0%} of the requests ask for structured output. "
            "It tends to be easy to draft, but every draft must also pass the grammar."
        )


def _load_findings(figures: Figures) -> Iterator[str]:
    concurrency, rate = figures["concurrency"], figures["rate"]
    if concurrency:
        about = "about " * concurrency["estimated"]
        if concurrency["peak"] >= _BUSY:
            yield (
                f"Peak load is likely to erase the gain: up to {about}{concurrency['peak']:,} requests are in flight, "
                "and a full batch has no idle compute to verify drafts with. "
                f"If several replicas share this traffic, set {setting('replicas')}."
            )
        else:
            yield f"The load is light (a peak of {about}{concurrency['peak']} in flight), which suits speculation."
    if rate and figures["requests"] >= 100 and rate["peak_per_s"] >= _BURSTY * rate["mean_per_s"]:
        yield (
            f"Traffic is uneven: the peak rate is {rate['peak_per_s'] / rate['mean_per_s']:,.0f} times the mean. "
            f"{setting('busiest_s')} selects the busiest window."
        )
