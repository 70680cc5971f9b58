"""A guided study whose starts each measure every depth of a drafter, through the real probe on the simulator."""

import json
import os
import socket

import pytest
from pytest import approx

from tests.contract.server import SIMULATOR
from tests.engine.test_container import Docker
from tests.support import UNBEATABLE, Workspace, ngram, rows
from tuner.plan.prepare import prepare

STEP_MS, DRAFT_MS = 12, 3
DRAFT = {"method": "draft_model", "model": "org/draft", "num_speculative_tokens": [1, 3, 6]}
SIM = {
    "step_ms": STEP_MS,
    "token_ms": 0,
    "prefill_ms": 100,
    "output_tokens": 60,
    "drafters": {"org/draft": {"acceptance": 0.9, "draft_ms": DRAFT_MS}, "ngram": {"acceptance": 0.05, "draft_ms": 2}},
}


def guided(workspace, sim=None, engine=None, **keys):
    loads = [{"name": "only", "concurrency": 4, "requests": 16}]
    keys = {"strategy": "guided", "search_space": [DRAFT], "loads": loads} | keys
    return workspace.study(sim=SIM | (sim or {}), engine=engine, **keys)


def configs_started(workspace):
    commands = (start["argv"] for start in workspace.events("start"))
    return [
        argv[argv.index("--speculative-config") + 1] if "--speculative-config" in argv else None for argv in commands
    ]


@pytest.fixture(scope="module")
def study(tmp_path_factory, cluster):
    workspace = Workspace(tmp_path_factory.mktemp("probed"))
    workspace.env |= {"RAY_ADDRESS": cluster[0], **cluster[1]}
    workspace.trace(rows(80))
    # The fastest depth breaks this, so a second one gets the loads.
    limit = {"metric": "chunk_gap_p50_ms", "max": STEP_MS + 5 * DRAFT_MS}
    workspace.result = workspace.json(
        "run", guided(workspace, search_space=[ngram([2, 8]), DRAFT], constraints=[limit])
    )
    return workspace


@pytest.mark.slow
def test_each_drafter_takes_one_start(study):
    searched = [trial for trial in study.result["trials"] if trial["role"] == "search"]
    probed = [start for start in study.events("start") if "--scheduler-cls" in start["argv"]]
    assert (study.result["verdict"], study.result["speculative_config"]["model"]) == ("enable", "org/draft")
    assert len(probed) == sum(bool(trial["depths"]) for trial in searched) == 2
    assert study.result["starts"] == len(study.events("start")) < len(study.result["trials"])
    # A trial on another host would tell nothing of the noise between starts.
    assert {trial["server"].get("host") for trial in study.result["trials"]} == {socket.gethostname()}


@pytest.mark.slow
def test_a_drafter_that_is_far_behind_gets_no_loads(study):
    poor = [trial for trial in study.result["trials"] if trial["depths"]][1]
    assert (poor["speculative_config"]["method"], poor["state"], poor["loads"]) == ("ngram", "pruned", {})
    shown = " ".join(study.run("status", "s").stdout.split())
    assert "stopped early" in shown
    own = " ".join(study.run("trials", "s", "--trial", poor["number"]).stdout.split())
    assert poor["reason"] in own and "k=2 k=8 best" in own


@pytest.mark.slow
def test_every_depths_cost_and_yield_are_the_simulators(study):
    depths = study.result["trials"][1]["depths"]
    assert [(each["depth"], each["load"], each["batch"]) for each in depths] == [(k, "only", 4) for k in (1, 3, 6)]
    for each in depths:
        step_ms, tokens = STEP_MS + DRAFT_MS * each["depth"], sum(0.9**n for n in range(each["depth"] + 1))
        assert (each["step_ms"], each["tokens_per_step"]) == (approx(step_ms, rel=0.1), approx(tokens, rel=0.2))
        assert each["gain"] == approx(each["tokens_per_step"] * STEP_MS / step_ms, rel=0.2)


