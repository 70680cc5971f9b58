"""Agent traffic in a replay: the Responses and Messages APIs, and the time that tools take."""

import itertools
import json
from collections import defaultdict

import pytest
from pytest import approx

from tests.replay.wire import WHOLE, event, scripted
from tests.support import ROOT, chat, ngram
from tests.timings import summary, timing
from tests.trace.traces import loaded
from tuner.replay.answer import RoutedAnswer
from tuner.replay.client import classify
from tuner.replay.loads import plan_loads
from tuner.replay.protocol import Report
from tuner.replay.run import Replayed
from tuner.replay.summary import by_segment, summarize
from tuner.replay.validity import count_answers
from tuner.search.guided.acceptance import Acceptance
from tuner.study.answers import Choice, ToolCall
from tuner.study.schema import Load
from tuner.trace.apis import chat_view
from tuner.trace.request import MESSAGES, RESPONSES, LoadPlan, Request, Send

EXAMPLE = ROOT / "traces" / "coding_agent.jsonl"
OPENED = {"type": "message_start", "message": {"id": "m", "usage": {"input_tokens": 7, "output_tokens": 0}}}
CREATED = {"type": "response.created", "response": {"id": "r", "status": "in_progress", "output": []}}
CALL = {"type": "function_call", "name": "find", "call_id": "1", "arguments": '{"a": 1}'}


def block(index, kind, **fields):
    return {"type": "content_block_start", "index": index, "content_block": {"type": kind, **fields}}


def delta(index, **fields):
    return {"type": "content_block_delta", "index": index, "delta": fields}


