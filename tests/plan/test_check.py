"""`spectune check`, and the same check at the start of `spectune run`."""

import shlex
from pathlib import Path

import yaml

from tests.contract.server import SIMULATOR
from tests.plan.models import DRAFT, TARGET, install_vllm, write_model
from tests.support import UNBEATABLE, ngram


def foreign_draft(workspace):
    folder = write_model(workspace.folder / "foreign", DRAFT | {"vocab_size": 999})
    return {"method": "draft_model", "model": folder, "num_speculative_tokens": [2, 4]}


def test_each_drafter_gets_a_line_and_the_plan_comes_last(workspace, write_study):
    draft = {"method": "draft_model", "model": write_model(workspace.folder / "small", DRAFT)}
    lookup = {"method": "ngram", "num_speculative_tokens": {"min": 2, "max": 5}}
    study = write_study(lookup, draft | {"num_speculative_tokens": 3}, foreign_draft(workspace))
    lines = workspace.run("check", study).stdout.splitlines()
    assert lines[0].endswith("on vLLM 0.32.0")
    assert [line for line in lines if line.startswith(("fine", "warning", "refused"))] == [
        "fine     ngram k=2-5 lookup=5-5",
        "fine     draft_model small k=3",
        "refused  draft_model foreign k=2,4",
    ]
    assert lines[-1].startswith("Plan: 5 candidates; about 8 starts")
    assert not workspace.database.exists()


def test_with_no_candidate_left_both_commands_end_with_status_2(workspace):
    study = workspace.study(model=write_model(workspace.folder / "m", TARGET), search_space=[foreign_draft(workspace)])
    assert workspace.json("check", study, status=2)["plan"]["refused"] == 2
    stderr = workspace.run("run", study, status=2).stderr
    assert "search_space: no candidate is left. draft_model foreign k=2,4: its vocabulary has 999" in stderr
    assert (stderr.count("\n"), workspace.events("start"), workspace.database.exists()) == (1, [], False)


def test_a_wrapper_is_asked_for_its_version(check):
    assert check(ngram(2), engine={"command": ["sh", "-c", "echo 0.19.1"]})["engine_version"] == "0.19.1"


def test_a_version_newer_than_the_table_is_tried_with_a_warning(check):
    checked = check(ngram(2), version="0.99.0")
    assert (checked["plan"]["candidates"], checked["warnings"][0]["rule"]) == (1, "version")


def test_a_machine_without_vllm_or_gpus_can_check(workspace, write_study):
    study = write_study(ngram(2), engine={"command": ["no-such-vllm"], "gpus": 8})
    assert [each["rule"] for each in workspace.json("check", study)["warnings"]] == ["version", "machine"]
    assert workspace.json("check", study, "--vllm-version", "0.35")["engine_version"] == "0.35"
    assert "`latest` is not a version" in workspace.run("check", study, "--vllm-version", "latest", status=2).stderr


def test_a_named_cluster_must_have_the_gpus(workspace, write_study, cluster):
    address, credentials = cluster
    workspace.env |= credentials
    (workspace.folder / "vllm.yaml").write_text("tensor-parallel-size: 4\n")
    study = write_study(ngram(2), engine={"gpus": None, "args": ["--config", "vllm.yaml"]})
    stderr = workspace.run("check", study, "--ray-address", address, status=2).stderr
    assert "engine.gpus: a trial needs 4 on one node, and no node has more than 3" in stderr


def test_run_skips_what_the_workers_version_or_the_models_refuse(workspace, cluster):
    address, credentials = cluster
    workspace.env |= credentials
    study = workspace.study(
        model=write_model(workspace.folder / "m", TARGET),
        # Behind a wrapper, only the worker can tell the version.
        engine={"command": ["sh", "-c", f'exec {shlex.join([SIMULATOR[0], "-m"])} tuner."sim" "$@"', "-"]},
        search_space=[foreign_draft(workspace), {"method": ["dfly", "ngram"], "num_speculative_tokens": 4}],
        objective=UNBEATABLE,
    )
    done = workspace.run("run", study, "--ray-address", address)
    assert "Skipped dfly k=4: `dfly` needs vLLM 0.35 or later" in done.stderr
    result = workspace.json("status", "s")
    refused = [each["speculative_config"]["method"] for each in result["setup"]["refused"]]
    assert refused == ["draft_model", "draft_model", "dfly"]
    assert result["trials"][1]["speculative_config"] == ngram(4) | {"prompt_lookup_min": 5, "prompt_lookup_max": 5}
    assert len(workspace.events("start")) == 2
    assert any(note.startswith("Skipped draft_model foreign k=2,4") for note in result["notes"])


def test_an_engine_of_a_service_is_checked_as_on_a_cluster_and_not_run(workspace):
    path = workspace.folder / workspace.study()
    path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | {"engine": {"name": "h100", "gpus": 8}}))
    workspace.env["PATH"] = f"{Path(install_vllm(workspace.folder / 'venv', '0.32.0')).parent}:{workspace.env['PATH']}"
    checked = workspace.json("check", path)
    assert (checked["engine_version"], checked["plan"]["refused"]) == (None, 0)
    stderr = workspace.run("run", path, status=2).stderr
    assert "engine.name: `h100` names an engine of a spectune service; send the study there with" in stderr
