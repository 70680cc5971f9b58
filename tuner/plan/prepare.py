"""Everything that can be checked and planned before a server starts."""

from dataclasses import dataclass
from pathlib import Path

from tuner.engine.arguments import check_arguments
from tuner.engine.options import check_branch
from tuner.plan.loads import Schedule, plan_schedule
from tuner.study.document import Place, PlacedError
from tuner.study.loading import StudyFile, read_study
from tuner.study.schema import StudySpec
from tuner.study.space import Branch, parse_space
from tuner.workload.source import read_source
from tuner.workload.trace import Trace


@dataclass(frozen=True)
class Plan:
    file: StudyFile
    spec: StudySpec
    """The file's spec, with default loads filled in."""
    branches: list[Branch]
    trace: Trace
    schedule: Schedule
    notes: list[str]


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
    trace = read_source(spec.trace, spec.seed)
    spec, schedule, load_notes = plan_schedule(spec, trace)
    return Plan(file, spec, branches, trace, schedule, [*notes, *trace.notes, *load_notes])


def _check_model_folders(spec: StudySpec, branches: list[Branch]) -> None:
    """Relative folders that exist are absolute by now. An absolute one may exist on the workers alone."""
    models: list[tuple[Place, str]] = [(("model",), spec.model)]
    models += [(("search_space", b.entry, "model"), each) for b in branches for each in b.options.get("model", [])]
    for place, model in models:
        if model.startswith(("./", "../", "~")):
            raise PlacedError(place, f"there is no folder {model}; the path is relative to the study")
