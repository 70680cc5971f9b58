"""A config in the formats that users paste.

To add a format, write a function of an `Invocation` and list it in `FORMATS`. The command, the service and the
leaderboard then offer it. The command reads that table for its help, so this module imports nothing slow.
"""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

if TYPE_CHECKING:
    from tuner.report.invocation import Invocation
    from tuner.study.results import Setup, Study
    from tuner.study.space import SpeculativeConfig

_PORT = 8000
# Inside the official image.
_CACHE = "/root/.cache/huggingface"


def export(study: Study, config: SpeculativeConfig | None, form: str, tuned: Sequence[str] | None = None) -> str:
    """`tuned` flags replace the study's. By default the recommended config has the recommended ones."""
    from tuner.report.invocation import Invocation

    if tuned is None:
        tuned = study.engine_args if config == study.recommended else []
    return FORMATS[form].write(Invocation(study, config, tuned))


def as_json(config: SpeculativeConfig | None) -> str:
    return json.dumps(config)


def as_flag(config: SpeculativeConfig) -> str:
    return f"--speculative-config {shlex.quote(as_json(config))}"


def _config_file(invocation: Invocation) -> str:
    flags, command = invocation.config_file("vllm.yaml")
    notes = [f"Save as vllm.yaml, and start with: {command}", *invocation.environment_notes]
    if invocation.keyed:
        notes.append("The model is in that command, so this file alone cannot start a server with no key.")
    return invocation.yaml_file(flags, notes)


def _compose_service(invocation: Invocation) -> str:
    def required(variable: str) -> str:
        return f"${{{variable}:?}}"

    setup, hidden = invocation.study.setup, invocation.hidden_variables
    env = {name: required(name) if name in hidden else _escaped(value) for name, value in invocation.env.items()}
    mounts = [
        {"type": "bind", "source": _escaped(path), "target": _escaped(path), "read_only": read_only}
        for path, read_only in _mounts(invocation).items()
    ]
    service = {
        "image": _image(invocation),
        "entrypoint": ["vllm", "serve"],
        "command": invocation.words(_escaped, required)[0],
        "environment": dict.fromkeys(invocation.secret_variables) | env,
        "ports": [f"{_PORT}:{_PORT}"],
        "ipc": "host",
        "volumes": [f"model-cache:{_CACHE}", *mounts],
    }
    if setup.gpus:
        devices = [{"driver": "nvidia", "count": setup.gpus, "capabilities": ["gpu"]}]
        service["deploy"] = {"resources": {"reservations": {"devices": devices}}}
    document = {"services": {"vllm": service}, "volumes": {"model-cache": {}}}
    return invocation.yaml_file(document, [*_image_notes(invocation), *invocation.key_notes])


def _pod_variables(invocation: Invocation, referenced: list[str]) -> tuple[list[dict[str, Any]], list[str]]:
    """A container's `env`, with the secrets that its arguments refer to, and a note on the Secret that holds those."""
    secrets = list(dict.fromkeys([*referenced, *invocation.hidden_variables]))
    env: list[dict[str, Any]] = [
        {"name": name, "value": _escaped(value)} for name, value in invocation.env.items() if name not in secrets
    ]
    for name in dict.fromkeys([*secrets, *invocation.secret_variables]):
        source = {"name": "vllm", "key": name, **({} if name in secrets else {"optional": True})}
        env.append({"name": name, "valueFrom": {"secretKeyRef": source}})
    return env, [f"The Secret `vllm` must hold {', '.join(secrets)}."] if secrets else []


def _kubernetes_container(invocation: Invocation) -> str:
    setup = invocation.study.setup
    words, referenced = invocation.words(_escaped, lambda name: f"$({name})")
    env, secret_notes = _pod_variables(invocation, referenced)
    # Kubernetes starts a pod whose Secret holds an empty key, and vLLM then asks for none.
    key_guard = ["sh", "-c", f': "${{{invocation.key_variable}:?}}"; exec "$0" "$@"'] if invocation.keyed else []
    container = {
        "name": "vllm",
        "image": _image(invocation),
        "command": [*key_guard, "vllm", "serve"],
        "args": words,
        "env": env,
        "ports": [{"containerPort": _PORT}],
        "readinessProbe": {"httpGet": {"path": "/health", "port": _PORT}},
    }
    if setup.gpus:
        container["resources"] = {"limits": {"nvidia.com/gpu": setup.gpus}}
    notes = [*_image_notes(invocation), "For a pod's spec. Give it a model cache, and a volume in memory at /dev/shm."]
    notes += ["With service links, a Service named vllm would set VLLM_PORT to a URI, and vLLM would not start."]
    notes += [*_mount_notes(invocation), *secret_notes, *invocation.key_notes]
    return invocation.yaml_file({"enableServiceLinks": False, "containers": [container]}, notes)


