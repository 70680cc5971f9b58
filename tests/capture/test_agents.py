"""Rows of the Responses and Messages APIs, and the sessions and history that their requests leave unsaid."""

import json

import pytest

from tests.capture.support import ask
from tests.replay.test_agents import CALL, OPENED, block, delta, stopped
from tests.replay.wire import event
from tests.support import chat
from tests.trace.traces import loaded, write
from tuner.capture import sessions
from tuner.capture.exchange import MESSAGES, RESPONSES, Exchange, Skipped
from tuner.capture.rows import Rows
from tuner.capture.settings import from_flags
from tuner.replay.sessions import sessions_of


def recorder(**flags):
    unset = dict.fromkeys(("sample", "requests", "duration", "mask", "mask_pattern", "session_header", "tag_header"))
    rows = Rows(from_flags(out="x", **unset | flags), b"secret")

    def record(route, body, answer, **fields):
        data = b"".join(map(event, answer)) if isinstance(answer, list) else json.dumps(answer).encode()
        return rows.build(Exchange(1.0, b"", [], json.dumps(body).encode(), 200, [], data, route=route, **fields))

    return record


def response(name, *output, status="completed"):
    usage = {"input_tokens": 7, "output_tokens": 5}
    return {"id": name, "object": "response", "status": status, "error": None, "output": output, "usage": usage}


def said(text):
    return {"type": "message", "id": "m", "role": "assistant", "content": [{"type": "output_text", "text": text}]}


def test_a_messages_answer_gives_one_row_streamed_or_not():
    use = {"type": "tool_use", "id": "1", "name": "mail", "input": {"to": "ann@example.com"}}
    usage = {"input_tokens": 3, "cache_read_input_tokens": 4, "output_tokens": 9}
    whole = {"type": "message", "content": [{"type": "text", "text": "Wait."}, use], "stop_reason": "tool_use"}
    pieces = [delta(1, partial_json=each) for each in ('{"to": "ann@', 'example.com"}')]
    stream = [OPENED, delta(0, text="Wait."), block(1, "tool_use", id="1", name="mail", input={}), *pieces]
    record = recorder(mask="email")
    row = record(MESSAGES, chat("a"), whole | {"usage": usage})
    assert row == record(MESSAGES, chat("a"), [*stream, stopped("tool_use", 9)])
    (call,) = row["response"]["message"]["tool_calls"]
    assert row["response"]["text"] == f"Wait.\nmail\n{call['function']['arguments']}"
    assert (row["route"], row["response"]["prompt_tokens"], row["response"]["output_tokens"]) == (MESSAGES, 7, 9)
    assert "ann@" not in json.dumps(row)
    assert record(MESSAGES, chat("a"), stream, error="it broke")["response"] == {"error": "it broke"}


def test_a_previous_response_becomes_the_history_that_it_stands_for(tmp_path):
    record, result = recorder(), {"type": "function_call_output", "call_id": "1", "output": "x"}
    thought = {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm."}]}
    rows = [
        record(RESPONSES, {"input": "a", "instructions": "Be brief."}, response("r1", thought, said("b"))),
        record(RESPONSES, {"input": "c", "previous_response_id": "r1"}, response("r2", CALL | {"namespace": None})),
        record(RESPONSES, {"input": [result], "previous_response_id": "r2"}, response("r3", said("d"))),
    ]
    turns = [{"role": role, "content": text} for role, text in (("user", "a"), ("assistant", "b"), ("user", "c"))]
    assert rows[2]["body"] == {"input": [*turns, CALL, result]}
    assert len(sessions_of(loaded(write(tmp_path, rows)).requests)) == 1


def test_a_request_whose_history_is_not_known_gets_no_row(monkeypatch):
    record = recorder()
    monkeypatch.setattr(sessions, "_MAX_HISTORY_BYTES", 150)
    for name, fields in (("old", {}), ("new", {}), ("unstored", {"store": False})):
        record(RESPONSES, {"input": "a" * 50} | fields, response(name, said("b")))
    for fields in ({"previous_response_id": "old"}, {"previous_response_id": "unstored"}, {"conversation": "c"}):
        with pytest.raises(Skipped, match="no_history"):
            record(RESPONSES, {"input": "c"} | fields, response("r", said("d")))
    assert len(record(RESPONSES, {"input": "c", "previous_response_id": "new"}, response("r"))["body"]["input"]) == 3


def test_a_background_request_has_no_answer_and_has_not_failed():
    row = recorder()(RESPONSES, {"input": "a", "background": True}, response("r", status="queued"), duration_s=0.1)
    assert "response" not in row


@pytest.mark.parametrize(
    ("route", "body"), [(RESPONSES, chat("a")), (RESPONSES, {"input": [1]}), (MESSAGES, {"prompt": "a"})]
)
def test_a_body_of_another_api_is_skipped(route, body):
    with pytest.raises(Skipped, match="not_a_request"):
        recorder()(route, body, {})


def test_a_sample_keeps_unnamed_sessions_whole_and_equal_tasks_stay_apart(capture, simulator):
    proxy, tools = capture(simulator(step_ms=0, prefill_ms=0), "--sample", 0.5), [{"name": "f", "input_schema": {}}]
    for task in [*range(10)] * 2:
        marked = [{"type": "text", "text": f"task {task}", "cache_control": {"type": "ephemeral"}}]
        body = chat(marked, model="some/model", max_tokens=2, tools=tools)
        content = json.loads(ask(proxy.port, body, route=MESSAGES)[1])["content"]
        result = {"type": "tool_result", "tool_use_id": content[-1]["id"], "content": "x"}
        turns = zip(("user", "assistant", "user"), (f"task {task}", content, [result]), strict=True)
        ask(proxy.port, body | {"messages": [{"role": r, "content": c} for r, c in turns]}, route=MESSAGES)
    summary = proxy.stop()
    assert 0 < summary["recorded"] == 40 - summary["skipped"]["not_sampled"]
    names = [request.session for request in loaded(proxy.out).requests]
    assert names[::2] == names[1::2]
    assert len(set(names)) == len(names) / 2
