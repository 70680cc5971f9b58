"""A study goes on only under the conditions that its finished trials were measured in."""

import json
from typing import Any

from tuner.plan.prepare import Plan
from tuner.study.results import Study, baseline_of
from tuner.study.schema import StudySpec
from tuner.study.secrets import without_secrets

_FIX = "Restore it to go on, or give this study another `name`"


def require_same_study(stored: Study, plan: Plan) -> None:
    if baseline_of(stored.trials) is None:
        return
    name = plan.spec.name
    if stored.setup["trace_sha256"] != plan.trace.sha256:
        raise plan.file.error(("trace",), f"the trace has changed since the study `{name}` was measured. {_FIX}")
    if found := _difference(_conditions(stored.spec), _conditions(plan.spec), ()):
        place, before, now = found
        raise plan.file.error(place, f"this is {now}, but the study `{name}` was measured with {before}. {_FIX}")


def require_same_setup(stored: Study, plan: Plan, setup: dict[str, Any]) -> None:
    if baseline_of(stored.trials) is None:
        return
    keys = ("engine_version", "hardware", "gpus", "schedule_sha256")
    if found := _difference({key: stored.setup[key] for key in keys}, {key: setup[key] for key in keys}, ()):
        place, before, now = found
        what = ".".join(map(str, place))
        message = f"`{plan.spec.name}` was measured with {what} {before}, and here it is {now}. {_FIX}"
        raise plan.file.error(("name",), message)


def _conditions(spec: StudySpec) -> dict[str, Any]:
    """All that bears on a measurement or its judgement. The trace is compared by content, so it may move."""
    free: Any = {"budget": True, "show_text": True, "trace": {"path", "prompts"}, "engine": {"start_timeout_s"}}
    return spec.model_copy(update={"engine": without_secrets(spec.engine)}).model_dump(mode="json", exclude=free)


def _difference(before: Any, now: Any, place: tuple[str | int, ...]) -> tuple[tuple[str | int, ...], str, str] | None:
    if before == now:
        return None
    if isinstance(before, dict) and isinstance(now, dict):
        key = next(key for key in {**before, **now} if key not in before or key not in now or before[key] != now[key])
        if before.get(key) != now.get(key):
            return _difference(before.get(key), now.get(key), (*place, key))
    elif isinstance(before, list) and isinstance(now, list) and len(before) == len(now):
        position = next(position for position in range(len(now)) if before[position] != now[position])
        return _difference(before[position], now[position], (*place, position))
    return place, json.dumps(before), json.dumps(now)
