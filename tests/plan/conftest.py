import os

import pytest

from tests.plan.models import TARGET, install_vllm, write_model
from tuner.plan.prepare import prepare
from tuner.plan.report import check_document


@pytest.fixture
def write_study(workspace):
    """A study of a model in a folder, on a vLLM that is installed but never runs."""

    def write(*space, target=TARGET, version="0.32.0", engine=None, **keys):
        if "model" not in keys:
            keys["model"] = write_model(workspace.folder / "target", target)
        program = workspace.folder / version / "bin" / "vllm"
        command = str(program) if program.exists() else install_vllm(workspace.folder / version, version)
        engine = {"command": [command], "env": {}} | (engine or {})
        return workspace.study(engine=engine, search_space=list(space), **keys)

    return write


@pytest.fixture
def check(workspace, write_study, monkeypatch):
    """What `check --json` would print, without a process for each row of a table."""
    for name in [name for name in os.environ if name.startswith("HF_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(workspace.folder / "hf"))

    def run(*space, on_cluster=False, **keys):
        return check_document(prepare(workspace.folder / write_study(*space, **keys), on_cluster=on_cluster))

    return run