@pytest.mark.slow
def test_a_trials_loads_are_of_its_own_depth_alone(study):
    trial = study.result["trials"][1]
    depth, metrics = trial["speculative_config"]["num_speculative_tokens"], trial["loads"]["only"]
    assert trial["speculative_config"].keys() == DRAFT.keys()
    assert metrics["chunk_gap_p50_ms"] == approx(STEP_MS + DRAFT_MS * depth, rel=0.1)
    assert len(metrics["acceptance_per_position"]) == depth
    assert metrics["prefix_cache_hit_rate"] in (None, 0)


@pytest.mark.slow
def test_the_confirmation_starts_plain_vllm_with_the_exported_config(study):
    last = study.events("start")[-1]
    assert "--scheduler-cls" not in last["argv"]
    assert json.loads(configs_started(study)[-1]) == study.result["speculative_config"]


@pytest.mark.slow
@pytest.mark.parametrize("obstacle", ["ignored", "not found"])
def test_an_engine_that_does_not_take_the_probe_loses_one_start(workspace, on_cluster, obstacle):
    drops_path = {"command": ["env", "-u", "PYTHONPATH", *SIMULATOR]} if obstacle == "not found" else None
    sim = {"output_tokens": 12, "faults": [{"kind": "no_scheduler_cls"}] * (obstacle == "ignored")}
    study = guided(workspace, sim, drops_path, search_space=[DRAFT, ngram([2, 8])], objective=UNBEATABLE)
    result = workspace.json("run", study)
    lost, *others = result["trials"][1:]
    assert (lost["state"], result["verdict"]) == ("interrupted", "leave_off")
    assert lost["reason"].startswith("the depth probe does not work here, so each depth gets a start of its own: ")
    assert [trial["speculative_config"]["method"] for trial in others] == ["draft_model", "ngram"]
    assert sum("--scheduler-cls" in start["argv"] for start in workspace.events("start")) == 1


@pytest.mark.slow
@pytest.mark.parametrize("mounts", [True, False], ids=["mounted", "mounts refused"])
def test_a_container_gets_the_probe_or_loses_one_start(workspace, on_cluster, mounts):
    docker = Docker(workspace.folder)
    if not mounts:
        (workspace.folder / "containers" / "no-mounts").touch()
    engine = {"command": docker.command, "env": {"PYTHONPATH": "/opt/own"}}
    result = workspace.json("run", guided(workspace, {"output_tokens": 30}, engine, objective=UNBEATABLE))
    (probed,) = [run for run in docker.runs if "--scheduler-cls" in run["words"]] or [None]
    if mounts:
        own, folder = probed["env"]["PYTHONPATH"].split(":")
        assert (own, f"{folder}:{folder}" in probed["words"], os.path.exists(folder)) == ("/opt/own", True, False)
        assert [each["depth"] for each in result["trials"][1]["depths"]] == [1, 3, 6]
    else:
        assert [trial["state"] for trial in result["trials"]] == ["complete", "interrupted", "complete"]
    assert (result["verdict"], docker.containers) == ("leave_off", [])


@pytest.mark.parametrize(
    ("entry", "engine", "cause"),
    [
        ({"method": "dflash", "model": "org/block"}, {}, "it drafts its whole block"),
        ({"method": "suffix"}, {}, "from memory"),
        ({"method": "ngram"}, {"args": ["--scheduler-cls", "our.Scheduler"]}, "a --scheduler-cls of its own"),
    ],
)
def test_what_cannot_be_probed_is_known_before_any_start(workspace, entry, engine, cause):
    study = guided(workspace, engine=engine, search_space=[entry | {"num_speculative_tokens": [2, 4]}])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        plan = prepare(workspace.folder / study, vllm_version="0.36.0", on_cluster=True)
    (note,) = [note for note in plan.notes if note.startswith(f"Each depth of {entry['method']} needs a start")]
    assert cause in note
    assert entry["method"] not in plan.checker.probeable("0.36.0")
