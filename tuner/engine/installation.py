"""An engine's version without running it: `vllm --version` imports torch, which takes ten seconds and more."""

import contextlib
import os
import re
from importlib import metadata
from pathlib import Path

from tuner.engine.machine import Machine

_LAUNCHERS = ("docker", "podman", "nerdctl", "apptainer", "singularity", "enroot", "kubectl", "ssh", "srun")


def is_simulator(command: list[str]) -> bool:
    return any(word == "tuner.sim" or Path(word).name == "spectune-sim" for word in command)


def runs_elsewhere(command: list[str]) -> bool:
    """In a container or on another host, with files and credentials of its own."""
    return any(Path(word).name in _LAUNCHERS for word in command)


def installed_version(machine: Machine, command: list[str]) -> str | None:
    """The version of the distribution whose console script `command` is. None for any other command."""
    program = machine.locate(command[0])
    if program is None or len(command) > 1 or _shadowed(machine):
        return None
    with contextlib.suppress(OSError):
        script = Path(program).resolve()
        with script.open("rb") as file:
            if not re.search(rb"^from vllm\.[\w.]+ import ", file.read(4096), re.MULTILINE):
                return None
        folders = [str(folder) for folder in script.parent.parent.glob("lib/python*/*-packages")]
        versions = {each.version for each in metadata.distributions(name="vllm", path=folders)}
        return versions.pop() if len(versions) == 1 else None
    return None


def _shadowed(machine: Machine) -> bool:
    folders = filter(None, machine.environment.get("PYTHONPATH", "").split(os.pathsep))
    return any(os.path.exists(Path(machine.folder or "", folder, "vllm", "__init__.py")) for folder in folders)
