import pytest

from tests.support import Workspace

pytestmark = [pytest.mark.vllm, pytest.mark.extended, pytest.mark.timeout(2400)]


def test_the_demo_measures_both_methods_and_answers(tmp_path):
    result = Workspace(tmp_path, hub=True).json("demo")
    assert result["verdict"] in ("enable", "leave_off")
    baseline, *candidates = [trial for trial in result["trials"] if trial["role"] != "confirmation"]
    assert {trial["state"] for trial in candidates} <= {"complete", "pruned"}
    loads = {trial["speculative_config"]["method"]: trial["loads"]["single"] for trial in candidates}
    assert loads["ngram"]["acceptance_length"] > 1
    assert loads["draft_model"]["acceptance_length"] > 1
    assert loads["draft_model"]["kv_cache_tokens"] < baseline["loads"]["single"]["kv_cache_tokens"]
