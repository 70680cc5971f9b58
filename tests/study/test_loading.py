from tuner.study.loading import read_study
from tuner.study.schema import Engine
from tuner.study.secrets import hide_secrets, without_secrets
from tuner.study.space import parse_space

STUDY = """\
name: 2026
model: weights
engine:
  args: [--gpu-memory-utilization, 0.90, --seed, 010, --flag, no]
  env: {A: 1, B: true}
trace: data/t.jsonl
constraints:
loads: [{name: 1, rate: 1e1}, {name: 2, rate: 1}, {name: 3, rate: 1}, {name: 4, rate: 1}]
search_space:
  - {method: draft_model, model: [weights, org/draft], num_speculative_tokens: 2}
"""


def test_values_stay_as_typed_and_paths_are_the_studys(tmp_path):
    (tmp_path / "weights").mkdir()
    (tmp_path / "s.yaml").write_text(STUDY, encoding="utf-16")
    spec = read_study(tmp_path / "s.yaml").spec
    assert spec.engine.args == ["--gpu-memory-utilization", "0.90", "--seed", "010", "--flag", "no"]
    assert (spec.name, spec.engine.env, spec.loads[0].rate) == ("2026", {"A": "1", "B": "true"}, 10)
    assert (spec.model, spec.trace.path) == (str(tmp_path / "weights"), str(tmp_path / "data" / "t.jsonl"))
    assert spec.search_space[0]["model"] == [str(tmp_path / "weights"), "org/draft"]
    assert (spec.objective.metric, spec.objective_load, spec.budget.starts) == ("e2e_p50_ms", "2", 24)


def test_choices_ranges_and_fixed_values():
    schedule = [[1, 8, 2], [9, 64, 0]]
    entry = {
        "method": ["ngram", "suffix"],
        "prompt_lookup_min": {"min": 2, "max": 3},
        "prompt_lookup_max": [2, 4, 4],
        "schedule": {"value": schedule},
        "share": {"min": 0.1, "max": 0.3, "step": 0.1},
    }
    first, second = parse_space([entry])
    assert (first.method, second.method, first.options["share"]) == ("ngram", "suffix", [0.1, 0.2, 0.3])
    bounds = {(each["prompt_lookup_min"], each["prompt_lookup_max"]) for each in first.configs()}
    assert (bounds, len(first.configs()), first.configs()[0]["schedule"]) == ({(2, 2), (2, 4), (3, 4)}, 9, schedule)


def test_secrets_are_hidden_and_nothing_else():
    engine = Engine(
        command=["env", "HF_TOKEN=secret-0", "vllm"],
        args=["--api-key", "secret-1", "secret-2", "-tp", "2", "--hf_token=secret-3", "--max-num-batched-tokens", "9"],
        env={"HF_TOKEN": "secret-4", "HTTPS_PROXY": "http://me:secret-5@proxy", "TOKENIZERS_PARALLELISM": "false"},
    )
    clean = without_secrets(engine)
    assert "secret" not in clean.model_dump_json()
    assert clean.args[3:] == ["-tp", "2", "--hf_token=<hidden>", "--max-num-batched-tokens", "9"]
    assert clean.env["TOKENIZERS_PARALLELISM"] == "false"
    extra = '{"aws_secret_access_key": "secret-6", "url": "https://secret-7@host/a", "threads": "4"}'
    hidden = without_secrets(Engine(args=["--model-loader-extra-config", extra])).args[1]
    assert hidden == '{"aws_secret_access_key": "<hidden>", "url": "https://<hidden>@host/a", "threads": "4"}'
    assert hide_secrets("keys: ['secret-2'] 2", engine) == "keys: ['<hidden>'] 2"
