"""An engine in a container: the parts of a `docker run` or `podman run` command, and a trial's container."""

import contextlib
import re
import time
import uuid
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

import psutil

from tuner.process.tree import STOP_GRACE_S, Outside, Supervised

LABEL = "spectune.engine"
IMAGE_HUB_HOME = "/root/.cache/huggingface"
TOOLS = ("docker", "podman", "nerdctl")

_SHORT = {
    "a": "--attach", "c": "--cpu-shares", "d": "--detach", "e": "--env", "h": "--hostname", "i": "--interactive",
    "l": "--label", "m": "--memory", "p": "--publish", "P": "--publish-all", "q": "--quiet", "t": "--tty",
    "u": "--user", "v": "--volume", "w": "--workdir",
}  # fmt: skip
_ALIASES = {"--net": "--network", "--net-alias": "--network-alias"}
# Every other option takes a value.
_SWITCHES = (
    "--detach", "--disable-content-trust", "--env-host", "--help", "--http-proxy", "--init", "--insecure-registry",
    "--interactive", "--no-healthcheck", "--no-hostname", "--no-hosts", "--oom-kill-disable", "--passwd",
    "--privileged", "--publish-all", "--quiet", "--read-only", "--read-only-tmpfs", "--replace", "--rm", "--rmi",
    "--rootfs", "--sig-proxy", "--tls-verify", "--tty", "--unsetenv-all", "--use-api-socket",
)  # fmt: skip
# A trial decides how the container is attached, named, reached and ended, and which GPUs it has.
_SET_BY_A_TRIAL = (
    "--attach", "--detach", "--detach-keys", "--interactive", "--sig-proxy", "--tty",
    "--cidfile", "--name", "--replace", "--restart", "--rm", "--rmi",
    "--expose", "--ip", "--ip6", "--link", "--mac-address", "--network", "--network-alias", "--pod", "--publish",
    "--publish-all", "--gpus",
)  # fmt: skip
_GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES")
_CDI = "nvidia.com/gpu="
_OFFICIAL_TAG = re.compile(r"(?:^|/)vllm-openai[\w-]*:v?(\d+\.\d+\.\d+(?:rc\d+|\.post\d+)?)(?:$|[-@])")
_LOOK_EVERY_S = 1
_OLD_ENTRY = ["-m", "vllm.entrypoints.openai.api_server"]


@dataclass(frozen=True)
class Option:
    """One option of `run`. A cluster such as `-itd` is several."""

    name: str
    """The long name."""
    value: str | None
    words: list[str]


@dataclass(frozen=True)
class ContainerRun:
    """A command that runs an image."""

    tool: list[str]
    """The words up to and including `run`, with any `sudo` before them."""
    options: list[Option]
    image: str
    inner: list[str]
    """The words after the image."""

    def values(self, name: str) -> list[str]:
        return [option.value or "" for option in self.options if option.name == name]

    @property
    def uses_image_entrypoint(self) -> bool:
        return not (self.inner or self.values("--entrypoint"))

    @property
    def kept_options(self) -> list[Option]:
        """The options that a trial leaves as they are."""
        return [option for option in self.options if _is_kept(option, _GPU_VARIABLES)]

    @property
    def version(self) -> str | None:
        """The release in an official image's tag. Another image's tag may count anything."""
        return found[1] if (found := _OFFICIAL_TAG.search(self.image)) else None

    @property
    def client(self) -> list[str]:
        """What goes before any other subcommand of the same tool."""
        return self.tool[:-1]

    def variables(self, env: Mapping[str, str]) -> dict[str, str]:
        """Those that the command sets by value, and then `env`."""
        return {**dict(each.split("=", 1) for each in self.values("--env") if "=" in each), **env}

    def hub_home(self, env: Mapping[str, str]) -> str:
        """The hub library's folder inside the container."""
        return self.variables(env).get("HF_HOME") or IMAGE_HUB_HOME

    def hub_cache(self, env: Mapping[str, str]) -> str | None:
        """Where the container's model cache is kept: a path here, or a volume's name first. None if it is not kept."""
        return self.source_of(self.variables(env).get("HF_HUB_CACHE") or f"{self.hub_home(env)}/hub")

    def with_folders(self, folders: Iterable[str]) -> "ContainerRun":
        """With these folders of this machine at the same paths inside, unless a mount already covers them."""
        volumes = dict.fromkeys(f"{each}:{each}:ro" for each in folders if not self.source_of(each))
        return replace(self, options=[*self.options, *(Option("--volume", each, ["-v", each]) for each in volumes)])

    def source_of(self, inside: str) -> str | None:
        """What is mounted at this path of the container."""
        path = PurePosixPath(inside)
        mounts = {parts[1]: parts[0] for each in self.values("--volume") if (parts := each.split(":"))[1:]}
        for each in self.values("--mount"):
            keys = dict(field.split("=", 1) for field in each.split(",") if "=" in field)
            if source := keys.get("source") or keys.get("src"):
                mounts[keys.get("target") or keys.get("dst") or keys.get("destination", "")] = source
        target = max(filter(path.is_relative_to, mounts), key=len, default=None)
        return None if target is None else f"{mounts[target]}/{path.relative_to(target)}"

    def for_trial(self, name: str, variables: Mapping[str, str], secrets: Collection[str], gpus: str) -> list[str]:
        """A command that takes `vllm`'s arguments, stays in the foreground, and shares this machine's network.

        `secrets` are names, whose values the tool reads from its environment. `gpus` is a CUDA_VISIBLE_DEVICES.
        """
        tool = list(self.tool)
        if secrets and Path(tool[0]).name == "sudo":
            tool.insert(1, f"--preserve-env={','.join(secrets)}")
        # The official entrypoint is `vllm serve`, or in old images a module that ignores a model given by position.
        to_vllm = self.uses_image_entrypoint or self.inner[-2:] == _OLD_ENTRY
        options = [each for each in self.kept_options if not (to_vllm and each.name == "--entrypoint")]
        kept = [each for each in options if _is_kept(each, {*variables, *secrets})]
        assignments = [*(f"{key}={value}" for key, value in variables.items()), *secrets]
        return [
            *tool,
            *("--rm", "--name", name, "--label", LABEL, "--network", "host"),
            *(word for option in kept for word in option.words),
            *(word for each in assignments for word in ("-e", each)),
            *self._gpu_options([each.strip() for each in gpus.split(",") if each.strip()]),
            *(["--entrypoint", "vllm", self.image] if to_vllm else [self.image, *self.inner]),
        ]

    def _gpu_options(self, ids: list[str]) -> list[str]:
        devices = self.values("--device")
        is_amd = any(each.startswith("/dev/kfd") for each in devices)
        # A container numbers its GPUs from 0, unless it has all of the machine's devices.
        sees_all = is_amd or any(each != "false" for each in self.values("--privileged"))
        visible = ["-e", f"CUDA_VISIBLE_DEVICES={','.join(ids if sees_all else map(str, range(len(ids))))}"]
        if is_amd or not ids:
            return visible
        if any(Path(word).name == "podman" for word in self.tool) or any(each.startswith(_CDI) for each in devices):
            return [*(word for each in ids for word in ("--device", _CDI + each)), *visible]
        # Docker reads the value as a line of CSV, so the quotes are part of it.
        return ["--gpus", f'"device={",".join(ids)}"', *visible]


