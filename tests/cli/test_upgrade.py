"""A study that a release stored, opened and continued by today's code."""

import hashlib
import subprocess
import sys

import msgspec
import pytest
from pytest import approx

from tests.replay.test_agents import turn
from tests.stored import Stored
from tests.support import ROOT, Workspace, ngram, program, rows
from tuner.plan.prepare import prepare
from tuner.runner.upgrade import as_stored
from tuner.store.reader import Store

pytestmark = pytest.mark.slow

# The last commit whose loads were cut in file order, and whose rates were estimates.
RELEASE = "a4bf89e"


@pytest.fixture
def released(tmp_path):
    archive = subprocess.run([program("git"), "archive", RELEASE, "tuner"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("this copy of the project has no history")
    (source := tmp_path / "release").mkdir()
    subprocess.run(["tar", "-x"], cwd=source, input=archive.stdout, check=True)
    workspace = Workspace(tmp_path, command=(sys.executable, "-m", "tuner"))
    workspace.env["PYTHONPATH"] = str(source)
    return workspace


def test_turns_wait_for_no_tools_in_a_study_whose_baseline_did_not(workspace, monkeypatch):
    workspace.trace([turn("a", 0, 1), turn("a", 2, 1, after_tool=True)])
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    plan = prepare(workspace.folder / workspace.study())
    (load,) = plan.schedule.loads.values()
    sends = [("only", [(send.request.body, 0.0) for send in load.sends])]
    sends += [(key, sends[0][1]) for key in plan.schedule.confirmation]
    before = hashlib.sha256(msgspec.json.encode(sends)).hexdigest()
    for digest, waits in ((plan.schedule.sha256, [0, 1]), (before, [0, 0])):
        Stored(workspace.folder / digest, {"schedule_sha256": digest}).finish("leave_off", 0)
        stored = Store(str(workspace.folder / digest)).study("s")
        assert [send.tool_s for send in as_stored(plan, stored).schedule.loads["only"].sends] == waits


def test_a_stored_study_goes_on_without_the_sessions_that_its_trace_does_not_name(workspace, on_cluster, released):
    turns = [each | {"session": None} for n in range(8) for each in (turn(f"{n}", n, 0), turn(f"{n}", n + 9, 0, True))]
    workspace.trace(turns)
    before = released.json("run", workspace.study(budget={"starts": 2}), status=3)
    after = workspace.json("run", workspace.study(budget={"starts": 4}), status=(0, 3))
    assert len(after["trials"]) > len(before["trials"])
    assert not any("idle_share" in load for trial in after["trials"] for load in trial["loads"].values())


def test_a_stored_study_opens_whole_and_goes_on_with_its_own_requests(workspace, on_cluster, released):
    def study(starts):
        sim = {"prefill_ms": 100, "drafters": {"ngram": {"acceptance": 1}}}
        constraints = [{"metric": "requests_per_s", "load": "capacity", "min_vs_baseline": 0.9}]
        keys = {"loads": [], "search_space": [ngram([4, 6])], "constraints": constraints}
        return workspace.study(sim=sim, budget={"starts": starts}, **keys)

    workspace.trace(rows(64))
    before = released.json("run", study(4))
    assert (before["verdict"], "answers" in before["trials"][0]["loads"]["medium"]) == ("enable", False)
    opened = workspace.json("run", study(4))
    assert [opened[key] for key in ("summary", "gain", "starts")] == [
        before[key] for key in ("summary", "gain", "starts")
    ]
    assert [trial["loads"] for trial in opened["trials"]] == [trial["loads"] for trial in before["trials"]]

    after = workspace.json("run", study(12))
    assert (after["verdict"], after["loads"]) == ("enable", before["loads"])
    assert after["trials"][after["trial"]]["fidelity"]["scored"] is not None
    capacity = after["trials"][0]["loads"]["capacity"]
    assert capacity["requests_per_s"] == approx(1000 * capacity["concurrency"] / capacity["e2e_mean_ms"], rel=0.05)
    starts, requests = workspace.events("start"), workspace.events("request")
    first, later = (
        {
            str(each["body"]["messages"])
            for each in requests
            if each["pid"] == starts[n]["pid"] and "confid" in str(each)
        }
        for n in (0, 4)
    )
    assert (after["trials"][4]["role"], later) == ("search", first)
