"""Which requests each load of a study sends."""

import hashlib
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from tuner.errors import suggest
from tuner.study.document import Place, PlacedError
from tuner.study.schema import StudySpec
from tuner.study.wording import counted
from tuner.workload.default_loads import default_loads
from tuner.workload.request import LoadPlan
from tuner.workload.slices import plan_loads, repeated_requests
from tuner.workload.spool import Span, Spool
from tuner.workload.trace import Trace


@dataclass(frozen=True)
class Schedule:
    loads: dict[str, LoadPlan]
    bodies: bytes
    """The bodies that the loads send. Their spans point into this."""

    @property
    def sha256(self) -> str:
        """Which request each load sends, and when."""
        sends = {name: [(s.request.body, round(s.due_s, 6)) for s in load.sends] for name, load in self.loads.items()}
        return hashlib.sha256(msgspec.json.encode(sends)).hexdigest()


def plan_schedule(spec: StudySpec, trace: Trace) -> tuple[StudySpec, Schedule, list[str]]:
    """The spec with default loads filled in, its schedule, and notes on how that was made."""
    notes = []
    if not spec.loads:
        loads, how = default_loads(trace.requests)
        spec = spec.model_copy(update={"loads": loads})
        notes.append(how)
    _check_load_names(spec)
    plans, bodies = _packed(plan_loads(spec.loads, trace.requests, spec.seed), trace.bodies)
    return spec, Schedule(plans, bodies), notes + _load_notes(spec, plans)


def _check_load_names(spec: StudySpec) -> None:
    names = [load.name for load in spec.loads]
    for position, name in enumerate(names):
        if name in names[:position]:
            raise PlacedError(("loads", position, "name"), f"two loads are named `{name}`; rename one")
    uses: dict[Place, str | None] = {("objective", "load"): spec.objective.load}
    uses |= {("constraints", position, "load"): each.load for position, each in enumerate(spec.constraints)}
    for place, used in uses.items():
        if used is not None and used not in names:
            raise PlacedError(place, f"unknown load `{used}`; {suggest(used, names)}")


def _load_notes(spec: StudySpec, plans: dict[str, LoadPlan]) -> list[str]:
    notes = []
    if repeats := repeated_requests(plans):
        notes.append(
            f"The trace is too short for a slice to each load, so {counted(repeats, 'request')} will be sent again. "
            "The loads still share no prefix cache."
        )
    open_loops = {load.name for load in spec.loads if not load.concurrency}
    uses = [(spec.objective.metric, spec.objective_load), *((each.metric, each.load) for each in spec.constraints)]
    for metric, load in uses:
        if metric in ("requests_per_s", "output_tokens_per_s") and (load in open_loops or (not load and open_loops)):
            notes.append(
                f"{metric} at an open loop follows the arrivals until the server saturates. "
                "To compare capacity, use it at a load with `concurrency`."
            )
    return list(dict.fromkeys(notes))


def _packed(plans: dict[str, LoadPlan], spool: Spool) -> tuple[dict[str, LoadPlan], bytes]:
    """Only the bodies in use, in one piece for the worker."""
    bodies = bytearray()
    moved: dict[Span, Span] = {}
    for span in dict.fromkeys(send.request.body for plan in plans.values() for send in plan.sends):
        moved[span] = (len(bodies), span[1])
        bodies += spool.read(span)
    packed = {
        name: replace(
            plan, sends=[replace(s, request=replace(s.request, body=moved[s.request.body])) for s in plan.sends]
        )
        for name, plan in plans.items()
    }
    return packed, bytes(bodies)