def stopped(reason, tokens, **usage):
    return {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": {"output_tokens": tokens, **usage}}


def item(stage, output):
    return {"type": f"response.output_item.{stage}", "output_index": 0, "item": output}


def piece(kind, text):
    return {"type": f"response.{kind}.delta", "output_index": 0, "delta": text}


def completed(tokens, status="completed", reasoning=0):
    usage = {"input_tokens": 7, "output_tokens": tokens, "output_tokens_details": {"reasoning_tokens": reasoning}}
    return {"type": "response.completed", "response": {"id": "r", "status": status, "usage": usage}}


def follow(*steps):
    """The events of step n arrive at n seconds."""
    answer = RoutedAnswer()
    for second, events in enumerate(steps):
        answer.feed(b"".join(b"event: x\n" + event(each) for each in events), float(second))
    answer.close(99.0)
    return answer


def test_a_messages_answer_runs_from_its_first_output_to_the_event_that_closes_it():
    answer = follow(
        [OPENED, {"type": "ping"}],
        [block(0, "thinking", thinking=""), delta(0, thinking="Hm.")],
        [delta(0, signature="abc"), block(1, "text", text=""), delta(1, text="Wait.")],
        [block(2, "tool_use", name="find", input={}), delta(2, partial_json='{"a"')],
        [delta(2, partial_json=": 1}")],
        [stopped("tool_use", 9, input_tokens=3, cache_read_input_tokens=4), {"type": "message_stop"}],
    )
    assert (answer.error, answer.first_token_s, answer.last_token_s, answer.tpot_s) == (None, 1, 5, 0.5)
    assert (answer.prompt_tokens, answer.output_tokens, answer.counted, len(answer.gaps) // 8) == (7, 9, "total", 4)
    assert answer.choices == [Choice("Hm.", "Wait.", [ToolCall("find", '{"a": 1}')], "tool_calls")]
    assert (answer.called_tool, answer.reasoned) == (True, True)


def test_a_responses_answer_that_its_last_delta_ends_has_no_further_chunk():
    message = {"type": "message", "content": [{"type": "output_text", "text": "ab"}]}
    last = [piece("output_text", "b"), item("done", message), completed(5, "incomplete")]
    answer = follow([CREATED], [item("added", {"type": "message"}), piece("output_text", "a")], last)
    assert (answer.first_token_s, answer.last_token_s, answer.tpot_s, len(answer.gaps) // 8) == (1, 2, 0.25, 1)
    assert (answer.choices, answer.called_tool, answer.reasoned) == ([Choice("", "ab", [], "length")], False, False)


def test_time_per_token_is_marked_or_absent_where_tokens_were_held_back():
    named, arguments = item("added", CALL | {"arguments": ""}), piece("function_call_arguments", "{")
    closed = [item("done", CALL), completed(21)]
    streamed = follow([CREATED], [named], [arguments], [arguments], closed)
    assert (streamed.counted, streamed.tpot_s) == ("late", 0.15)
    at_once = follow([CREATED], [named, arguments], closed)
    assert (at_once.tpot_s, at_once.gaps, at_once.last_token_s, at_once.output_tokens) == (None, b"", 2, 21)
    hidden = follow([piece("output_text", "a")], [piece("output_text", "b"), completed(30, reasoning=28)])
    assert (hidden.counted, hidden.reasoned) == ("late", True)
    marked = summary([timing(0, counted="late"), timing(1, drafts=1, draft_tokens=4, accepted_tokens=4)]).metrics
    assert {"tpot_p50_ms", "itl_p50_ms"} <= set(marked.approximate)
    assert (marked.output_tokens, marked.acceptance_rate) == (20, None)


@pytest.mark.parametrize(
    ("last", "expected"),
    [
        (delta(0, text="b"), ("error", "the stream ended without a finish reason")),
        (stopped(None, 2), ("error", "the stream ended without a finish reason")),
        ({"type": "error", "error": {"type": "invalid_request_error", "message": "No."}}, ("refused", "HTTP 400: No.")),
        ({"type": "error", "error": {"type": "overloaded_error", "message": "Full."}}, ("error", "HTTP 503: Full.")),
        ({"error": {"message": "No.", "code": 400}}, ("refused", "HTTP 400: No.")),
        ({"type": "response.failed", "response": {"error": {"message": "Died."}}}, ("error", "Died.")),
        (completed(2, "cancelled"), ("error", "the server ended the request with `cancelled`")),
        ([1], ("error", "the server sent an event that is not of this API")),
        (
            item("done", {"type": "message", "content": [1]}),
            ("error", "the server sent an event that is not of this API"),
        ),
    ],
)
def test_an_answer_that_does_not_end_well_fails(last, expected):
    assert classify(follow([delta(0, text="a")], [last]).error, None, {}) == expected


def test_calls_and_schemas_are_checked_as_in_chat():
    schema = {"type": "object", "properties": {"a": {"type": "integer"}}}
    tools = [{"type": "function", "name": "find", "parameters": schema}, {"type": "custom", "name": "patch"}]
    responses = chat_view({"input": "a", "tools": tools, "tool_choice": "required"}, RESPONSES)
    outputs = [CALL, {"type": "custom_tool_call", "name": "patch", "input": "+a"}, CALL | {"arguments": '{"a": "1"}'}]
    answers = [follow([item("done", each), completed(3)]) for each in outputs]
    exchanges = [(line, responses, each.choices) for line, each in enumerate(answers)]
    messages = chat_view(chat("a", output_config={"format": {"type": "json_schema", "schema": schema}}), MESSAGES)
    exchanges.append((3, messages, follow([delta(0, text='{"a": []}'), stopped("end_turn", 4)]).choices))
    counts = count_answers(exchanges)
    assert counts.invalid_lines == {"tool_calls": [2], "structured_answers": [3]}
    assert counts.finish_reasons == {"tool_calls": 3, "stop": 1}


def test_a_row_goes_to_its_route_as_it_was_sent(workspace):
    bodies = {
        RESPONSES: {"input": "a", "instructions": "b", "store": False, "max_output_tokens": 5},
        MESSAGES: chat("a", system=[{"type": "text", "text": "b", "cache_control": {"type": "ephemeral"}}]),
    }
    events = {True: [piece("output_text", "a"), completed(5)], False: [delta(0, text="a"), stopped("end_turn", 4)]}
    with scripted(lambda body: list(map(event, events["input" in body]))) as (url, seen):
        trace = workspace.trace({"route": route, "body": body} for route, body in bodies.items())
        metrics = workspace.json("replay", trace, "--url", url, "--concurrency", 1)
    assert (metrics["completed"], metrics["output_tokens"]) == (2, 9)
    added = {"model": "base", "stream": True, "cache_salt": seen[0]["body"]["cache_salt"]}
    assert {each["route"]: each["body"] for each in seen} == {route: body | added for route, body in bodies.items()}


def test_an_unknown_route_is_refused(workspace):
    trace = workspace.trace([{"route": "/v1/embeddings", "body": chat("a")}])
    assert "line 1: `route` must be /v1/responses or" in workspace.run("trace", "inspect", trace, status=2).stderr


def turn(session, time_s, duration_s, after_tool=False):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    result = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "1", "content": "x"}]
    body = chat("", messages=[{"role": "user", "content": session}, *result * after_tool])
    return {"time": time_s, "session": session, "body": body, "response": {"duration_s": duration_s}}


def test_tool_time_runs_from_an_answers_end_and_survives_conversion(workspace):
    rows = [turn("a", 0, 1), turn("b", 1, 5), turn("a", 1.5, 1, True), turn("b", 2, 1, True), turn("a", 60, 1)]
    rows += [turn("a", 100, None, True), turn("a", 101, 1, True)]
    workspace.run("trace", "convert", workspace.trace(reversed(rows)), "--out", "again.jsonl")
    for name in ("trace.jsonl", "again.jsonl"):
        requests = loaded(workspace.folder / name).requests
        # A user's pause is no tool time, and neither is a gap of which the answer took an unknown part.
        assert [each.tool_s for each in requests] == [0, 0, 0.5, 0, 0, 39, 0]
    loads = [Load(name="recorded", speed=2.0), Load(name="closed", concurrency=1, requests=7)]
    waits = {name: {send.tool_s for send in plan.sends} for name, plan in plan_loads(loads, requests, 0)[0].items()}
    assert waits == {"recorded": {0, 0.25, 19.5}, "closed": {0, 0.5, 10}}


@pytest.mark.parametrize("load", [["--concurrency", 1], ["--rate", 1000], ["--speed", 1]], ids=lambda load: load[0])
def test_a_turn_waits_for_its_tool_while_other_sessions_go_on(workspace, load):
    rows = [turn("a", 0, 0), turn("b", 0.01, 0), turn("a", 0.3, 0, True)]
    with scripted(lambda body: [0.1, *WHOLE]) as (url, seen):
        metrics = workspace.json("replay", workspace.trace(rows), "--url", url, *load)
    first, last = (each["at"] for each in seen if each["body"]["messages"][0]["content"] == "a")
    assert (seen[-1]["at"], last - first >= 0.4) == (last, True)
    assert ("idle_share" in metrics) == (load[0] == "--concurrency")


@pytest.mark.slow
def test_a_search_for_the_sustained_rate_waits_for_tools_too(workspace):
    rows = [each for n in range(100) for each in (turn(f"{n}", n, 0), turn(f"{n}", n + 0.2, 0, True))]
    with scripted(lambda body: [0.05, *WHOLE]) as (url, seen):
        options = "--url", url, "--slo", "ttft_p50_ms=900", "--duration", 1, "--requests", 100
        workspace.json("replay", workspace.trace(each | {"session": None} for each in rows), *options)
    steps, gaps = defaultdict(list), []
    # The first eight go one at a time. Each later step begins with the history of its sessions under way.
    for each in seen[8:]:
        steps[each["body"]["cache_salt"]].append(each)
    for sent in steps.values():
        asked = {}
        for each in itertools.dropwhile(lambda each: len(each["body"]["messages"]) == 1, sent):
            session = each["body"]["messages"][0]["content"]
            gaps += [each["at"] - asked[session]] if session in asked else []
            asked[session] = each["at"]
    assert len(gaps) > 5 and min(gaps) >= 0.2


@pytest.mark.parametrize("sessions", [1, 30])
def test_slow_tools_do_not_hold_up_a_rate_that_has_a_duration(workspace, sessions):
    rows = [turn(f"{n}", 30 * place, 0, bool(place)) for n in range(sessions) for place in range(8)]
    with scripted(lambda body: WHOLE) as (url, seen):
        metrics = workspace.json("replay", workspace.trace(rows), "--url", url, "--rate", 40, "--duration", 0.5)
    assert (metrics["failed"], metrics["delayed_turns"], metrics["completed"]) == (0, 0, len(seen))
    assert metrics["completed"] >= min(len(rows), 12)


def test_a_stream_that_stands_idle_lowers_the_rate_and_the_load():
    metrics = summary([timing(0, ttft_s=0.91), timing(1, 4.0, 0.91, idle_s=3.0)], concurrency=1).metrics
    assert [metrics.requests_per_s, metrics.idle_share, metrics.mean_in_flight] == approx([0.4, 0.6, 0.4])


@pytest.mark.parametrize(("tool_s", "saturated", "rate"), [(2.0, False, 1 / 3), (0.0, True, 12 / 33.19)])
def test_turns_that_tools_make_late_are_no_backlog_and_no_arrivals_at_the_planned_rate(tool_s, saturated, rate):
    sends = [Send(n, Request(n, (0, 0), True, session="a"), due_s=n, tool_s=tool_s) for n in range(12)]
    replayed = Replayed({})
    replayed.add(Report([timing(n, 3.0 * n) for n in range(12)]))
    metrics = summarize(LoadPlan(sends), replayed, replayed.timings, {}).metrics
    assert (metrics.saturated, metrics.delayed_turns, metrics.requests_per_s) == (saturated, 11, approx(rate))


def test_equal_shares_of_tokens_do_not_hide_what_deep_drafts_gain():
    baseline, ours = (summary([timing(0, chunks=[(0.01, tokens)] * 9, counted="total")]) for tokens in (1, 2))
    ours.metrics.acceptance_per_position = [0.5] * 4
    acceptance = Acceptance([(ngram(4), ours)], baseline, [0], {})
    assert acceptance.at(ngram(4)).rates == approx([0.25] * 4)


def test_the_kind_of_an_answer_is_the_baselines():
    plan = LoadPlan([Send(n, Request(n, (0, 0), True, structured=n == 2)) for n in range(3)])
    ours = [timing(n, called_tool=False, reasoned=False) for n in range(3)]
    theirs = [timing(n, called_tool=n == 0, reasoned=n == 1) for n in range(3)]
    groups = by_segment(plan, ours, {2: (30_000, 3000)}, theirs)
    wanted = {"calls_a_tool": "yes", "reasoning": "yes", "structured_output": "yes", "context_tokens": "32768-65535"}
    assert [[each.position for each in groups[kind][name]] for kind, name in wanted.items()] == [[0], [1], [2], [2]]
    assert by_segment(LoadPlan(plan.sends[:2]), ours[:2], {}).keys().isdisjoint(wanted)


def test_the_example_has_sessions_on_every_api_and_a_sample_keeps_them_whole(workspace):
    figures = workspace.json("trace", "inspect", EXAMPLE)
    assert figures["segments"]["route"] == {"chat or completions": 15, MESSAGES: 13, RESPONSES: 13}
    assert [figures["agents"][key] for key in ("tool_turns", "sessions", "without_session")] == [32, 9, 0]
    sampled = workspace.run("trace", "convert", EXAMPLE, "--sample", 12).stdout
    kept, whole = ([json.loads(line) for line in text.splitlines()] for text in (sampled, EXAMPLE.read_text()))
    sessions = {row["session"] for row in kept}
    assert (len(kept), len(sessions) <= 3) == (12, True)
    for session in sessions:
        ours, all_turns = ([row["body"] for row in rows if row["session"] == session] for rows in (kept, whole))
        assert ours == all_turns[: len(ours)]
