from contextlib import contextmanager, suppress
from urllib.request import ProxyHandler, build_opener

import pytest
from playwright.sync_api import sync_playwright

from tests.contract.server import eventually, free_port
from tests.support import program

# Chromium's own background traffic is off, and no name but loopback's resolves.
_QUIET = [
    "--disable-background-networking",
    "--disable-quic",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextmanager
def leaderboard(workspace):
    port = free_port()
    url = f"http://127.0.0.1:{port}"

    def ready():
        assert process.poll() is None, (workspace.folder / "background.log").read_text()
        with suppress(OSError), build_opener(ProxyHandler({})).open(f"{url}/_stcore/health"):
            return True

    with workspace.started("ui", "--port", port) as process:
        eventually(ready, timeout_s=60)
        yield url


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium"), args=_QUIET)
        yield browser
        browser.close()


@pytest.fixture
def page(browser):
    context = browser.new_context(
        viewport={"width": 1366, "height": 1100}, permissions=["clipboard-read", "clipboard-write"]
    )
    yield context.new_page()
    context.close()