def _for_platform(platform: str, place: str) -> Callable[[Invocation], str]:
    """The export for a platform that builds the container itself. `place` says where it goes."""

    def write(invocation: Invocation) -> str:
        from tuner.deploy.fragments import Parts, fragment
        from tuner.deploy.text import unknown

        (model, *args), referenced = invocation.words(str, unknown)
        env, secret_notes = _pod_variables(invocation, referenced)
        name = re.sub("[^a-z0-9]+", "-", invocation.study.spec.name.lower())[:30].strip("-") or "vllm"
        text = fragment(platform, Parts(name, model, args, env, _image(invocation), invocation.study.setup.gpus))
        notes = [place, *_mount_notes(invocation)]
        if platform == "ray-serve":
            secrets = ", ".join(dict.fromkeys([*referenced, *invocation.hidden_variables]))
            notes += [f"Left out what needs {secrets}, since this file cannot refer to a secret."] if secrets else []
            return invocation.yaml_file(text, [*notes, "Ray Serve asks its clients for no key."])
        notes += ["Put the claim that holds the model in place of CLAIM."] if "pvc://CLAIM" in text else []
        return invocation.yaml_file(text, [*notes, *_image_notes(invocation), *secret_notes, *invocation.key_notes])

    return write


def _mount_notes(invocation: Invocation) -> list[str]:
    return [f"Mount {path} at the same path." for path in _mounts(invocation)]


def _escaped(text: str) -> str:
    """Compose and Kubernetes both read `$` as the start of a variable."""
    return text.replace("$", "$$")


def _mounts(invocation: Invocation) -> dict[str, bool]:
    return {path: read_only for path, read_only in invocation.paths.items() if path != _CACHE}


def _release(setup: Setup) -> str | None:
    found = re.fullmatch(r"(\d+\.\d+\.\d+(?:\.post\d+)?)(\+.*)?", setup.engine_version or "")
    return found[1] if found else None


def _image(invocation: Invocation) -> str:
    release = _release(invocation.study.setup)
    return invocation.image or f"vllm/vllm-openai:{f'v{release}' if release else 'latest'}"


def _image_notes(invocation: Invocation) -> list[str]:
    setup = invocation.study.setup
    if invocation.image or (setup.gpus and _release(setup) == setup.engine_version):
        return []
    return ["The image is the official one for NVIDIA GPUs, not the build that was measured. Name yours."]


class Format(NamedTuple):
    title: str
    """Of its tab in the leaderboard."""
    language: str
    """For syntax highlighting."""
    write: Callable[[Invocation], str]


FORMATS = {
    "json": Format("JSON", "json", lambda invocation: as_json(invocation.config)),
    # It has no comment, which would swallow the flags that a user adds.
    "shell": Format("Command", "bash", lambda invocation: invocation.shell_command()),
    "yaml": Format("vLLM config", "yaml", _config_file),
    "compose": Format("Compose", "yaml", _compose_service),
    "k8s": Format("Kubernetes", "yaml", _kubernetes_container),
    "helm": Format("Helm", "yaml", _for_platform("helm", "Merge into your values for vLLM's production-stack chart.")),
    "kserve": Format("KServe", "yaml", _for_platform("kserve", "Merge into your LLMInferenceService.")),
    "llm-d": Format("llm-d", "yaml", _for_platform("llm-d", "Merge into your values for the modelservice chart.")),
    "ray-serve": Format("Ray Serve", "yaml", _for_platform("ray-serve", "For the `args` of an LLM application.")),
}

# Typer and FastAPI take their choices from the annotation, and mypy cannot follow one that is computed.
if TYPE_CHECKING:
    FormatName = str
else:
    FormatName = Literal[tuple(FORMATS)]
