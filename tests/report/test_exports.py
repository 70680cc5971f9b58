import json
import subprocess
from datetime import UTC, datetime

from tests.search.studies import spec
from tuner.report.exports import as_shell
from tuner.study.results import Study

CONFIG = {"method": "eagle", "model": '/it\'s "$(a)" `b` \\ é', "num_speculative_tokens": 2}


def received(args, **env):
    """The arguments that a real shell hands to `vllm`."""
    study = Study(spec(model="my model; x", engine={"args": args}), {}, "finished", datetime.now(UTC))
    script = f"vllm() {{ printf '%s\\0' \"$@\"; }}; {as_shell(study, CONFIG)}"
    done = subprocess.run(["/bin/sh", "-c", script], env=env, capture_output=True, text=True)
    return done.stdout.split("\0")[:-1]


def test_the_shell_command_survives_any_path():
    args = ["--chat-template", "a b*", ""]
    assert received(args) == ["serve", "my model; x", *args, "--speculative-config", json.dumps(CONFIG)]


def test_a_secret_comes_from_the_environment_or_nothing_starts():
    args = ["--api-key=<hidden>", "--hf-token", "<hidden>"]
    assert received(args, VLLM_API_KEY="a b", HF_TOKEN="c")[2:5] == ["--api-key=a b", "--hf-token", "c"]
    assert received(args, HF_TOKEN="c") == []
