import json
import socket
from urllib.parse import urlsplit

from playwright.sync_api import expect

from tests.runner.test_network import addresses, traced
from tests.support import emitted
from tests.ui.conftest import leaderboard

expect.set_options(timeout=30_000)
ROW_PIXELS = 35


def copy(page, block):
    block.hover()
    block.get_by_role("button").click()
    return json.loads(page.evaluate("navigator.clipboard.readText()"))


def test_pick_a_row_and_copy_its_json(finished, page):
    hosts = set()
    page.on("request", lambda request: hosts.add(urlsplit(request.url).hostname))
    with leaderboard(finished) as url:
        page.goto(url)
        expect(page.get_by_text("Simulated study")).to_be_visible()
        expect(page.get_by_text("Enable ngram k=4")).to_be_visible()
        assert copy(page, page.get_by_test_id("stCode").first) == emitted(4)

        table = page.get_by_test_id("stDataFrame").first
        expect(table.locator("tbody tr")).to_have_count(7)
        rows = [row.locator("td").all_text_contents() for row in table.locator("tbody tr").all()]
        assert [row[2] for row in rows] == [
            "ngram k=4 lookup=5-5",
            "ngram k=1 lookup=5-5",
            "baseline",
            "draft_model hungry k=8",
            "eagle3 head k=2",
            "baseline (confirmation)",
            "ngram k=4 lookup=5-5 (confirmation)",
        ]
        assert rows[3][-1].startswith("infeasible: kv_cache_tokens")

        table.click(position={"x": 16, "y": ROW_PIXELS * 4.5})
        expect(page.get_by_text("trial 2, draft_model hungry k=8: infeasible")).to_be_visible()
        chosen = page.get_by_test_id("stCode").nth(1)
        expect(chosen).to_contain_text("org/hungry")
        assert copy(page, chosen) == finished.result["trials"][2]["speculative_config"]

        page.get_by_role("tab", name="Segments").click()
        expect(page.locator("td", has_text="tag:task <b>chat</b> **x**").first).to_be_attached()
        expect(page.get_by_test_id("stException")).to_have_count(0)
    assert hosts - {None} == {"127.0.0.1"}


def test_pick_between_studies(workspace, on_cluster, page):
    workspace.run("run", workspace.study(name="off", sim={"drafters": {"ngram": {"acceptance": 0, "draft_ms": 2}}}))
    workspace.run("run", workspace.study(name="broken", sim={"faults": [{"kind": "start_oom"}]}), status=1)
    with leaderboard(workspace) as url:
        page.goto(url)
        expect(page.get_by_text("The study stopped: the baseline failed")).to_be_visible()
        page.get_by_role("combobox").click()
        page.get_by_role("option", name="off").click()
        expect(page.get_by_text("Leave speculation off", exact=True)).to_be_visible()
        expect(page.get_by_test_id("stException")).to_have_count(0)


def test_an_empty_database_says_what_to_run_and_the_server_stays_on_loopback(tmp_path, page):
    workspace, log = traced(tmp_path)
    with leaderboard(workspace) as url:
        page.goto(url)
        expect(page.get_by_text("No studies yet")).to_be_visible()
    assert {address.is_loopback for address in addresses(log.read_text())} == {True}
    assert not workspace.database.exists()


def test_a_taken_port_is_a_clear_error(workspace):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"cannot listen on {port}" in workspace.run("ui", "--port", port, status=2).stderr
