"""Sessions that a trace does not name, told from its messages."""

import json

import pytest

from tests.support import ROOT
from tests.trace.traces import assistant, converted, inspected, loaded, user, write
from tuner.replay.sessions import sessions_of

EXAMPLE = next((ROOT / "traces").glob("*agent*.jsonl"))


def calling(name):
    call = {"id": name, "type": "function", "function": {"name": "f", "arguments": "{}"}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def called(*names):
    return [each for name in names for each in (calling(name), {"role": "tool", "tool_call_id": name, "content": "x"})]


def row(time_s, *messages, answer=None):
    return {"time": time_s, "body": {"messages": messages}, "response": {"duration_s": 1, "message": answer}}


def times_by_session(path, **keys):
    return [[request.time for request in session] for session in sessions_of(loaded(path, **keys).requests)]


@pytest.mark.parametrize("order", [1, -1], ids=["oldest first", "newest first"])
def test_an_agents_trace_is_replayed_alike_without_its_session_names(tmp_path, order):
    rows = [json.loads(line) for line in EXAMPLE.read_text().splitlines()]
    path = write(tmp_path, [each | {"session": None} for each in rows][::order])
    assert times_by_session(path) == times_by_session(EXAMPLE)
    assert [each.tool_s for each in loaded(path).requests] == [each.tool_s for each in loaded(EXAMPLE).requests]
    assert inspected(path)["agents"] == inspected(EXAMPLE)["agents"]
    assert "41 requests share no session, but their messages show them to be the turns of 9" in loaded(path).notes[-1]


def test_equal_tasks_that_run_side_by_side_keep_their_own_tool_time(tmp_path):
    task = user("Fix the test.")
    rows = [row(0, task, answer=calling("a")), row(5, task, answer=calling("b"))]
    rows += [row(6, task, *called("a")), row(20, task, *called("b")), row(30, task, *called("a", "c"))]
    assert times_by_session(path := write(tmp_path, rows)) == [[0, 6, 30], [5, 20]]
    assert [each.tool_s for each in loaded(path).requests] == [0, 0, 5, 14, 23]


def test_what_agents_rewrite_between_turns_does_not_part_them(tmp_path):
    marked = user([{"type": "text", "text": "Fix it.", "cache_control": {"type": "ephemeral"}}])
    cleared = [calling("a"), {"role": "tool", "tool_call_id": "a", "content": "[cleared]"}]
    rows = [
        row(0, {"role": "system", "content": "It is 9:00."}, marked),
        row(2, {"role": "system", "content": "It is 9:01."}, user("Fix it."), *called("a"), user("A task is open.")),
        row(4, user("Fix it."), *called("a", "b")),
        row(6, user("Fix it."), *cleared, *called("b"), assistant("Done."), user("Thanks.")),
    ]
    assert times_by_session(write(tmp_path, rows)) == [[0, 2, 4, 6]]


@pytest.mark.parametrize(
    "examples", [[user("2+2?"), assistant("4")], [user("2+2?"), *called("1"), assistant("4")]], ids=["text", "tools"]
)
def test_requests_that_share_their_examples_are_no_conversation(tmp_path, examples):
    rows = [row(number, *examples, user(f"{number % 3}+2?")) for number in range(6)]
    assert times_by_session(write(tmp_path, rows)) == [[number] for number in range(6)]


def test_branches_of_one_turn_do_not_wait_for_each_other_and_a_named_session_stays(tmp_path):
    rows = [row(0, user("a")), *(row(n, user("a"), assistant("b"), user(f"idea {n}")) for n in (1, 2))]
    rows += [row(3, user("c")) | {"session": "own"}, row(4, user("c"), assistant("d"), user("e"))]
    assert times_by_session(write(tmp_path, rows)) == [[0, 1], [2], [3], [4]]


def test_a_table_of_bodies_is_joined_unless_it_has_a_session_column(tmp_path):
    cells = [json.dumps({"messages": [user("a"), *called(*names)]}).replace('"', '""') for names in ("", "1", "12")]
    unnamed = write(tmp_path, "time,body\n" + "".join(f'{n},"{cell}"\n' for n, cell in enumerate(cells)))
    assert times_by_session(unnamed) == [[0, 1, 2]]
    rows = "".join(f'{n % 2},"{cell}"\n' for n, cell in enumerate(cells))
    assert inspected(write(tmp_path, f"session,body\n{rows}", "named"))["agents"]["sessions"] == 2


def test_a_session_that_a_gateway_made_up_for_one_request_counts_as_none(tmp_path):
    turns = [[user("a"), *called(*names)] for names in ("", "1", "12")]
    logged = [{"time": n, "session_id": f"id-{n}", "messages": messages} for n, messages in enumerate(turns)]
    assert times_by_session(write(tmp_path, logged)) == [[0, 1, 2]]
    native = [row(n, *messages) | {"session": f"id-{n}"} for n, messages in enumerate(turns)]
    assert times_by_session(write(tmp_path, native)) == [[0], [1], [2]]


@pytest.mark.parametrize("kept", [slice(None), slice(-4, None)], ids=["results cleared", "old turns dropped"])
def test_an_agent_that_shortens_its_history_stays_one_session(tmp_path, kept):
    rows = []
    for count in range(6):
        history = called(*(f"call_{number:08}" for number in range(count)))
        history[:-1] = [each | {"content": "[cleared]"} for each in history[:-1]]
        rows.append(row(count, user("a"), *history[kept]))
    assert times_by_session(write(tmp_path, rows)) == [list(range(6))]


def test_a_selection_keeps_them_whole_and_a_conversion_changes_nothing(tmp_path):
    rows = [row(n + 10 * turn, user(f"task {n}"), *called(*"abc"[:turn])) for n in range(10) for turn in range(3)]
    path = write(tmp_path, rows)
    for keys, sessions in (({"sample": 9}, 3), ({"replicas": 2}, 5)):
        assert list(map(len, times_by_session(path, **keys))) == [3] * sessions
    again = write(tmp_path, converted(path), "again")
    assert (loaded(again).sha256, times_by_session(again)) == (loaded(path).sha256, times_by_session(path))
