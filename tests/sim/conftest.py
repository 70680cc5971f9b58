import json

import pytest

from tests.contract.server import SIMULATOR, Server

QUICK = {"step_ms": 1, "prefill_ms": 0}


@pytest.fixture
def launch(tmp_path):
    """Start a simulator without waiting for it."""
    servers = []

    def launch(*flags, config=None, port=None, **settings):
        command = [*SIMULATOR, "serve", "org/target", *flags]
        if config is not None:
            command += ["--speculative-config", json.dumps(config)]
        env = {"SPECTUNE_SIM": json.dumps(QUICK | settings)}
        servers.append(Server(command, env, tmp_path / f"{len(servers)}.log", port=port))
        return servers[-1]

    yield launch
    for server in servers:
        server.kill()


@pytest.fixture
def serve(launch):
    return lambda *flags, **options: launch(*flags, **options).wait_until_ready()
