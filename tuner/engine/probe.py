"""spectune's side of the depth probe: hand it to one start of vLLM, give it orders, and read its steps."""

import dataclasses
import json
import os
import re
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec

from tuner.engine import probe_scheduler
from tuner.engine.container import parse_run
from tuner.engine.deployment import Deployment
from tuner.engine.flags import flag_value
from tuner.engine.machine import Machine
from tuner.errors import SpectuneError
from tuner.study.schema import Engine
from tuner.study.space import DEPTH, SCHEDULE, SpeculativeConfig

_MODULE, _FLAG = "spectune_probe", "--scheduler-cls"
# With these, a lowered depth costs what a start at that depth costs.
_SWITCHES = ("ngram", "ngram_gpu", "draft_model", "eagle", "eagle3", "mtp")
_USUAL_MAX_SEQS = 256
_BLAMED = re.compile(f"spectune.probe|scheduler.cls|{SCHEDULE}|dynamic.s(d|pec)", re.IGNORECASE)
# Some releases give up full CUDA graphs under a schedule, and are then slower than a plain start.
_SLOWED = "Overriding cudagraph_mode"


class Step(msgspec.Struct, frozen=True, gc=False):
    """One step of the engine. The counts are sums over its requests."""

    depth: int
    steady: bool
    """Whether it held no prefill, and verified drafts of its own depth."""
    batch: int
    context: int
    drafted: int
    accepted: int
    ms: float


class ProbeFailure(SpectuneError):
    """The probe does not work in this engine. That says nothing about the config."""


class Probe:
    """The probe of one start. Call `close` whatever happens."""

    args = (_FLAG, f"{_MODULE}.scheduler")

    def __init__(self, deepest: SpeculativeConfig) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="spectune-probe-"))
        self._read_bytes = 0
        shutil.copyfile(probe_scheduler.__file__, self._folder / f"{_MODULE}.py")
        # A container's root would make this folder its own, and this user could not remove it.
        (self._folder / "__pycache__").mkdir()
        self.deal([deepest])

    def variables(self, environment: Mapping[str, str]) -> dict[str, str]:
        return {"PYTHONPATH": os.pathsep.join(filter(None, [environment.get("PYTHONPATH"), str(self._folder)]))}

    def handed_to(self, machine: Machine, engine: Engine) -> tuple[Machine, Engine]:
        """The machine and the engine, changed so that vLLM can import the probe."""
        if (run := parse_run(engine.command)) is None:
            environment = machine.environment | self.variables(machine.environment)
            return dataclasses.replace(machine, environment=environment), engine
        command = [*run.tool, "-v", f"{self._folder}:{self._folder}", *engine.command[len(run.tool) :]]
        env = engine.env | self.variables(run.variables(engine.env))
        return machine, engine.model_copy(update={"command": command, "env": env})

    def require_working(self, log: str) -> None:
        """Raise unless the engine, which is healthy, has loaded the probe and runs as fast as without it."""
        if not (self._folder / probe_scheduler.STEPS).exists():
            raise ProbeFailure(f"the engine ignores {_FLAG}, or has dropped the depth schedule that the probe needs")
        if _SLOWED in log:
            raise ProbeFailure("this vLLM gives up full CUDA graphs when the depth can change")

    def deal(self, configs: Sequence[SpeculativeConfig]) -> None:
        """From the next request on, switch at random among these configs' depths. Earlier steps are forgotten."""
        schedules = [config.get(SCHEDULE) or [[1, 1, config[DEPTH]]] for config in configs]
        draft = self._folder / "draft"
        draft.write_text(json.dumps(schedules))
        draft.replace(self._folder / probe_scheduler.ORDERS)
        if (steps := self._folder / probe_scheduler.STEPS).exists():
            self._read_bytes = steps.stat().st_size

    def new_steps(self) -> list[Step]:
        """The steps since the last call, or since `deal`."""
        with (self._folder / probe_scheduler.STEPS).open("rb") as file:
            file.seek(self._read_bytes)
            lines = b"".join(file.read().rpartition(b"\n")[:2])
        self._read_bytes += len(lines)
        return msgspec.json.Decoder(Step).decode_lines(lines)

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)


def obstacle(method: str, deployment: Deployment, *, has_schedule: bool, mtp_layers: int) -> str | None:
    """Why this method's depths cannot share a start, as far as that shows before one."""
    if method == "suffix":
        return "it would draft a request that it has answered before from memory"
    if method not in _SWITCHES or (method == "mtp" and mtp_layers > 1):
        return "it drafts its whole block even when fewer tokens are asked for"
    if not has_schedule:
        return "this vLLM cannot change its depth while it runs"
    if deployment.value(_FLAG):
        return f"the engine has a {_FLAG} of its own"
    return "the steps of a pipeline overlap" if (deployment.count("--pipeline-parallel-size") or 1) > 1 else None


def is_to_blame(engine: Engine, error: str, log: str) -> bool:
    """Whether an engine that failed did so because of the probe, and not of its config."""
    # The probe's PYTHONPATH hides one that an image sets, and a daemon may refuse any mount.
    in_container = parse_run(engine.command) and re.search("No module named|response from daemon", error)
    return bool(_BLAMED.search(error) or in_container) or f"{_MODULE}.py" in log


def starting_config(
    deepest: SpeculativeConfig, depths: Sequence[int], batch: int, args: list[str]
) -> SpeculativeConfig:
    """The config to start with. Its schedule is never followed: it only makes vLLM prepare each depth.

    vLLM captures a depth's CUDA graphs up to the widest batch that the schedule gives it. So each depth is listed just
    above `batch`, the widest that the loads need, which keeps the graphs few.
    """
    limit = flag_value(args, "--max-num-seqs") or ""
    others = [depth for depth in depths if depth != deepest[DEPTH]]
    widest = max(1, min(batch, (int(limit) if limit.isdecimal() else _USUAL_MAX_SEQS) - len(others) - 1))
    tiers = [[widest + place, widest + place, depth] for place, depth in enumerate([*others, deepest[DEPTH]], 1)]
    return deepest | {SCHEDULE: [[1, widest, deepest[DEPTH]], *tiers]}
