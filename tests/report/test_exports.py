import json
import os
import re
import subprocess
from datetime import UTC, datetime

import pytest
import yaml

from tests.search.studies import spec
from tests.support import emitted, program
from tuner.engine.deployment import config_arguments
from tuner.report.exports import export
from tuner.study.results import Study

PATH = '/it\'s "$(a)" `b` ${c} $$d \\ é: #e\nkey: value'
CONFIG = {"method": "eagle", "model": PATH, "num_speculative_tokens": 2}
ARGS = ["--chat-template", "a b*", "--served-model-name", "no", "1e3", "0o17", "--seed", "007", "--x", "$HOME"]
SECRETS = ["--api-key=<hidden>", "--hf-token", "<hidden>"]


def exported(form, args, config=CONFIG, version="0.35.0", env=None):
    study = spec(model="my model; x", engine={"args": args, "env": env or {}})
    return export(Study(study, {"engine_version": version, "gpus": 2}, "finished", datetime.now(UTC)), config, form)


def received(command, **env):
    """The arguments that a real shell hands to `vllm`."""
    script = f"vllm() {{ printf '%s\\0' \"$@\"; }}; {command}"
    return subprocess.run(["/bin/sh", "-c", script], env=env, capture_output=True, text=True).stdout.split("\0")[:-1]


def served(args):
    return ["my model; x", *args, "--speculative-config", json.dumps(CONFIG)]


def test_the_shell_command_survives_any_path_and_takes_more_flags():
    command = f"{exported('shell', [*ARGS, ''])} --port 1"
    assert received(command) == ["serve", *served([*ARGS, ""]), "--port", "1"]


def test_a_secret_comes_from_the_environment_or_nothing_starts():
    command = exported("shell", SECRETS)
    assert received(command, VLLM_API_KEY="a b", HF_TOKEN="c")[2:5] == ["--api-key=a b", "--hf-token", "c"]
    assert received(command, HF_TOKEN="c") == []


def test_each_secret_has_a_variable_of_its_own():
    args = ["--api-key", "<hidden>", "<hidden>", "--extra", '{"a_key": "<hidden>", "b_key": "<hidden>"}']
    given = {"VLLM_API_KEY": "k", "VLLM_API_KEY_2": "l", "SECRET": "a", "SECRET_2": "b"}
    assert received(exported("shell", args), **given)[3:7] == ["k", "l", "--extra", '{"a_key": "a", "b_key": "b"}']
    assert f"must hold {', '.join(given)}." in exported("k8s", args)


def test_a_key_that_the_study_inherited_reaches_the_container():
    service = yaml.safe_load(exported("compose", []))["services"]["vllm"]
    assert service["environment"] == {"VLLM_API_KEY": None, "HF_TOKEN": None}
    (container,) = yaml.safe_load(exported("k8s", []))["containers"]
    optional = {each["name"]: each["valueFrom"]["secretKeyRef"]["optional"] for each in container["env"]}
    assert optional == {"VLLM_API_KEY": True, "HF_TOKEN": True}
    for form in ("yaml", "compose", "k8s"):
        assert ["asks for no key" in exported(form, args) for args in ([], SECRETS)] == [True, False]


def test_adapters_and_caches_are_mounted():
    args = ["--lora-modules", "a=/lora/a", '{"name": "b", "path": "/lora/b=1"}', "c=org/c", "--seed", "1"]
    text = exported("compose", args, config=None, env={"HF_HOME": "/data/hf"})
    mounts = {each["target"]: each["read_only"] for each in yaml.safe_load(text)["services"]["vllm"]["volumes"][1:]}
    assert mounts == {"/lora/a": True, "/lora/b=1": True, "/data/hf": False}


@pytest.mark.parametrize(("version", "kind"), [("0.35.0", dict), ("0.11.0", str)])
def test_the_config_file_gives_the_same_flags(tmp_path, version, kind):
    text = exported("yaml", ARGS, version=version)
    (tmp_path / "vllm.yaml").write_text(text)
    assert config_arguments(tmp_path / "vllm.yaml") == ["--model", *served(ARGS)]
    assert isinstance(yaml.safe_load(text)["speculative-config"], kind)
    assert f"on vLLM {version}." in text.partition("\n")[0]


def test_what_a_config_file_cannot_hold_goes_on_its_command_line():
    others = ["-O3", "--middleware", "a", "--middleware", "b", "--tool-call-parser=-x"]
    args = [
        "-tp",
        "2",
        "--max_model_len=-1",
        "--no-enable-prefix-caching",
        "-cc.cudagraph_mode=FULL",
        *others,
        *SECRETS,
    ]
    text = exported("yaml", args, config=None)
    assert yaml.safe_load(text) == {
        "model": "my model; x",
        "tensor-parallel-size": 2,
        "max-model-len": -1,
        "no-enable-prefix-caching": True,
        "compilation-config.cudagraph_mode": "FULL",
    }
    command = re.search("start with: (.*)", text)[1]
    assert received(command, VLLM_API_KEY="k", HF_TOKEN="t")[3:] == [*others, "--api-key=k", "--hf-token", "t"]


ENV = {"PLAIN": "a $b", "SOME_TOKEN": "<hidden>"}
GIVEN = {"VLLM_API_KEY": "k", "HF_TOKEN": "t", "SOME_TOKEN": "s"}


def test_compose_reads_the_service_back(tmp_path):
    (tmp_path / "compose.yaml").write_text(exported("compose", [*ARGS, *SECRETS], env=ENV))

    def compose(env):
        command = [program("docker-compose"), "-f", "compose.yaml", "config"]
        return subprocess.run(command, cwd=tmp_path, env={"PATH": os.defpath} | env, capture_output=True, text=True)

    done = compose(GIVEN)
    assert done.returncode == 0, done.stderr
    # Compose prints a file that it could read again.
    service = yaml.safe_load(done.stdout.replace("$$", "$"))["services"]["vllm"]
    assert service["command"] == served([*ARGS, "--api-key=k", "--hf-token", "t"])
    assert service["environment"] == GIVEN | {"PLAIN": "a $b"}
    assert service["image"] == "vllm/vllm-openai:v0.35.0"
    assert PATH in [each["target"] for each in service["volumes"] if isinstance(each, dict)]
    assert compose({}).returncode != 0


def test_the_kubernetes_container_survives_its_expansion():
    text = exported("k8s", [*ARGS, *SECRETS], env=ENV, version="0.32.0+cpu")
    (container,) = yaml.safe_load(text)["containers"]
    secrets = {each["name"]: GIVEN[each["name"]] for each in container["env"] if "valueFrom" in each}

    def expand(word):
        return re.sub(r"\$\$|\$\((\w+)\)", lambda found: (secrets | {"a": "!"})[found[1]] if found[1] else "$", word)

    assert list(map(expand, container["args"])) == served([*ARGS, "--api-key=k", "--hf-token", "t"])
    assert (secrets, container["resources"]) == (GIVEN, {"limits": {"nvidia.com/gpu": 2}})
    assert '- "1e3"' in text
    assert "not the build that was measured" in text


@pytest.mark.parametrize("form", ["yaml", "compose", "k8s"])
def test_recommend_prints_each_format(finished, form):
    text = finished.run("recommend", "tour", "--format", form).stdout
    assert "Simulated" in text.partition("\n")[0]
    assert "sesame" not in text
    assert json.dumps(emitted(4)) in text or yaml.safe_load(text)["speculative-config"] == emitted(4)
