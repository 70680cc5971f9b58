"""A depth schedule that the search derives from a probed start, run on plain vLLM."""

import json

import pytest
import yaml

from tests.support import ROOT, Workspace
from tests.vllm.download import MODEL
from tuner.demo.engine import cpu_engine, ensure_vllm
from tuner.store.reader import Store

pytestmark = [pytest.mark.vllm, pytest.mark.extended, pytest.mark.timeout(2400)]

SCHEDULE = "num_speculative_tokens_per_batch_size"


def test_a_derived_schedule_drafts_deep_for_one_stream_and_shallow_for_many(tmp_path):
    """On a CPU a deep draft is nearly free for one stream. For twelve, each token that is rejected costs time."""
    workspace = Workspace(tmp_path, hub=True)
    rows = map(json.loads, (ROOT / "traces" / "code_and_json.jsonl").read_text().splitlines())
    ngram = {"method": "ngram", "num_speculative_tokens": [1, 8], "prompt_lookup_min": 1, "prompt_lookup_max": 4}
    study = {
        "name": "schedule",
        "model": MODEL,
        "engine": cpu_engine(ensure_vllm(gpu=False, say=print)),
        "trace": workspace.trace({"body": row["body"] | {"max_tokens": 40}} for row in rows),
        "loads": [
            {"name": "one", "concurrency": 1, "requests": 8},
            {"name": "many", "concurrency": 12, "requests": 12},
        ],
        "search_space": [ngram],
        "objective": {"metric": "tpot_mean_ms", "weights": {"one": 1, "many": 1}},
        "budget": {"starts": 4},
    }
    (tmp_path / "study.yaml").write_text(yaml.safe_dump(study))
    result = workspace.json("run", "study.yaml", status=(0, 3))
    print(json.dumps(result["trials"][1]["depths"]), result["summary"])
    confirmation = result["trials"][-1]
    assert (confirmation["role"], confirmation["server"].get("probed")) == ("confirmation", None)
    tiers, loads = confirmation["speculative_config"][SCHEDULE], confirmation["loads"]
    assert tiers[0][2] == 8 > tiers[-1][2]
    assert loads["one"]["acceptance_length"] > loads["many"]["acceptance_length"]
    # A lookup may get no start on the strength of this replay.
    replayed = Store(str(tmp_path / "home" / "spectune.db")).study("schedule").trials[0].offline["one"]
    measured = max(each["tokens_per_step"] for each in result["trials"][1]["depths"] if each["load"] == "one")
    assert max(replayed.values()) == pytest.approx(measured, rel=0.1)
