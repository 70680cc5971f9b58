"""What spectune relies on in /v1/responses and /v1/messages, asked of the simulator and of vLLM alike."""

import itertools
import json

import pytest

from tests.agents import SCHEMA, TOOL, TOOL_S, TURNS, messages_session, responses_session
from tests.capture.support import Proxy, read_rows
from tests.contract.server import CHAT, ask, eventually, parse_events
from tests.trace.traces import loaded
from tests.vllm.download import MODEL
from tuner.replay.sessions import sessions_of

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
STORY = "Tell a long story about a lighthouse."

pytestmark = pytest.mark.timeout(900)
both_routes = pytest.mark.parametrize("route", [RESPONSES, MESSAGES])


def request(route, text, tokens=8, **fields):
    own = {"input": text, "max_output_tokens": tokens} if route == RESPONSES else ask(text, max_tokens=tokens)
    return {"model": MODEL, "temperature": 0} | own | fields


def stream(server, route, body):
    status, data = server.request(route, body | {"stream": True})
    assert status == 200, data
    return parse_events(b"\n".join(line for line in data.split(b"\n") if not line.startswith(b"event: ")))


def kinds(events):
    return [kind for kind, _ in itertools.groupby(event["type"] for event in events)]


def test_a_messages_stream_counts_its_tokens_only_at_the_end(server):
    chat, events = server.json(CHAT, ask(STORY)), stream(server, MESSAGES, request(MESSAGES, STORY))
    blocks = [f"content_block_{each}" for each in ("start", "delta", "stop")]
    assert kinds(events) == ["message_start", *blocks, "message_delta", "message_stop"]
    assert "".join(each["delta"]["text"] for each in events[2:-3]) == chat["choices"][0]["message"]["content"]
    usage = {"input_tokens": chat["usage"]["prompt_tokens"], "output_tokens": 8}
    assert [each["usage"] for each in events if "usage" in each] == [usage]
    whole = server.json(MESSAGES, request(MESSAGES, STORY))
    assert (whole["usage"], whole["stop_reason"], events[-2]["delta"]["stop_reason"]) == (usage, *["max_tokens"] * 2)


def test_a_responses_stream_counts_its_tokens_only_at_the_end(server):
    chat, events = server.json(CHAT, ask(STORY)), stream(server, RESPONSES, request(RESPONSES, STORY))
    *steps, last = (kind.removeprefix("response.") for kind in kinds(events))
    steps = [each for each in steps if each != "output_text.done" and not each.startswith("content_part")]
    assert steps == ["created", "in_progress", "output_item.added", "output_text.delta", "output_item.done"]
    # Before vLLM 0.33, the event's name does not follow the status.
    assert last in ("completed", "incomplete")
    assert not any("usage" in each or each.get("response", {}).get("usage") for each in events[:-1])
    text = chat["choices"][0]["message"]["content"]
    assert "".join(each["delta"] for each in events if "delta" in each) == text
    for answer in (events[-1]["response"], server.json(RESPONSES, request(RESPONSES, STORY))):
        assert (answer["status"], answer["output"][0]["content"][0]["text"]) == ("incomplete", text)
        assert (answer["usage"]["input_tokens"], answer["usage"]["output_tokens"]) == (
            chat["usage"]["prompt_tokens"],
            8,
        )


def test_a_forced_call_is_named_before_its_arguments(server):
    tool, choice = {"type": "function", "parameters": SCHEMA, **TOOL}, {"type": "function", "name": TOOL["name"]}
    events = stream(server, RESPONSES, request(RESPONSES, "Count.", 80, tools=[tool], tool_choice=choice))
    added, done = [each["item"] for each in events if each.get("item", {}).get("type") == "function_call"]
    pieces = [each["delta"] for each in events if each["type"] == "response.function_call_arguments.delta"]
    assert (added["name"], "".join(pieces)) == (TOOL["name"], done["arguments"])
    assert events[-1]["response"]["status"] == "completed"

    tool, choice = {"input_schema": SCHEMA, **TOOL}, {"type": "tool", "name": TOOL["name"]}
    events = stream(server, MESSAGES, request(MESSAGES, "Count.", 80, tools=[tool], tool_choice=choice))
    (block,) = [each["content_block"] for each in events if each.get("content_block", {}).get("type") == "tool_use"]
    assert (block["name"], block["input"], events[-2]["delta"]["stop_reason"]) == (TOOL["name"], {}, "tool_use")
    arguments = "".join(each.get("delta", {}).get("partial_json", "") for each in events)
    assert json.loads(arguments) == json.loads(done["arguments"])


