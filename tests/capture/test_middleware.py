"""The middleware under uvicorn."""

import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from http.client import IncompleteRead

import pytest
from websockets.sync.client import connect

from tests.capture.support import ask, read_rows, wait_for_rows
from tests.contract.server import CHAT, Server, eventually
from tests.replay.wire import WHOLE
from tests.support import ROOT, chat
from tuner.capture import middleware


@pytest.fixture
def serve(tmp_path):
    servers = []

    def start(**settings):
        command = [sys.executable, "-m", "uvicorn", "--app-dir", str(ROOT), "tests.capture.asgi_app:app"]
        env = {f"SPECTUNE_CAPTURE_{key.upper()}": str(value) for key, value in settings.items()}
        servers.append(server := Server(command, env, tmp_path / f"server-{len(servers)}.log"))
        eventually(lambda: "Uvicorn running" in server.log)
        return server

    yield start
    for server in servers:
        server.kill()


def test_importing_it_needs_the_standard_library_alone():
    code = "import tuner.capture as c; print(c.__all__)"
    done = subprocess.run([sys.executable, "-S", "-E", "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout == "['Middleware']\n", done.stderr


def test_it_records_answers_and_failures_and_passes_all_on(serve, tmp_path):
    server = serve(out=(out := tmp_path / "out.jsonl"), session_header="X-Chat", mask_pattern="one\ntwo")
    assert ask(server.port, chat("one two three"), {"X-Chat": "a1", "X-Tag-Task": "sql"}) == (200, b"".join(WHOLE))
    with server.open(CHAT, chat("a", pause_s=600)) as response:
        assert response.read1() == WHOLE[0]
    eventually(lambda: "the request was cancelled" in server.log)
    wait_for_rows(out, 2)
    with pytest.raises(IncompleteRead):
        ask(server.port, chat("a", crash=True))
    with connect(f"ws://127.0.0.1:{server.port}/v1/realtime", proxy=None) as websocket:
        websocket.send("hi")
        assert websocket.recv() == "hi"
    server.process.terminate()
    server.process.wait()
    assert f"Recorded 3 requests in {out}, 2 of them failed." in server.log
    first, *failed = read_rows(out)
    assert (first["session"], first["tags"]) == ("a1", {"task": "sql"})
    assert first["body"]["messages"][0]["content"].count("<masked:") == 2
    assert first["response"] == {"text": "ab c d e", "prompt_tokens": 7, "output_tokens": 5}
    assert [row["response"]["error"] for row in failed] == ["the client disconnected", "the server broke off"]


def test_several_processes_share_the_file_its_masks_and_its_limit(serve, tmp_path):
    servers = [serve(out=(out := tmp_path / "out.jsonl"), mask="email", requests=30) for _ in range(2)]
    body = chat("ann@example.com " + "word " * 4000)
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda server: ask(server.port, body), servers * 25))
    assert answers == [(200, b"".join(WHOLE))] * 50
    for server in servers:
        server.process.terminate()
    for server in servers:
        server.process.wait()
    texts = [row["body"]["messages"][0]["content"] for row in read_rows(out)]
    assert (len(texts), len(set(texts)), texts[0][:7]) == (30, 1, "<email:")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"masks": "email"}, "did you mean `SPECTUNE_CAPTURE_MASK`?"),
        ({"requests": "1.5"}, "SPECTUNE_CAPTURE_REQUESTS: `1.5` is not a whole number"),
    ],
)
def test_a_bad_setting_turns_off_the_recording_and_not_the_server(serve, tmp_path, settings, message):
    server = serve(out=(out := tmp_path / "out.jsonl"), **settings)
    assert ask(server.port, chat("a")) == (200, b"".join(WHOLE))
    assert message in server.log
    assert not out.exists()


def test_any_failure_to_start_leaves_the_server_serving(monkeypatch, capsys):
    def no_threads(*_):
        raise RuntimeError("can't start new thread")

    async def app(scope, receive, send):
        served.append(scope["path"])

    served = []
    monkeypatch.setenv("SPECTUNE_CAPTURE_OUT", "unused.jsonl")
    monkeypatch.setattr(middleware, "Recorder", no_threads)
    asyncio.run(middleware.Middleware(app)({"type": "http", "path": CHAT}, None, None))
    assert served == [CHAT]
    assert "Nothing is recorded: can't start new thread" in capsys.readouterr().err
