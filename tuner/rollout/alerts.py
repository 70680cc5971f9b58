"""Guardrails as Prometheus alert rules."""

import re
from typing import Any

import yaml

from tuner.engine.counters import COMPLETION_ROUTES
from tuner.errors import InputError
from tuner.rollout.guardrails import Guardrails
from tuner.study.results import Study
from tuner.study.wording import comment, measured_on

_MATCHER = r"""\s*[A-Za-z_]\w*\s*(?:=~|!~|!=|=)\s*"(?:[^"\\\n]|\\.)*"\s*"""
_WINDOW = "5m"
# Longer than the window, so that one bad scrape has left it before the alert fires.
_HOLD = "10m"
_MIN_REQUESTS = 10


def checked_selector(flag: str, selector: str) -> str:
    selector = selector.strip().removeprefix("{").removesuffix("}")
    if not re.fullmatch(f"{_MATCHER}(?:,{_MATCHER})*", selector, re.ASCII):
        raise InputError(f"""{flag}: not a list of label matchers; write it like 'track="canary",namespace="llm"'""")
    return selector.strip()


class _Side:
    def __init__(self, selector: str, *, each_pod: bool = False) -> None:
        self.selector = selector
        self._by = " by (instance) " if each_pod else ""

    def rate(self, series: str, also: str = "") -> str:
        return f"sum{self._by}(rate({series}{{{self.selector}{also and ','}{also}}}[{_WINDOW}]))"

    @property
    def completed(self) -> str:
        return self.rate("vllm:request_success_total", 'finished_reason!~"abort|error"')

    @property
    def busy(self) -> str:
        return f"{self.completed} * 300 >= {_MIN_REQUESTS}"

    @property
    def tpot(self) -> str:
        name = "vllm:request_time_per_output_token_seconds"
        return f"({self.rate(name + '_sum')} / {self.rate(name + '_count')})"

    @property
    def per_pod(self) -> str:
        return f"({self.completed} / count(count by (instance) (vllm:num_requests_waiting{{{self.selector}}})))"

    @property
    def queued(self) -> str:
        return f"avg{self._by}(quantile_over_time(0.25, vllm:num_requests_waiting{{{self.selector}}}[{_WINDOW}])) >= 1"

    @property
    def stalled(self) -> str:
        running = f"sum{self._by}(min_over_time(vllm:num_requests_running{{{self.selector}}}[{_WINDOW}]))"
        return f"{self.rate('vllm:generation_tokens_total')} == 0 and {running} > 0"

    @property
    def error_rate(self) -> str:
        refused = self.rate("http_requests_total", f'status=~"[45].*",handler=~"{"|".join(COMPLETION_ROUTES)}"')
        broken = self.rate("vllm:request_success_total", 'finished_reason="error"')
        failed = f"(({refused} or vector(0)) + ({broken} or vector(0)))"
        return f"({failed} / ({failed} + {self.completed}))"

    @property
    def preemption_rate(self) -> str:
        return f"({self.rate('vllm:num_preemptions_total')} / {self.completed})"


def alert_rules(study: Study, guardrails: Guardrails, canary_selector: str, baseline_selector: str) -> str:
    canary, baseline = _Side(canary_selector), _Side(baseline_selector)
    tokens = canary.rate("vllm:generation_tokens_total")
    accepted = f"({canary.rate('vllm:spec_decode_num_accepted_tokens_total')} or vector(0))"
    pod = _Side(canary_selector, each_pod=True)
    alike = f"{pod.completed} >= {guardrails.peak_vs_baseline:.4g} * scalar({baseline.per_pod} and {baseline.queued})"

    def excess(name: str) -> str:
        # An idle baseline has no ratio, and `>= 0` drops its NaN.
        return f"{getattr(canary, name)} - (({getattr(baseline, name)} >= 0) or vector(0))"

    # What comes before and after each limit.
    conditions = {
        "token_latency": (f"{canary.tpot} / {baseline.tpot} >", f" and {canary.busy} and {baseline.busy}"),
        "capacity": (f"{pod.completed} <", f" and {pod.queued} unless ({alike})"),
        "errors": (f"{excess('error_rate')} >", ""),
        "preemptions": (f"{excess('preemption_rate')} >", f" and {canary.busy}"),
        "acceptance": (f"{tokens} / clamp_min({tokens} - {accepted}, 1e-9) <", f" and {canary.busy}"),
    }
    rules = [
        _rule(study, name, f"{conditions[name][0]} {each.limit:.4g}{conditions[name][1]}", each.text, _HOLD)
        for name, each in guardrails.limits.items()
    ]
    restarts = f"changes(process_start_time_seconds{{{canary_selector}}}[30m]) >= 2"
    rules.append(_rule(study, "restarts", restarts, "A pod keeps restarting", "0m"))
    rules.append(_rule(study, "stalled", pod.stalled, "A pod has open requests and has stopped generating", "0m"))
    up = f"up{{{canary_selector}}}"
    rules.append(
        _rule(study, "unreachable", f"{up} == 0 or absent({up})", "A pod is unreachable, or none is left", _HOLD)
    )
    document = {"groups": [{"name": f"spectune-{study.spec.name}", "rules": rules}]}
    return f"{comment(measured_on(study))}\n{yaml.safe_dump(document, sort_keys=False, width=120)}"


def _rule(study: Study, name: str, expression: str, text: str, hold: str) -> dict[str, Any]:
    return {
        "alert": f"Spectune{name.title().replace('_', '')}",
        "expr": expression,
        "for": hold,
        "labels": {"severity": "critical", "study": study.spec.name},
        "annotations": {"summary": f"{text}. Roll speculation back."},
    }
