"""Which requests each load of a study sends, with their bodies, ready for a worker."""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from tuner.errors import suggest
from tuner.replay.default_loads import default_loads
from tuner.replay.loads import Rounds, plan_loads, repeated_requests
from tuner.replay.rate_search import STEPS, STEPS_UNAIDED, requests_without_repeats, too_few_requests
from tuner.search.budget import CONFIRMATION_STARTS, REQUEST_SETS
from tuner.search.noise import MIN_PAIRS
from tuner.study.document import Place, PlacedError
from tuner.study.metrics import LATENCY_METRICS, RATE_METRICS, SUSTAINED
from tuner.study.schema import DEFAULT_DURATION_S, StudySpec
from tuner.study.wording import counted
from tuner.trace.request import LoadPlan, Send
from tuner.trace.spool import Span, Spool
from tuner.trace.trace import Trace

_SLO_LOAD = "{name: capacity, slo: {ttft_p95_ms: 500, tpot_p95_ms: 30}}"


@dataclass(frozen=True)
class Bodies:
    """Some of a spool's bodies, end to end. They stay on disk, and each pass over them reads one at a time."""

    spool: Spool
    spans: list[Span]

    def __iter__(self) -> Iterator[bytes]:
        return map(self.spool.read, self.spans)


@dataclass(frozen=True)
class Schedule:
    """Every request that a study will send, by load."""

    loads: dict[str, LoadPlan]
    confirmation: Rounds
    """The loads that the verdict depends on, with other requests."""
    bodies: Bodies
    """The bodies that the loads send. Their spans point into this."""

    @property
    def sha256(self) -> str:
        """Which request each load sends, and when."""
        plans = [*self.loads.items(), *self.confirmation.items()]
        sends = [(name, [(send.request.body, round(send.due_s, 6)) for send in load.sends]) for name, load in plans]
        waits = [round(send.tool_s, 6) for _, load in plans for send in load.sends if send.tool_s]
        return hashlib.sha256(msgspec.json.encode([*sends, *waits])).hexdigest()


def _packed(plans: dict[str, LoadPlan], confirmation: Rounds, spool: Spool) -> Schedule:
    """Only the bodies in use, each once, at the places that they will have in a worker's spool."""
    moved: dict[Span, Span] = {}
    size = 0

    def pack(send: Send) -> Send:
        nonlocal size
        if (span := send.request.body) not in moved:
            moved[span] = (size, span[1])
            size += span[1]
        # A recorded answer stays behind, in the trace's spool.
        return replace(send, request=replace(send.request, body=moved[span], answer=None))

    loads = {name: replace(plan, sends=list(map(pack, plan.sends))) for name, plan in plans.items()}
    again = {key: replace(plan, sends=list(map(pack, plan.sends))) for key, plan in confirmation.items()}
    return Schedule(loads, again, Bodies(spool, list(moved)))


def plan_schedule(
    spec: StudySpec, trace: Trace, measured: dict[str, list[Send]] | None = None
) -> tuple[StudySpec, Schedule, list[str]]:
    """The spec with default loads filled in, its schedule, and notes on how that was made.

    `measured` is what the baseline of a study that goes on was sent, which its candidates must get too.
    """
    notes = []
    if not spec.loads:
        loads, how = default_loads(trace.requests)
        spec = spec.model_copy(update={"loads": loads})
        notes.append(how)
    _check_load_names(spec)
    _check_slos(spec, len(trace.requests))
    _check_objective(spec)
    if spec.fleet and not spec.slo_loads:
        raise PlacedError(
            ("fleet",), f"replicas are counted at an SLO, and no load has one; add a load like {_SLO_LOAD}"
        )
    plans, rounds = plan_loads(spec.loads, trace.requests, spec.seed, spec.confirmed_loads, REQUEST_SETS, measured)
    first = {name: rounds[0, name] for name in spec.confirmed_loads}
    notes += _load_notes(spec, plans) + _confirmation_notes(spec, plans, first)
    return spec, _packed(plans, rounds, trace.bodies), notes


def _check_load_names(spec: StudySpec) -> None:
    names = [load.name for load in spec.loads]
    for position, name in enumerate(names):
        if name in names[:position]:
            raise PlacedError(("loads", position, "name"), f"two loads are named `{name}`; rename one")
    uses: dict[Place, str | None] = {("objective", "load"): spec.objective.load}
    uses |= {("objective", "weights", name): name for name in spec.objective.weights}
    uses |= {("constraints", position, "load"): each.load for position, each in enumerate(spec.constraints)}
    for place, used in uses.items():
        if used is not None and used not in names:
            raise PlacedError(place, f"unknown load `{used}`; {suggest(used, names)}")


