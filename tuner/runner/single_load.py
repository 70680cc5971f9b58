"""`spectune replay`: one load against a server that is already running."""

import urllib.parse
import uuid
from collections.abc import Callable

from tuner.engine.api import Api
from tuner.errors import InputError
from tuner.replay.protocol import Target
from tuner.replay.run import processes_for
from tuner.runner.measure import measure_load
from tuner.study.results import LoadResult
from tuner.workload.request import LoadPlan
from tuner.workload.spool import Spool


def server_url(given: str) -> str:
    """The server's root, from any of the forms that people paste."""
    try:
        parts = urllib.parse.urlsplit(given if "://" in given else f"http://{given}")
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and " " not in given
    except ValueError:
        usable = False
    if not usable:
        raise InputError("--url: not an HTTP address; write it like http://localhost:8000")
    if "@" in parts.netloc or parts.query:
        raise InputError("--url: leave out credentials and queries; put the server's key in VLLM_API_KEY")
    path = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/chat").removesuffix("/v1")
    return f"{parts.scheme}://{parts.netloc}{path}"


def replay_on(
    api: Api,
    plan: LoadPlan,
    bodies: Spool,
    *,
    processes: int | None,
    limits: dict[str, float],
    on_progress: Callable[[int], None],
) -> LoadResult:
    return measure_load(
        Target(api.url, api.served().models, api.api_key),
        plan,
        bodies,
        # The server may have seen this trace before, and must not answer it from its prefix cache.
        salt=uuid.uuid4().hex,
        processes=processes or processes_for(plan),
        limits=limits,
        on_progress=on_progress,
    )
