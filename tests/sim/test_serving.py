"""The executable's flags and settings, beyond what the contract suite asks of vLLM too."""

import json
import os
import signal
import subprocess
import time

import psutil
import pytest

from tests.contract.server import CHAT, COMPLETIONS, SIMULATOR, ask, eventually, is_running

NGRAM = {"method": "ngram", "num_speculative_tokens": 3}
DRAFT = {"method": "draft_model", "model": "org/small", "num_speculative_tokens": 3}


def test_the_version_says_simulated(serve):
    assert subprocess.check_output([*SIMULATOR, "--version"], text=True) == "0.32.0+simulated\n"
    assert serve().json("/version") == {"version": "0.32.0+simulated"}


def test_every_config_and_seed_gives_the_same_answers(serve):
    def answers(server):
        return [server.json(CHAT, ask(text, max_tokens=300))["choices"][0] for text in ("one", "two")]

    one, two = answers(serve())
    assert answers(serve(config=DRAFT, seed=5)) == [one, two]
    assert len(one["message"]["content"]) != len(two["message"]["content"])
    assert one["finish_reason"] == "stop"


def test_output_tokens_fixes_the_length_within_max_tokens_and_the_context(serve):
    server = serve("--max-model-len", "100", output_tokens=20)

    def ending(prompt_tokens, max_tokens):
        reply = server.json(COMPLETIONS, {"prompt": [1] * prompt_tokens, "max_tokens": max_tokens})
        return reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]

    assert [ending(1, 50), ending(1, 7), ending(95, 50)] == [(20, "stop"), (7, "length"), (5, "length")]


def test_steps_take_real_time(serve):
    server = serve(step_ms=10, prefill_ms=100, output_tokens=20)
    start = time.monotonic()
    server.json(CHAT, ask("Hi", max_tokens=20))
    assert time.monotonic() - start > 0.29
    assert server.metrics()["e2e_request_latency_seconds_sum"] > 0.29


def test_the_baseline_has_no_speculation_series_and_takes_min_p(serve):
    server = serve()
    assert server.stream(CHAT, ask("Hi", min_p=0.1, temperature=1))[-2]["usage"]["completion_tokens"] == 8
    assert server.metrics()["generation_tokens_total"] == 8
    assert not [name for name in server.metrics() if name.startswith("spec_decode")]


def test_a_drafter_takes_context_kv_capacity_and_memory(serve):
    small = {"max_model_len": 512, "kv_share": 0.25, "memory_mib": 200}
    server = serve("--max_model_len=4K", config=DRAFT, kv_tokens=8000, drafters={"org/small": small})
    assert server.json("/v1/models")["data"][0]["max_model_len"] == 512
    assert server.cache_config()["kv_cache_size_tokens"] == "6000"
    assert psutil.Process(server.process.pid).memory_info().rss > 200 * 2**20


def test_served_names_and_adapters_replace_the_models_own_name(serve):
    server = serve("--served-model-name", "a", "b", "--lora-modules", "sql=/adapters/sql", "-tp", "2", "--enable-lora")
    cards = [(card["id"], card["root"], card["parent"]) for card in server.json("/v1/models")["data"]]
    assert cards == [("a", "org/target", None), ("b", "org/target", None), ("sql", "/adapters/sql", "a")]
    assert [server.json(CHAT, ask("Hi", model=name))["model"] for name in ("b", "sql")] == ["a", "sql"]
    assert server.request(CHAT, ask("Hi", model="org/target"))[0] == 404


def test_detailed_acceptance_lists_the_steps_even_without_log_stats(serve):
    flags = ["--per-request-spec-decode-metrics", "detailed", "--disable-log-stats"]
    server = serve(*flags, config=NGRAM, drafters={"ngram": {"acceptance": 1}})
    own = server.stream(CHAT, ask("Hi", max_tokens=9))[-2]["metrics"]["speculative_decoding"]
    assert own["per_step_accepted"] == own["per_step_drafted"] == [3, 3]
    assert server.metrics() == {}


@pytest.mark.parametrize("flags", [[], ["--enable-log-requests"]])
def test_prompts_reach_the_log_only_on_request(serve, flags):
    server = serve(*flags)
    server.json(COMPLETIONS, {"prompt": "a secret"})
    assert ("details: prompt: 'a secret'" in server.log) == ("secret" in server.log) == bool(flags)


def test_malformed_bodies_get_400(serve):
    server = serve()
    bodies = [b"{", b"\xff", [], {}, {"prompt": ""}, {"prompt": [-1]}, {"prompt": "a", "max_tokens": 0}]
    assert {server.request(route, body)[0] for body in bodies for route in (CHAT, COMPLETIONS)} == {400}


def test_the_request_log_records_starts_and_requests(serve, tmp_path):
    path = tmp_path / "requests.jsonl"
    server = serve(request_log=str(path))
    server.json(CHAT, ask("Hi"))
    start, request = map(json.loads, path.read_text().splitlines())
    assert (start["event"], start["pid"], start["child_pid"]) == ("start", server.process.pid, server.children[0].pid)
    assert (start["argv"][:2], start["nice"], start["env"]["DO_NOT_TRACK"]) == (
        ["serve", "org/target"],
        os.nice(0),
        "1",
    )
    assert (request["event"], request["route"], request["body"]) == ("request", CHAT, ask("Hi"))


@pytest.mark.parametrize(
    ("flags", "options", "words"),
    [
        ([], {"config": NGRAM | {"method": "guess"}}, "1 validation error for SpeculativeConfig"),
        (["--per-request-spec-decode-metrics", "summary"], {}, "requires speculative decoding"),
        (["--max-model-len", "900"], {"config": DRAFT, "kv_tokens": 1000}, "To serve at least one request"),
        ([], {"step_mss": 1}, "unknown field `step_mss`"),
        ([], {"drafters": {"ngram": {"acceptance": 2}}}, "<= 1.0"),
        ([], {"faults": [{"kind": "gremlins"}]}, "gremlins"),
    ],
)
def test_a_start_that_cannot_work_fails_with_its_reason(launch, flags, options, words):
    server = launch(*flags, **options)
    assert server.process.wait(30) == 1
    assert "Traceback (most recent call last):" in server.log
    assert words in server.log


def test_a_taken_port_fails_the_start(serve, launch):
    second = launch(port=serve().port)
    assert second.process.wait(30) == 1
    assert "Address already in use" in second.log.splitlines()[-1]


def test_the_core_outlives_a_killed_server(serve):
    server = serve()
    server.process.kill()
    assert server.process.wait(30) == -signal.SIGKILL
    assert [is_running(child) for child in server.children] == [True]


def test_the_server_ends_with_status_0_when_its_core_dies(serve):
    server = serve()
    server.children[0].kill()
    assert server.process.wait(30) == 0


def test_sigterm_does_not_wait_for_running_requests(serve):
    server = serve(prefill_ms=600_000)
    with server.open(CHAT, ask("Hi", stream=True)):
        eventually(lambda: server.metrics()["num_requests_running"] == 1)
        server.process.terminate()
        assert server.process.wait(30) == 0