def _is_kept(option: Option, replaced_variables: Collection[str]) -> bool:
    value = option.value or ""
    return not (
        option.name in _SET_BY_A_TRIAL
        or (option.name == "--device" and value.startswith(_CDI))
        or (option.name == "--env" and value.partition("=")[0] in replaced_variables)
        or (option.name == "--sysctl" and value.startswith("net."))
        # The build must not change between two trials.
        or (option.name == "--pull" and value in ("always", "newer"))
    )


class Container(Supervised):
    """A running container and its client. The container is the daemon's child, and outlives a killed client."""

    def __init__(
        self,
        run: ContainerRun,
        arguments: list[str],
        variables: Mapping[str, str],
        secrets: Collection[str],
        environment: dict[str, str],
        folder: str | None,
    ) -> None:
        """`environment` is the client's. Of it, the container gets the `secrets` and the GPUs."""
        name = f"spectune-{uuid.uuid4().hex[:12]}"
        stop, remove = [*run.client, "stop", "-t", str(STOP_GRACE_S), name], [*run.client, "rm", "-f", "-v", name]
        self._daemon = Outside(stop, remove, environment, folder)
        self._inspect, self._arguments = [*run.client, "inspect", "--format", "{{.State.Pid}}", name], arguments
        self._first: psutil.Process | None = None
        self._looked = time.monotonic()
        command = run.for_trial(name, variables, secrets, environment.get("CUDA_VISIBLE_DEVICES", ""))
        super().__init__([*command, *arguments], environment, folder, self._daemon)

    def members(self) -> list[psutil.Process]:
        """The processes inside it. Empty until it runs, and where this process cannot see them."""
        if self._first is None and time.monotonic() - self._looked >= _LOOK_EVERY_S:
            self._find()
        with contextlib.suppress(psutil.Error):
            return [self._first, *self._first.children(recursive=True)] if self._first else []
        return []

    def _find(self) -> None:
        self._looked = time.monotonic()
        with contextlib.suppress(ValueError, psutil.Error):
            process = self._first or psutil.Process(int(self._daemon.ask(self._inspect)))
            # If the daemon is in a virtual machine, or spectune in a container, the id is another process's here.
            if process.cmdline()[-2:] == self._arguments[-2:]:
                self._first = process

    def settle(self) -> None:
        """Look for its processes a last time. Each look runs a command, which must not disturb a load."""
        self._find()
        self._looked = float("inf")


def parse_run(command: Sequence[str]) -> ContainerRun | None:
    """None for any other command, such as `docker exec` and `docker compose run`, and for one without an image."""
    tool = next((place for place, word in enumerate(command) if Path(word).name in TOOLS), len(command))
    verb = next((place for place in range(tool, len(command)) if command[place] in ("run", "exec", "compose")), None)
    if verb is None or command[verb] != "run":
        return None
    rest, options = list(command[verb + 1 :]), list[Option]()
    while rest and rest[0].startswith("-"):
        if (word := rest.pop(0)) == "--":
            break
        options += [_long(word, rest)] if word.startswith("--") else _short(word, rest)
    return ContainerRun(list(command[: verb + 1]), options, rest[0], rest[1:]) if rest else None


def _long(word: str, rest: list[str]) -> Option:
    """Takes its value from `rest` if it needs one."""
    name, equals, value = word.partition("=")
    name = _SHORT.get(name[1:]) or _ALIASES.get(name, name)
    if equals or name in _SWITCHES or not rest:
        return Option(name, value if equals else None, [word])
    return Option(name, rest[0], [word, rest.pop(0)])


def _short(word: str, rest: list[str]) -> list[Option]:
    """`-itd`, `-dp 80:80`, `-eA=1` and `-d=true`."""
    options: list[Option] = []
    for place, letter in enumerate(word[1:], 2):
        name, tail = _SHORT.get(letter, f"-{letter}"), word[place:]
        if tail and (name not in _SWITCHES or tail.startswith("=")):
            return [*options, Option(name, tail.removeprefix("="), [f"-{letter}{tail}"])]
        options.append(_long(f"-{letter}", rest))
    return options