def _check_slos(spec: StudySpec, requests: int) -> None:
    """A load with an SLO needs enough requests, and only it has a sustained rate."""
    for position, load in enumerate(spec.loads):
        if load.slo and (problem := too_few_requests(load, requests)):
            raise PlacedError(
                ("loads", position, "slo" if requests < (load.requests or math.inf) else "requests"), problem
            )
    uses: list[tuple[Place, str, str | None]] = [
        (("objective", "metric"), spec.objective.metric, name) for name in spec.objective_weights
    ]
    uses += [(("constraints", place, "metric"), each.metric, each.load) for place, each in enumerate(spec.constraints)]
    for place, metric, name in uses:
        if any(spec.is_measured_at(metric, load.name) for load in spec.loads if name in (None, load.name)):
            continue
        if metric == SUSTAINED:
            fix = f"name the load `{next(iter(spec.slo_loads))}`" if spec.slo_loads else f"add one like {_SLO_LOAD}"
            raise PlacedError(place, f"{metric} is measured at a load with an `slo`; {fix}")
        latency = (
            "put it into that `slo`" if metric in LATENCY_METRICS and place[0] == "constraints" else f"use {SUSTAINED}"
        )
        raise PlacedError(
            place,
            f"a load with an `slo` runs at many rates, so it has no one {metric}; {latency}, or name another load",
        )


def _check_objective(spec: StudySpec) -> None:
    """An open loop that keeps up completes what arrives, whatever the config."""
    metric = spec.objective.metric
    for load in (each for each in spec.loads if each.name in spec.objective_weights and not each.concurrency):
        if metric in RATE_METRICS and not (metric == "goodput_per_s" and spec.latency_limits(load.name)):
            limit = ", or set a `max` on a latency there" * (metric == "goodput_per_s")
            raise PlacedError(
                ("objective", "metric"),
                f"{metric} at the open loop `{load.name}` follows the arrivals, so every config that keeps up would "
                f"tie; name a load with `concurrency`, or choose a latency such as e2e_p50_ms{limit}",
            )


def _load_notes(spec: StudySpec, plans: dict[str, LoadPlan]) -> list[str]:
    notes, suffix = [], any(entry.get("method") == "suffix" for entry in [*spec.search_space, spec.current or {}])
    if repeats := repeated_requests(plans):
        notes.append(
            f"The trace is too short for a slice to each load, so {counted(repeats, 'request')} will be sent again. "
            "The loads still share no prefix cache."
        )
        if suffix:
            notes.append("suffix remembers answers, so its server is started anew before a load that repeats one.")
    for load in (load for load in spec.loads if load.slo):
        slow = f", or up to {load.duration_s:g} s where answers are slow or few" * (
            load.duration_s > DEFAULT_DURATION_S
        )
        notes.append(
            f"The load {load.name} tries up to {STEPS} rates in a start ({STEPS_UNAIDED} in the first), each for up "
            f"to {min(load.duration_s, DEFAULT_DURATION_S):g} s{slow}."
        )
        if suffix and (count := len(plans[load.name].sends)) < (wanted := requests_without_repeats(load)):
            notes.append(
                f"suffix remembers answers, so its server is started anew whenever the {count:,} requests of "
                f"{load.name} run out. With a trace of {2 * wanted:,} that is rare."
            )
    open_loops = {load.name for load in spec.loads if load.rate or load.speed}
    for metric, name in ((each.metric, each.load) for each in spec.constraints):
        if metric in ("requests_per_s", "output_tokens_per_s") and (name in open_loops or (not name and open_loops)):
            notes.append(
                f"{metric} at an open loop follows the arrivals until the server saturates. "
                "To compare capacity, use it at a load with `concurrency`."
            )
    return list(dict.fromkeys(notes))


def _confirmation_notes(spec: StudySpec, plans: dict[str, LoadPlan], confirmation: dict[str, LoadPlan]) -> list[str]:
    if spec.budget.starts < (least := 2 + CONFIRMATION_STARTS + 2 * bool(spec.current)):
        return [f"A budget under {least} starts has no room to confirm a winner, so the verdict cannot be `enable`."]
    if (fewest := min(len(confirmation[name].sends) for name in spec.objective_weights)) < MIN_PAIRS:
        return [
            f"The objective rests on {counted(fewest, 'request')}, and a gain cannot be confirmed on fewer than "
            f"{MIN_PAIRS}. Use a longer trace or load."
        ]
    searched = {send.request.line for plan in plans.values() for send in plan.sends}
    lines = [send.request.line for plan in confirmation.values() for send in plan.sends]
    if not (known := sum(line in searched for line in lines)):
        return []
    return [
        f"The trace is too short for a confirmation on new requests: the search also uses {known:,} of its "
        f"{len(lines):,}. A config that happens to suit those will look a little too good."
    ]
