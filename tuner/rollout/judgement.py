"""Hold a canary's window against the guardrails."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from tuner.rollout.guardrails import Guardrail, Guardrails
from tuner.rollout.pods import Pod

_MIN_REQUESTS = 10
_MIN_EVENTS = 3
_MAX_RESTARTS = 1
# A queue that stands for this share of the window means that the pod works at its peak.
_STANDING = 0.75
# Past the study's loads, a baseline with under half the canary's traffic says little about it.
_BEYOND_STUDY, _BEYOND_BASELINE = 1.25, 2.0

Totals = Counter[str]


@dataclass(frozen=True)
class Finding:
    name: str
    met: bool | None
    """None when the window could not tell."""
    text: str
    value: float | None = None
    limit: float | None = None


@dataclass(frozen=True)
class Judgement:
    state: Literal["holding", "roll_back", "idle"]
    findings: list[Finding]
    warnings: list[str]
    requests: dict[str, int]

    @property
    def reasons(self) -> list[str]:
        return [each.text for each in self.findings if each.met is False]

    @property
    def summary(self) -> str:
        if self.reasons:
            return f"Roll back: {'; '.join(self.reasons)}."
        if self.state == "idle":
            return (
                f"No reason to roll back, but too little traffic to judge: the canary needs {_MIN_REQUESTS} requests."
            )
        unjudged = ", ".join(each.name for each in self.findings if each.met is None)
        return f"Holding: no guardrail is broken{f' (not judged: {unjudged})' if unjudged else ''}."


def judge_window(guardrails: Guardrails, canary: list[Pod], baseline: list[Pod]) -> Judgement:
    findings = [finding for pod in canary for finding in _faults(pod)]
    rounds = sorted({place for pod in [*canary, *baseline] for place in pod.intervals})
    ours, theirs = _totals(canary), _totals(baseline)
    for name, guardrail in guardrails.limits.items():
        check = _CHECKS[name]
        finding = check(guardrails, guardrail, ours, theirs)
        # One bad sample must not decide, so a breach has to stand without any one of them.
        again = (check(guardrails, guardrail, _totals(canary, n), _totals(baseline, n)) for n in rounds)
        if finding.met is False and any(each.met for each in again):
            finding = Finding(name, True, f"{finding.text}, but only through one sample", finding.value, finding.limit)
        findings.append(finding)
    broken = any(each.met is False for each in findings)
    return Judgement(
        "roll_back" if broken else "holding" if ours["completed"] >= _MIN_REQUESTS else "idle",
        findings,
        list(_warnings(canary, baseline)),
        {side: round(each["completed"] + each["failed"]) for side, each in (("canary", ours), ("baseline", theirs))},
    )


def _totals(pods: list[Pod], without: int | None = None) -> Totals:
    totals: Totals = Counter()
    for growth in (growth for pod in pods for place, growth in pod.intervals.items() if place != without):
        totals.update(growth)
    return totals


def _faults(pod: Pod) -> Iterator[Finding]:
    if pod.restarts > _MAX_RESTARTS:
        yield Finding("restarts", False, f"{pod.url} restarted {pod.restarts} times", pod.restarts, _MAX_RESTARTS)
    if pod.unreachable:
        yield Finding("unreachable", False, f"{pod.url} was unreachable, or had no vLLM metrics, for half the window")
    elif pod.stalled:
        yield Finding("stalled", False, f"{pod.url} has open requests and has stopped generating")
    elif not pod.speculates:
        yield Finding("speculation", False, f"{pod.url} does not speculate, so it is not the recommended config")


def _warnings(canary: list[Pod], baseline: list[Pod]) -> Iterator[str]:
    yield from (f"The counters of {pod.url} were reset once." for pod in [*canary, *baseline] if pod.restarts == 1)
    yield from (f"The baseline {pod.url} was unreachable." for pod in baseline if pod.unreachable)
    yield from (f"The baseline {pod.url} speculates too." for pod in baseline if pod.speculates)


def _unjudged(guardrail: Guardrail, why: str) -> Finding:
    return Finding(guardrail.name, None, why, None, guardrail.limit)


def _latency(guardrails: Guardrails, guardrail: Guardrail, ours: Totals, theirs: Totals) -> Finding:
    for side, totals in (("canary", ours), ("baseline", theirs)):
        if totals["timed"] < _MIN_REQUESTS or not totals["tpot_s"]:
            return _unjudged(guardrail, f"the {side} timed under {_MIN_REQUESTS} requests")
    rates, tpots = zip(*guardrails.baseline_curve, strict=True)
    our_rate, their_rate = (totals["tokens"] / totals["seconds"] for totals in (ours, theirs))
    if our_rate > _BEYOND_STUDY * rates[-1] and our_rate > _BEYOND_BASELINE * their_rate:
        return _unjudged(guardrail, "a canary pod has far more traffic than a baseline pod, and than the study had")
    # What the baseline would take with the canary's traffic on each pod.
    scale = float(np.interp(our_rate, rates, tpots) / np.interp(their_rate, rates, tpots))
    mine, other = (1000 * totals["tpot_s"] / totals["timed"] for totals in (ours, theirs))
    ratio = mine / (other * scale)
    chance = math.exp(2 * guardrails.tpot_spread * math.sqrt(1 / ours["timed"] + 1 / theirs["timed"]))
    text = (
        f"time per token is {mine:.3g} ms, {ratio:.2f} times the baseline's at the same load "
        f"(limit {guardrail.limit:.2f}, or {guardrail.limit * chance:.2f} for this many requests)"
    )
    return Finding(guardrail.name, ratio <= guardrail.limit * chance, text, ratio, guardrail.limit)


def _is_queued(totals: Totals) -> bool:
    return totals["queued_s"] > _STANDING * totals["seconds"]


def _capacity(guardrails: Guardrails, guardrail: Guardrail, ours: Totals, theirs: Totals) -> Finding:
    if not ours["seconds"]:
        return _unjudged(guardrail, "the canary gave no two readings in a row")
    rate, floor = ours["completed"] / ours["seconds"], guardrail.limit
    if not _is_queued(ours):
        return Finding(guardrail.name, True, "the canary keeps up with its traffic", rate, floor)
    if _is_queued(theirs):
        # Heavier requests than the study's slow both sides.
        floor = min(floor, guardrails.peak_vs_baseline * theirs["completed"] / theirs["seconds"])
    text = f"with a queue, a pod completes {rate:.3g} requests a second (floor {floor:.3g})"
    return Finding(guardrail.name, _plausible(floor * ours["seconds"], ours["completed"] + 1), text, rate, floor)


def _plausible(more: float, fewer: float) -> bool:
    """Whether a count is above another by no more than chance."""
    return more <= fewer + 2 * math.sqrt(fewer)


def _excess(guardrail: Guardrail, ours: Totals, theirs: Totals, counter: str, what: str) -> Finding:
    mine, other = (totals["completed"] + totals["failed"] for totals in (ours, theirs))
    if not mine:
        return _unjudged(guardrail, "the canary finished no request")
    share, base = ours[counter] / mine, theirs[counter] / other if other else 0.0
    met = ours[counter] < _MIN_EVENTS or _plausible(ours[counter], (base + guardrail.limit) * mine)
    text = f"{what} per request are {share:.3g}, against the baseline's {base:.3g} (limit {guardrail.limit:.2g} more)"
    return Finding(guardrail.name, met, text, share - base, guardrail.limit)


def _acceptance(_: Guardrails, guardrail: Guardrail, ours: Totals, _theirs: Totals) -> Finding:
    if ours["completed"] < _MIN_REQUESTS or not ours["tokens"]:
        return _unjudged(guardrail, f"the canary completed under {_MIN_REQUESTS} requests")
    # vLLM also counts accepted tokens past the end of an answer.
    tokens = ours["tokens"] / max(ours["tokens"] - ours["accepted"], ours["completed"])
    met = tokens >= guardrail.limit
    text = f"acceptance {'is' if met else 'has fallen to'} {tokens:.2f} tokens a step (floor {guardrail.limit:.2f})"
    return Finding(guardrail.name, met, text, tokens, guardrail.limit)


_CHECKS: dict[str, Callable[[Guardrails, Guardrail, Totals, Totals], Finding]] = {
    "token_latency": _latency,
    "capacity": _capacity,
    "errors": lambda _, guardrail, ours, theirs: _excess(guardrail, ours, theirs, "failed", "errors"),
    "preemptions": lambda _, guardrail, ours, theirs: _excess(guardrail, ours, theirs, "preemptions", "preemptions"),
    "acceptance": _acceptance,
}
