"""A server as a platform's YAML: an outline of its file, with a study's flags added as a patch would add them."""

from dataclasses import dataclass
from typing import Any

from tuner.deploy.nodes import dumped
from tuner.deploy.platforms import CHART_KEYS, Surroundings, as_settings, dashed, doubled, find_servers
from tuner.deploy.text import unknown_in
from tuner.engine.flags import flag_value, parse_flags, uses_of, without_flags, words_of


@dataclass(frozen=True)
class Parts:
    """What an export says about a server."""

    name: str
    model: str
    args: list[str]
    env: list[dict[str, Any]]
    """As a container lists them."""
    image: str
    gpus: int

    @property
    def uri(self) -> str:
        return f"pvc://CLAIM{self.model}" if self.model.startswith("/") else f"hf://{self.model}"

    @property
    def resources(self) -> dict[str, Any]:
        return {"resources": {"limits": {"nvidia.com/gpu": self.gpus}}} if self.gpus else {}


Outline = tuple[dict[str, Any], list[str]]
"""A platform's document, and the flags that are still to be added to it."""


def _helm_outline(parts: Parts) -> Outline:
    # The chart mounts shared memory only if it sees the tensor-parallel size in its own key.
    flags = {f"--{dashed(key)}": key for key in CHART_KEYS}
    config = {"enablePrefixCaching": True} | {
        key: as_settings(uses[-1].words, "-").popitem()[1]
        for flag, key in flags.items()
        if (uses := uses_of(parts.args, flag))
    }
    repository, _, tag = (
        parts.image.rpartition(":") if ":" in parts.image.rpartition("/")[2] else (parts.image, "", "latest")
    )
    spec = {"name": parts.name, "repository": repository, "tag": tag, "modelURL": doubled(parts.model)}
    rest = {"requestGPU": parts.gpus, "env": parts.env, "vllmConfig": config}
    return {"servingEngineSpec": {"modelSpec": [spec | rest]}}, without_flags(parts.args, *flags)


def _kserve_outline(parts: Parts) -> Outline:
    main = {"name": "main", "image": parts.image, **parts.resources, "env": parts.env}
    spec = {"model": {"uri": parts.uri, "name": parts.model}, "template": {"containers": [main]}}
    about = {
        "apiVersion": "serving.kserve.io/v1alpha1",
        "kind": "LLMInferenceService",
        "metadata": {"name": parts.name},
    }
    return {**about, "spec": spec}, parts.args


def _llm_d_outline(parts: Parts) -> Outline:
    container = {"name": "vllm", "image": parts.image, "modelCommand": "vllmServe", "mountModelVolume": True}
    decode = {"create": True, "containers": [container | parts.resources | {"env": parts.env}]}
    return {"modelArtifacts": {"uri": parts.uri, "name": parts.model}, "decode": decode}, parts.args


def _ray_serve_outline(parts: Parts) -> Outline:
    # Ray refuses this flag, and names the model itself.
    name = "--served-model-name"
    loading = {"model_id": flag_value(parts.args, name) or parts.model, "model_source": parts.model}
    env = {each["name"]: each["value"].replace("$$", "$") for each in parts.env if "value" in each}
    config = {"model_loading_config": loading} | ({"runtime_env": {"env_vars": env}} if env else {})
    flags = parse_flags(without_flags(parts.args, name))
    return {"llm_configs": [config]}, words_of(flag for flag in flags if not unknown_in("".join(flag.words)))


_OUTLINES = {"helm": _helm_outline, "kserve": _kserve_outline, "llm-d": _llm_d_outline, "ray-serve": _ray_serve_outline}


def fragment(platform: str, parts: Parts) -> str:
    outline, args = _OUTLINES[platform](parts)
    text = dumped(outline)
    (server,) = find_servers(text, Surroundings())
    return server.adding(args).applied_to(text) if args else text
