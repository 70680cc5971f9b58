"""A config as a Compose service and as a Kubernetes container. Both read `$` as the start of a variable."""

import re
from collections.abc import Callable
from typing import Any

from tuner.engine.arguments import flag_value
from tuner.study.results import Study
from tuner.study.secrets import HIDDEN, secret_variables
from tuner.study.space import SpeculativeConfig

Document = Any

_PORT = 8000
_CACHE = "/root/.cache/huggingface"


def compose_service(study: Study, config: SpeculativeConfig | None, arguments: list[str]) -> tuple[Document, list[str]]:
    """With the lines of its comment. `arguments` follow `vllm serve`."""
    words, _ = _escaped(arguments, lambda name: f"${{{name}:?}}")
    env = {
        key: f"${{{key}:?}}" if HIDDEN in each else each.replace("$", "$$")
        for key, each in study.spec.engine.env.items()
    }
    paths = [path.replace("$", "$$") for path in _paths(study, config, arguments)]
    service = {
        "image": _image(study),
        "entrypoint": ["vllm", "serve"],
        "command": words,
        "environment": {"HF_TOKEN": None, **env},
        "ports": [f"{_PORT}:{_PORT}"],
        "ipc": "host",
        "volumes": [
            f"model-cache:{_CACHE}",
            *({"type": "bind", "source": p, "target": p, "read_only": True} for p in paths),
        ],
    }
    if gpus := study.setup.get("gpus"):
        devices = [{"driver": "nvidia", "count": gpus, "capabilities": ["gpu"]}]
        service["deploy"] = {"resources": {"reservations": {"devices": devices}}}
    return {"services": {"vllm": service}, "volumes": {"model-cache": {}}}, _image_notes(study)


def k8s_container(study: Study, config: SpeculativeConfig | None, arguments: list[str]) -> tuple[Document, list[str]]:
    words, secrets = _escaped(arguments, lambda name: f"$({name})")
    env = study.spec.engine.env
    secrets = list(dict.fromkeys([*secrets, *(key for key, value in env.items() if HIDDEN in value)]))
    variables: list[dict[str, Any]] = [
        {"name": k, "value": v.replace("$", "$$")} for k, v in env.items() if k not in secrets
    ]
    variables += [{"name": name, "valueFrom": {"secretKeyRef": {"name": "vllm", "key": name}}} for name in secrets]
    container: dict[str, Any] = {"name": "vllm", "image": _image(study), "command": ["vllm", "serve"], "args": words}
    container |= {"env": variables} if variables else {}
    container["ports"] = [{"containerPort": _PORT}]
    container["readinessProbe"] = {"httpGet": {"path": "/health", "port": _PORT}}
    if gpus := study.setup.get("gpus"):
        container["resources"] = {"limits": {"nvidia.com/gpu": gpus}}
    notes = [*_image_notes(study), "For a pod's spec. Give it a model cache, and a volume in memory at /dev/shm."]
    notes += [f"Mount {path} at the same path." for path in _paths(study, config, arguments)]
    notes += [f"The Secret `vllm` must hold {', '.join(secrets)}."] if secrets else []
    return {"containers": [container]}, notes


def _escaped(arguments: list[str], reference: Callable[[str], str]) -> tuple[list[str], list[str]]:
    """And the variables that hold their secrets."""
    named = list(zip(arguments, secret_variables(arguments), strict=True))
    words = [word.replace("$", "$$").replace(HIDDEN, reference(name)) for word, name in named]
    return words, [name for word, name in named if HIDDEN in word]


def _release(study: Study) -> str | None:
    found = re.fullmatch(r"(\d+\.\d+\.\d+(?:\.post\d+)?)(\+.*)?", study.setup.get("engine_version") or "")
    return found[1] if found else None


def _image(study: Study) -> str:
    return f"vllm/vllm-openai:{f'v{release}' if (release := _release(study)) else 'latest'}"


def _image_notes(study: Study) -> list[str]:
    same = _release(study) == study.setup.get("engine_version") and study.setup.get("gpus")
    return (
        [] if same else ["The image is the official one for NVIDIA GPUs, not the build that was measured. Name yours."]
    )


def _paths(study: Study, config: SpeculativeConfig | None, arguments: list[str]) -> list[str]:
    """The folders and files that the server reads from this machine."""
    named = [study.spec.model, (config or {}).get("model")]
    named += [flag_value(arguments, flag) for flag in ("--tokenizer", "--chat-template", "--config")]
    return list(dict.fromkeys(each for each in named if each and each.startswith("/")))
