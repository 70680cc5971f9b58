"""What an engine's arguments say about the server, with the `--config` file among them read too."""

import contextlib
import json
import math
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tuner.engine.arguments import flag_value, tensor_parallel_size
from tuner.study.document import read_document
from tuner.study.secrets import flag_name

_DEFAULT_UTILIZATION = 0.92
# These have no `--no-` form.
_ON_ONLY = ("disable-log-stats", "aggregate-engine-logging", "headless", "grpc")


@dataclass(frozen=True)
class Deployment:
    args: list[str]
    """The file's first, so that the command line's win, as in vLLM."""
    folder: Path
    """The engine's working folder."""

    def model(self, *flags: str) -> str | None:
        """A flag that names a hub model or a folder."""
        value = flag_value(self.args, *flags)
        return str(self.folder / value) if value and os.path.exists(self.folder / value) else value

    @property
    def revision(self) -> str | None:
        return flag_value(self.args, "--revision")

    @property
    def dtype(self) -> str:
        return flag_value(self.args, "--dtype") or "auto"

    @property
    def kv_cache_dtype(self) -> str:
        return flag_value(self.args, "--kv-cache-dtype") or "auto"

    @property
    def memory_utilization(self) -> float:
        return self.share("--gpu-memory-utilization") or _DEFAULT_UTILIZATION

    @property
    def tensor_parallel(self) -> int:
        return max(1, tensor_parallel_size(self.args))

    @property
    def gpus_per_replica(self) -> int:
        return self.tensor_parallel * (self.count("--pipeline-parallel-size", "-pp") or 1)

    @property
    def hf_overrides(self) -> dict[str, Any]:
        with contextlib.suppress(ValueError):
            if isinstance(overrides := json.loads(flag_value(self.args, "--hf-overrides") or ""), dict):
                return overrides
        return {}

    def count(self, *flags: str) -> int | None:
        """vLLM reads `8k` as 8,000 and `8K` as 8,192. None also for `auto`."""
        found = re.fullmatch(r"(\d{1,18}(?:\.\d+)?)([kmgtKMGT]?)", flag_value(self.args, *flags) or "")
        if not found:
            return None
        power = " kmgt".index(found[2].lower())
        return int(float(found[1]) * (1024 if found[2].isupper() else 1000) ** power) or None

    def share(self, flag: str) -> float | None:
        with contextlib.suppress(ValueError):
            value = float(flag_value(self.args, flag) or "")
            return value if math.isfinite(value) else None
        return None


def config_arguments(path: Path) -> list[str]:
    """The flags that vLLM makes of a `--config` file."""
    document = read_document(path, lambda _place: False)
    if not isinstance(document.data, dict):
        raise document.error((), "a vLLM config file is a mapping of flags, such as `max-model-len: 8192`")
    args = []
    for key, value in document.data.items():
        if value is True:
            args.append(f"--{key}")
        elif value is False:
            args += [] if key.replace("_", "-") in _ON_ONLY else [f"--no-{key}"]
        elif isinstance(value, dict):
            args += [f"--{key}", json.dumps(value, default=str)]
        elif value not in (None, []):
            args += [f"--{key}", *map(str, value if isinstance(value, list) else [value])]
    return args


def without_flags(args: list[str], *names: str) -> tuple[list[str], list[str]]:
    """The other arguments, and these flags with their values. `--flag.key` counts as `--flag`."""
    kept: list[str] = []
    taken: list[str] = []
    into = kept
    for argument in args:
        if re.match(r"--?[A-Za-z]", argument):
            into = taken if flag_name(argument).partition(".")[0] in names else kept
        into.append(argument)
    return kept, taken