@both_routes
def test_a_salt_isolates_the_prefix_cache(server, route):
    hits = []
    for salt in "aab":
        before = server.metrics()
        server.json(route, request(route, "one two three four " * 40, 1, cache_salt=route[4:] + salt))
        eventually(lambda done=before["request_success_total"]: server.metrics()["request_success_total"] > done)
        hits.append(server.metrics()["prefix_cache_hits_total"] - before["prefix_cache_hits_total"])
    assert hits[0] == hits[2] == 0 < hits[1]


@both_routes
def test_a_replay_tells_a_long_prompt_from_other_refusals(server, route, workspace):
    bodies = [request(route, "word " * 3000), request(route, "Hi", temperature=-1), request(route, "Hi", 2)]
    workspace.env["VLLM_API_KEY"] = server.key
    trace = workspace.trace({"route": route, "body": body} for body in bodies)
    metrics = workspace.json("replay", trace, "--url", f"http://127.0.0.1:{server.port}", "--concurrency", 1)
    too_long, other = metrics["errors"]
    assert (metrics["completed"], too_long) == (1, "HTTP 400: too long for the model's context")
    assert other.startswith("HTTP 400: ")


def test_an_unknown_previous_response_is_refused(server):
    error = server.json(RESPONSES, request(RESPONSES, "Hi", previous_response_id="resp_1"), status=404)["error"]
    assert "'resp_1' not found" in error["message"]


@pytest.mark.parametrize(
    "server",
    [pytest.param("simulated", marks=pytest.mark.slow), pytest.param("vllm", marks=pytest.mark.vllm)],
    indirect=True,
)
def test_sessions_of_the_official_clients_are_captured_and_replayed(server, workspace):
    url, workspace.env["VLLM_API_KEY"] = f"http://127.0.0.1:{server.port}", server.key
    proxy = Proxy(workspace, url, "--mask", "email,key")
    try:
        counts = responses_session(proxy.port, server.key, MODEL, "How many red boxes?", stored=True)
        counts += messages_session(proxy.port, server.key, MODEL, "Count the boxes.")
    finally:
        summary = proxy.stop()
    assert (summary["recorded"], summary["failed"], summary["skipped"]) == (2 * TURNS, 0, {})
    rows = read_rows(proxy.out)
    assert [row["route"] for row in rows] == [RESPONSES] * TURNS + [MESSAGES] * TURNS
    assert [(row["response"]["prompt_tokens"], row["response"]["output_tokens"]) for row in rows] == counts
    assert list(map(len, sessions_of(loaded(proxy.out).requests))) == [TURNS] * 2
    assert server.key not in proxy.out.read_text()
    agents = workspace.json("trace", "inspect", proxy.out)["agents"]
    assert (agents["sessions"], agents["tool_s"]["requests"]) == (2, 4)
    assert agents["tool_s"]["p50"] > 0.9 * TOOL_S

    metrics = workspace.json("replay", proxy.out, "--url", url, "--concurrency", 1)
    assert (metrics["completed"], metrics["failed"]) == (2 * TURNS, 0)
    assert metrics["output_tokens"] == metrics["server_output_tokens"]
    assert {name: each["requests"] for name, each in metrics["segments"]["calls_a_tool"].items()} == {"yes": 4, "no": 2}
    assert "itl_p50_ms" in metrics["approximate"]
