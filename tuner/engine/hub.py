"""What the model cache on this machine says: which revision is served, and whether a download is under way."""

import contextlib
import hashlib
import os
import re
from collections.abc import Mapping
from pathlib import Path

from tuner.engine.arguments import flag_value

_MODEL_FILES = (".json", ".safetensors", ".bin", ".pt", ".gguf", ".model", ".jinja")


class ModelCache:
    def __init__(self, environment: Mapping[str, str], args: list[str]) -> None:
        cache_home = environment.get("XDG_CACHE_HOME") or Path(environment.get("HOME") or Path.home(), ".cache")
        hub_home = environment.get("HF_HOME") or Path(cache_home, "huggingface")
        hub = environment.get("HF_HUB_CACHE") or environment.get("HUGGINGFACE_HUB_CACHE") or Path(hub_home, "hub")
        self._roots = [Path(os.path.expanduser(root)) for root in (hub, flag_value(args, "--download-dir")) if root]

    def revision(self, model: str, requested: str | None) -> str | None:
        """The commit of a hub model, or a fingerprint of a folder's config and file sizes."""
        with contextlib.suppress(OSError):
            if os.path.isdir(model):
                return _fingerprint(Path(model))
        if requested and re.fullmatch(r"[0-9a-f]{40}", requested):
            return requested
        for folder in self._folders(model):
            with contextlib.suppress(OSError):
                return (folder / "refs" / (requested or "main")).read_text().strip()
        return None

    def partial_bytes(self, models: list[str]) -> int:
        """The size of these models' unfinished downloads. While it changes, one is under way."""
        total = 0
        for folder in (folder for model in models for folder in self._folders(model)):
            with contextlib.suppress(OSError):
                total += sum(path.stat().st_blocks * 512 for path in folder.glob("blobs/*.incomplete"))
        return total

    def _folders(self, model: str) -> list[Path]:
        return [root / f"models--{model.replace('/', '--')}" for root in self._roots]


def _fingerprint(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(path for path in folder.iterdir() if path.suffix in _MODEL_FILES):
        digest.update(f"{path.name}:{path.stat().st_size}\n".encode())
        if path.name == "config.json":
            digest.update(path.read_bytes())
    return f"folder:{digest.hexdigest()[:16]}"
