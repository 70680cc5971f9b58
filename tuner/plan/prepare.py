"""Everything that can be checked and planned before a server starts."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec.structs import replace

from tuner.engine.arguments import check_arguments
from tuner.engine.options import check_branch
from tuner.errors import suggest
from tuner.study.document import Place, PlacedError
from tuner.study.loading import StudyFile, read_study
from tuner.study.schema import StudySpec
from tuner.study.space import Branch, parse_space
from tuner.study.wording import counted
from tuner.workload.default_loads import default_loads
from tuner.workload.replicas import one_replica
from tuner.workload.request import LoadPlan
from tuner.workload.slices import plan_loads, repeated_requests
from tuner.workload.spool import Span, Spool
from tuner.workload.trace import read_trace


@dataclass(frozen=True)
class Plan:
    file: StudyFile
    spec: StudySpec
    """The file's spec, with default loads filled in."""
    branches: list[Branch]
    loads: dict[str, LoadPlan]
    bodies: bytes
    """The bodies that the loads send. Their spans point into this."""
    trace_sha256: str
    notes: list[str]

    @property
    def schedule_sha256(self) -> str:
        """Which request each load sends, and when."""
        sends = {name: [(s.request.body, round(s.due_s, 6)) for s in load.sends] for name, load in self.loads.items()}
        return hashlib.sha256(msgspec.json.encode(sends)).hexdigest()


def prepare(path: Path) -> Plan:
    file = read_study(path)
    try:
        return _prepare(file)
    except PlacedError as error:
        raise file.error(error.place, str(error)) from None


def _prepare(file: StudyFile) -> Plan:
    spec, notes = file.spec, []
    check_arguments(spec.engine)
    branches = parse_space(spec.search_space)
    for branch in branches:
        check_branch(branch)
    _check_model_folders(spec, branches)
    if spec.objective.min_gain >= 1:
        notes.append(f"min_gain is a share: {spec.objective.min_gain:g} asks for {1 + spec.objective.min_gain:g}x.")
    if not os.path.isfile(spec.trace.path):
        raise PlacedError(("trace", "path"), f"there is no file {spec.trace.path}; the path is relative to the study")
    trace = read_trace(Path(spec.trace.path))
    requests = trace.requests
    if spec.trace.replicas > 1:
        requests = one_replica(requests, spec.trace.replicas, spec.seed)
        notes.append(
            f"One replica of {spec.trace.replicas} gets {len(requests):,} of {len(trace.requests):,} requests."
        )
    if not spec.loads:
        loads, how = default_loads(requests)
        spec = spec.model_copy(update={"loads": loads})
        notes.append(how)
    _check_load_names(spec)
    plans, bodies = _packed(plan_loads(spec.loads, requests, spec.seed), trace.bodies)
    return Plan(file, spec, branches, plans, bodies, trace.sha256, notes + _load_notes(spec, plans))


def _check_model_folders(spec: StudySpec, branches: list[Branch]) -> None:
    """Relative folders that exist are absolute by now. An absolute one may exist on the workers alone."""
    models: list[tuple[Place, str]] = [(("model",), spec.model)]
    models += [(("search_space", b.entry, "model"), each) for b in branches for each in b.options.get("model", [])]
    for place, model in models:
        if model.startswith(("./", "../", "~")):
            raise PlacedError(place, f"there is no folder {model}; the path is relative to the study")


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
