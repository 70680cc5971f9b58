"""Say of each config in a study's space whether it is fine, doubtful or refused, and why."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, Literal

from tuner.engine.deployment import Deployment
from tuner.engine.flags import removed_flags
from tuner.engine.machine import Installation
from tuner.engine.options import for_release, refusal
from tuner.engine.probe import obstacle
from tuner.engine.proposers import METHODS, schedulable_methods
from tuner.engine.versions import NEWEST, OLDEST, SALTED_MESSAGES, Release, release_of
from tuner.models.drafter_fit import Finding, depth_fit, refused, warning
from tuner.models.size import GIB, Memory
from tuner.plan.drafters import DrafterCheck, Drafters
from tuner.plan.server_rules import ServerRules
from tuner.plan.trace_needs import sampling_uses, tool_uses
from tuner.study.document import PlacedError
from tuner.study.schema import StudySpec
from tuner.study.space import DEPTH, SCHEDULE, Branch, SpeculativeConfig, config_key
from tuner.study.wording import config_label, counted
from tuner.trace.request import MESSAGES
from tuner.trace.trace import Trace

# The keys that choose a drafter's checkpoint or change how it is loaded.
_DRAFTER_KEYS = (
    *("method", "model", "subfolder", "revision", "quantization", "max_model_len"),
    *("draft_tensor_parallel_size", "use_heterogeneous_vocab"),
)


@dataclass(frozen=True)
class CheckedConfig:
    """A speculative config with what was found against it, and the memory that its drafter takes."""

    config: SpeculativeConfig
    findings: tuple[Finding, ...]
    memory: Memory | None

    @property
    def status(self) -> Literal["fine", "warning", "refused"]:
        return self.findings[0].level if self.findings else "fine"

    @property
    def drafter(self) -> tuple[Any, ...]:
        return tuple(self.config.get(key) for key in ("method", "model", "subfolder"))

    @property
    def reason(self) -> str:
        return ". Also, ".join(finding.message for finding in self.findings)


@dataclass(frozen=True)
class Check:
    """A search space, checked for one version of vLLM."""

    version: str | None
    warnings: list[Finding]
    """About the study as a whole."""
    candidates: list[CheckedConfig]
    branches: list[Branch]
    """Complete for this version, and without the refused configs."""
    current: CheckedConfig | None = None
    unprobed: dict[str, str] = field(default_factory=dict)
    """The methods with several depths that the depth probe cannot serve, each with the reason."""

    @property
    def usable(self) -> list[CheckedConfig]:
        return [candidate for candidate in self.candidates if candidate.status != "refused"]

    @property
    def refused(self) -> list[CheckedConfig]:
        return [candidate for candidate in self.candidates if candidate.status == "refused"]


class Checker:
    """Reads the models once, and checks the space for any version: on a cluster that is known only later."""

    def __init__(self, spec: StudySpec, deployment: Deployment, installation: Installation, trace: Trace) -> None:
        self.deployment, self.installation = deployment, installation
        self._spec, self._probes = spec, spec.probe and spec.strategy == "guided"
        self.drafters = Drafters(spec, deployment, installation, trace)
        self._sampling_uses = cache(lambda fields: sampling_uses(trace, fields))
        self._has_messages_rows = any(request.route == MESSAGES for request in trace.requests)
        self._tool_uses = cache(lambda: tool_uses(trace))
        self._refuse_target()

    def check(self, branches: list[Branch], version: str | None) -> Check:
        release = release_of(version)
        if gone := removed_flags(self.deployment.args, release):
            raise PlacedError(("engine", "args"), f"{release.name} no longer has `{gone[0]}`; remove it")
        server = ServerRules(self.deployment, self.installation, self.drafters.target, release, version)
        sampling = list(self._sampling(release))
        drafters: dict[str, DrafterCheck] = {}
        candidates: dict[str, CheckedConfig] = {}
        left, current = [], None
        for branch, notes in (for_release(branch, release) for branch in branches):
            shared = [*sampling, *(warning("options", note.rstrip(".")) for note in notes)]
            checked = [self._candidate(config, server, shared, drafters) for config in branch.configs()]
            if branch.entry is None:
                current = checked[0]
                continue
            candidates |= {config_key(candidate.config): candidate for candidate in checked}
            if len(out := [each.config for each in checked if each.status == "refused"]) < len(checked):
                left.append(branch.without(out))
        warnings = [*self._warnings(release), *self._graphs(list(candidates.values()), version)]
        warnings += () if server.parses_tools else server.without_parser(self._tool_uses())
        deep = dict.fromkeys(each.method for each in left if len(each.options.get(DEPTH, [])) > 1)
        unprobed = {method: why for method in deep if self._probes and (why := self._probe_obstacle(method, version))}
        return Check(version, warnings, list(candidates.values()), left, current, unprobed)

    def probeable(self, version: str | None) -> list[str]:
        """The methods whose depths the search may measure in one start."""
        return [each for each in METHODS if self._probes and not self._probe_obstacle(each, version)]

    def _probe_obstacle(self, method: str, version: str | None) -> str | None:
        has_schedule, layers = method in self.schedulable(version), getattr(self.drafters.target, "mtp_layers", 1)
        return obstacle(method, self.deployment, has_schedule=has_schedule, mtp_layers=layers)

    def schedulable(self, version: str | None) -> tuple[str, ...]:
        """The methods for which the search may derive a depth schedule."""
        return () if self._drops_schedule(version, if_unread=True) else schedulable_methods(release_of(version))

    def _drops_schedule(self, version: str | None, *, if_unread: bool) -> bool:
        """`if_unread` is whether a target whose config could not be read counts as a mixture of experts."""
        size = self.drafters.size
        has_experts = size.active_parameters < size.parameters if size else if_unread
        return replace(self.deployment, version=version).drops_schedule(has_experts=has_experts)

    def _graphs(self, candidates: list[CheckedConfig], version: str | None) -> Iterator[Finding]:
        engine, installation = self._spec.engine, self.installation
        if engine.gpus != 0 and not installation.simulated and (gpu := engine.accelerator or installation.gpu_name):
            streams = max((load.concurrency or 1 for load in self._spec.loads), default=1)
            depth = max((each.config[DEPTH] for each in candidates if each.status != "refused"), default=0)
            if why := replace(self.deployment, version=version).beyond_graphs(gpu, streams, depth):
                yield warning("graphs", why)

    def _candidate(
        self, config: SpeculativeConfig, server: ServerRules, shared: list[Finding], known: dict[str, DrafterCheck]
    ) -> CheckedConfig:
        findings, memory = [*self._version(config, server.release), *shared], None
        if not any(finding.level == "refused" for finding in findings):
            key = repr([config.get(key) for key in _DRAFTER_KEYS])
            if key not in known:
                known[key] = self.drafters.check(config, server.release)
            findings, memory = [*findings, *known[key].findings], known[key].memory
            if drafter := known[key].config:
                findings += depth_fit(config["method"], config["num_speculative_tokens"], drafter)
            findings += server.findings(config, drafter)
        refusals = [finding for finding in findings if finding.level == "refused"]
        return CheckedConfig(config, tuple(refusals or findings), memory)

    def _version(self, config: SpeculativeConfig, release: Release) -> Iterator[Finding]:
        parallel = self.deployment.tensor_parallel
        if why := refusal(config, release, parallel):
            definite = release.is_known or all(refusal(config, each, parallel) for each in _every_release())
            yield refused("version", why) if definite else warning("version", f"{why}, if that is the engine's version")

        if config.get(SCHEDULE) and self._drops_schedule(".".join(map(str, release.number)), if_unread=False):
            yield refused("options", f"with data parallelism {release.name} would ignore `{SCHEDULE}` here; remove it")

    def _sampling(self, release: Release) -> Iterator[Finding]:
        for name, (count, line) in self._sampling_uses(release.refused_sampling_fields).items():
            uses = f"the trace has {counted(count, 'request')} with `{name}` (first on line {line})"
            fix = "upgrade vLLM, or drop the field from your clients and the trace"
            yield refused("sampling", f"{uses}, which {release.name} refuses under speculation; {fix}")

    def _refuse_target(self) -> None:
        finding, target = self.drafters.target_finding, self.drafters.target
        if finding and finding.level == "refused":
            raise PlacedError(("model",), finding.message)
        if target and target.section("speculators_config"):
            verifier = target.verifier or "its verifier"
            cause = "this is a speculators checkpoint, which turns speculation on by itself, so there is no baseline"
            raise PlacedError(("model",), f"{cause}; name {verifier} here, and this one in `search_space`")

    def _warnings(self, release: Release) -> Iterator[Finding]:
        if release.warning:
            yield warning("version", release.warning.rstrip("."))
        if self._has_messages_rows and release.number not in SALTED_MESSAGES:
            shared = "so a load can find an earlier one's prompts in the prefix cache, which shortens its prefill"
            yield warning("version", f"{release.name} ignores `cache_salt` on {MESSAGES}, {shared}; use 0.27 or later")
        if self.drafters.target_finding:
            yield self.drafters.target_finding
        size, memory, context = self.drafters.size, self.drafters.memory, self.drafters.context
        if size and memory and memory.kv_cache_tokens == 0:
            weights = f"the model's weights, about {size.weight_bytes / GIB:,.0f} GiB, leave no room for the KV cache"
            yield warning("memory", f"{weights}; raise `--tensor-parallel-size`")
        elif size and size.is_plain and memory and context and (memory.kv_cache_tokens or context) < context:
            room = f"the KV cache holds about {memory.kv_cache_tokens:,} tokens, and one request may need {context:,}"
            yield warning("memory", f"{room}, so vLLM may not start; lower `--max-model-len` or add memory")


@cache
def _every_release() -> list[Release]:
    first, last = (release_of(version).number[1] for version in (OLDEST, NEWEST))
    return [release_of(f"0.{minor}") for minor in range(first, last + 1)]


def grouped(candidates: list[CheckedConfig]) -> list[list[CheckedConfig]]:
    """Configs of one drafter with the same findings, which share a line in a report."""
    groups: dict[object, list[CheckedConfig]] = {}
    for candidate in candidates:
        groups.setdefault((candidate.drafter, candidate.findings, candidate.memory), []).append(candidate)
    return list(groups.values())


def group_label(group: list[CheckedConfig]) -> str:
    """The options that all share, and the depths."""
    first, depths = group[0].config, sorted({each.config[DEPTH] for each in group})
    shared = {key: value for key, value in first.items() if all(each.config.get(key) == value for each in group)}
    if not {"prompt_lookup_min", "prompt_lookup_max"} <= set(shared):
        shared = {key: value for key, value in shared.items() if not key.startswith("prompt_lookup")}
    is_range = len(depths) > 2 and depths[-1] - depths[0] == len(depths) - 1
    label = config_label(shared | {DEPTH: f"{depths[0]}-{depths[-1]}" if is_range else ",".join(map(str, depths))})
    return label if len(group) == len(depths) else f"{label} ({counted(len(group), 'config')})"


def sentence(text: str) -> str:
    """Findings about a whole study start with a plain word, or with `vLLM`."""
    return f"{text if text.startswith('vLLM') else text[0].upper() + text[1:]}."


def check_notes(check: Check) -> list[str]:
    """The notes that are stored with a study. An unknown version is among its caveats already."""
    notes = [sentence(each.message) for each in check.warnings if check.version or each.rule != "version"]
    if check.current and check.current.status == "warning":
        notes.append(f"Warning for the current {reasons_text([check.current])}")
    for group in grouped(check.candidates):
        if (status := group[0].status) != "fine":
            notes.append(f"{'Skipped' if status == 'refused' else 'Warning for'} {reasons_text(group)}")
    return notes + [
        f"Each depth of {each} needs a start of its own, since {why}." for each, why in check.unprobed.items()
    ]


def reasons_text(candidates: list[CheckedConfig]) -> str:
    labels: dict[str, list[str]] = {}
    for group in grouped(candidates):
        labels.setdefault(group[0].reason, []).append(group_label(group))
    return " ".join(f"{' and '.join(each)}: {reason}." for reason, each in labels.items())
