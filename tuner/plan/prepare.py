"""Everything that can be checked and planned before a server starts."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from tuner.engine.container import IMAGE_HUB_HOME, parse_run
from tuner.engine.deployment import Deployment, check_arguments
from tuner.engine.flags import config_arguments, flag_value, uses_of, without_flags
from tuner.engine.launch import runs_elsewhere
from tuner.engine.machine import find_installation
from tuner.engine.options import check_branch
from tuner.engine.secrets import read_with_secrets
from tuner.engine.tuned_flags import check_tune
from tuner.models.drafter_fit import refused
from tuner.models.hub import is_local
from tuner.plan.check import Check, CheckedConfig, Checker, check_notes, reasons_text
from tuner.plan.loads import Schedule, plan_schedule
from tuner.plan.timing import Assumptions, Starts, TimeEstimate, time_estimate
from tuner.study.document import Place, PlacedError
from tuner.study.loading import StudyFile
from tuner.study.schema import Engine, StudySpec
from tuner.study.space import Branch, SpeculativeConfig, parse_space
from tuner.trace.trace import Trace, read_source


@dataclass(frozen=True)
class Plan:
    """A study that passed `check`, with all that running it needs."""

    file: StudyFile
    spec: StudySpec
    """The file's spec, with default loads filled in."""
    trace: Trace
    schedule: Schedule
    load_notes: list[str]
    """The notes that do not depend on the engine's version."""
    checker: Checker
    check: Check
    config_args: list[str] | None
    """The flags in the engine's `--config` file, if there is one that could be read."""

    @property
    def branches(self) -> list[Branch]:
        """Only configs that are complete for the engine's version, and not refused."""
        return self.check.branches

    @property
    def notes(self) -> list[str]:
        return [*self.load_notes, *check_notes(self.check)]

    @property
    def time_estimate(self) -> TimeEstimate:
        configs = [each.config for each in self.check.usable]
        starts = Starts.of(self.spec, configs, self.checker.probeable(self.check.version))
        assumed = Assumptions.of(self.spec, self.checker, self.trace)
        return time_estimate(self.spec, self.schedule.loads, len(configs), starts, assumed)

    def for_version(self, version: str | None) -> "Plan":
        """Checked again for the version that a worker reports."""
        if version == self.check.version:
            return self
        return replace(self, check=self.checker.check(parse_space(self.spec.search_space, self.spec.current), version))

    def without_weights(self, why: Callable[[SpeculativeConfig], str | None]) -> "Plan":
        """With those configs refused for which `why` tells that their weights could not be downloaded."""
        candidates = [
            CheckedConfig(each.config, (refused("download", reason),), None) if (reason := why(each.config)) else each
            for each in self.check.usable
        ]
        lacking = ((branch, list(filter(why, branch.configs()))) for branch in self.branches)
        left = [each.without(out) if out else each for each, out in lacking if len(out) < len(each.configs())]
        return replace(self, check=replace(self.check, candidates=[*candidates, *self.check.refused], branches=left))

    def require_candidates(self) -> None:
        if (current := self.check.current) and current.status == "refused":
            fix = "Give the study the engine, the flags and the traffic that production has, or remove `current`"
            raise self.file.error(("current",), f"it cannot be measured: {current.reason}. {fix}.")
        if not self.check.usable:
            raise self.file.error(("search_space",), f"no candidate is left. {reasons_text(self.check.refused)}")


def prepare(path: Path, *, on_cluster: bool = False, vllm_version: str | None = None, ask_engine: bool = True) -> Plan:
    """Raises InputError for a mistake in the study. Refused candidates are no mistake: see `require_candidates`.

    Without `ask_engine`, a version that cannot be read from the installation is left for `for_version`.
    """
    return prepare_file(
        read_with_secrets(path), on_cluster=on_cluster, vllm_version=vllm_version, ask_engine=ask_engine
    )


def prepare_file(
    file: StudyFile,
    *,
    on_cluster: bool,
    vllm_version: str | None,
    ask_engine: bool,
    max_paired_bytes: int | None = None,
) -> Plan:
    with placed_in(file):
        spec, notes = file.spec, list[str]()
        check_arguments(spec.engine)
        file_args = _config_file_arguments(spec.engine, file.folder, on_cluster, notes)
        check_tune(spec.engine, [*(file_args or []), *spec.engine.args])
        branches = parse_space(spec.search_space, spec.current)
        for branch in branches:
            check_branch(branch)
        _check_model_folders(spec, branches)
        if spec.objective.min_gain >= 1:
            notes.append(f"min_gain is a share: {spec.objective.min_gain:g} asks for {1 + spec.objective.min_gain:g}x.")
        run, uses_cache = parse_run(spec.engine.command), not uses_of(spec.engine.args, "--download-dir")
        if run and uses_cache and not (run.hub_cache(spec.engine.env) or is_local(spec.model)):
            mount = f"-v /path/to/cache:{IMAGE_HUB_HOME}"
            notes.append(f"The container keeps no model cache, so each start downloads the model. Add `{mount}`.")
        trace = read_source(spec.trace, spec.seed, max_paired_bytes)
        spec, schedule, load_notes = plan_schedule(spec, trace)
        installation = find_installation(
            spec.engine, file.folder, on_cluster=on_cluster, version=vllm_version, ask_engine=ask_engine
        )
        deployment = Deployment([*(file_args or []), *spec.engine.args], file.folder, installation.version)
        checker = Checker(spec, deployment, installation, trace)
        check = checker.check(branches, installation.version)
        return Plan(file, spec, trace, schedule, [*notes, *trace.notes, *load_notes], checker, check, file_args)


@contextmanager
def placed_in(file: StudyFile) -> Iterator[None]:
    """Turns a PlacedError into an InputError that names the file and the line."""
    try:
        yield
    except PlacedError as error:
        raise file.error(error.place, str(error)) from None


def _config_file_arguments(engine: Engine, folder: Path, on_cluster: bool, notes: list[str]) -> list[str] | None:
    if not (name := flag_value(engine.args, "--config")):
        return None
    place: Place = ("engine", "args", uses_of(engine.args, "--config")[-1].position + 1)
    if not os.path.isfile(folder / name):
        if not (on_cluster or runs_elsewhere(engine.command) or Path(name).is_absolute()):
            raise PlacedError(place, f"there is no file {name}; the path is relative to the study")
        notes.append(f"Could not check {name}, which is not on this machine.")
        return None
    # The host and the port that spectune passes win over the file's.
    args = without_flags(config_arguments(folder / name), "--host", "--port")
    try:
        check_arguments(engine.model_copy(update={"args": [*args, *engine.args]}))
    except PlacedError as error:
        raise PlacedError(place, f"in {name}, {error}") if error.place[1] == "args" else error from None
    return args


def _check_model_folders(spec: StudySpec, branches: list[Branch]) -> None:
    """Relative folders that exist are absolute by now. An absolute one may exist on the workers alone."""
    models: list[tuple[Place, str]] = [(("model",), spec.model)]
    models += [((*b.place, "model"), each) for b in branches for each in b.options.get("model", [])]
    for place, model in models:
        if model.startswith(("./", "../", "~")):
            raise PlacedError(place, f"there is no folder {model}; the path is relative to the study")
