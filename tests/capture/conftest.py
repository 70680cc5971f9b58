from contextlib import suppress

import psutil
import pytest

from tests.capture.support import BareServer, Proxy


@pytest.fixture
def capture(workspace):
    """Start `spectune trace capture` in front of an upstream."""
    proxies = []

    def start(*arguments, **options):
        proxies.append(Proxy(workspace, *arguments, **options))
        return proxies[-1]

    yield start
    for proxy in proxies:
        with suppress(psutil.NoSuchProcess):
            proxy.kill()


@pytest.fixture
def bare():
    server = BareServer()
    with server.listener:
        yield server
