"""What a trace format is, the record that its reader makes of each request, and the helpers that readers share."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from msgspec import Struct

from tuner.trace.files.cells import fold, is_blank
from tuner.trace.files.json_values import require_shallow
from tuner.trace.spool import Span, Spool
from tuner.trace.turns import turn_keys

Row = dict[str, Any]
Tags = tuple[tuple[str, str], ...]

CHARACTERS_PER_TOKEN = 4
UNKNOWN = -1
# Other tools' logs hold any shape at any place, and one odd record must not block the rest.
ODD_SHAPES = (ValueError, TypeError, AttributeError, LookupError, OverflowError)

_NUMBER_KEYS = frozenset({"temperature", "top_p", "max_tokens", "max_completion_tokens", "n"})
_NUMBERS = (int, float)
_GRAMMARS = frozenset({"structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"})
# LiteLLM's marks also reach the tables that are made from its logs.
_REDACTED = frozenset({"redactedbylitellm", "redacted"})
_CUT = "litellm_truncated skipped "


class DroppedError(Exception):
    """The text cannot be replayed. The row is counted under `reason`, and `remark` tells the user more."""

    def __init__(self, reason: str, remark: str = "") -> None:
        super().__init__(reason)
        self.remark = remark


class Record(Struct, gc=False):
    """One request, as the reader of a format hands it over."""

    time: Any = None
    """The arrival, as the file writes it."""
    end_time: Any = None
    prompt_tokens: int = UNKNOWN
    output_tokens: int = UNKNOWN
    session: str | None = None
    tags: Tags = ()
    answer: str | None = None
    model: str | None = None
    drop: str | None = None
    """The reason why the request cannot be replayed."""
    later_turn: bool = False
    """Whether it comes from the same row as the record before it."""
    line: int = 0
    body: Row | None = None
    characters: int = UNKNOWN
    temperature: float | None = None
    structured: bool = False
    problem: str = ""
    """What is wrong with a malformed record."""
    duration_s: float | None = None
    route: str | None = None
    """One of `ROUTES`. Set it before the body."""
    after_tool: bool = False
    """Whether it brings the model the result of a tool."""
    message: Row | None = None
    """The answer as a chat message, if it has reasoning or tool calls. `answer` has their bare text."""
    remarks: tuple[str, ...] = ()
    """Why it was dropped, or what was changed in it. Each is counted in a note."""
    turn: tuple[int, int, int] = (0, 0, 0)
    """What tells its place in a conversation."""

    def set_body(self, body: Row) -> None:
        """Keeps the request's body, and notes its length and sampling. Raises ValueError for what is no request."""
        self.characters = _prompt_characters(body)
        for key, value in body.items():
            if key in _NUMBER_KEYS:
                if value is not None and (type(value) not in _NUMBERS or not -1e15 <= value <= 1e15):
                    raise ValueError(f"`body.{key}` must be a number, without quotes")
            elif key != "messages" and value and (key != "model" or type(value) is not str):
                if type(value) is dict or type(value) is list:
                    require_shallow(value)
                self.structured = self.structured or constrains(key, value)
        self.body, self.temperature = body, body.get("temperature")
        if messages := body.get("messages"):
            if len(messages) > 2 or messages[-1]["role"] != "user":
                self.after_tool = _follows_a_call(messages)
            self.turn = turn_keys(messages)
        if self.model is None and type(model := body.get("model")) is str:
            self.model = model

    @contextmanager
    def reading_text(self) -> Iterator[None]:
        """Turns a DroppedError into `drop`, so that a row with unusable text keeps its time and its counts."""
        try:
            yield
        except DroppedError as error:
            self.drop = self.drop or str(error)
            self.remarks = (f"{error.remark} (dropped as {error})",) if error.remark else ()


@dataclass
class ReaderState:
    """What a reader remembers from row to row, and wants the user to know."""

    notes: dict[str, None] = field(default_factory=dict)
    other_records: int = 0
    """How many spans and observations were no calls of a model."""
    conversations: int = 0
    sessions: dict[Any, Any] = field(default_factory=dict)
    """What the format needs to know of each session so far."""
    batch_outputs: dict[str, tuple[Record, Span | None]] = field(default_factory=dict)
    """The rows of a batch's output file by `custom_id`, each with its stored answer and message."""

    @cached_property
    def _spool(self) -> Spool:
        return Spool()

    def store_text(self, text: str | None) -> Span | None:
        """Keep on disk a text that has to wait for later rows."""
        return None if text is None else self._spool.append(text.encode())

    def load_text(self, span: Span | None) -> str | None:
        return None if span is None else self._spool.read(span).decode()

    def note(self, text: str) -> None:
        self.notes[text] = None

    def new_session(self) -> str:
        """A name for a conversation. The ids in data sets repeat, so they will not do."""
        self.conversations += 1
        return f"conversation-{self.conversations}"


RowReader = Callable[[Row, ReaderState], Iterable[Record]]


@dataclass(frozen=True)
class Sample:
    """The start of a file, from which its format is told."""

    keys: set[str]
    """The folded names of its keys or columns."""
    rows: list[Row]
    """Its first JSON objects. Empty for CSV and Parquet."""

    def first_list(self, key: str) -> list[Any]:
        """The first list that a row has under this folded key."""
        values = (folded(row).get(key) for row in self.rows if key in self.keys)
        return next((value for value in values if isinstance(value, list)), [])


@dataclass(frozen=True)
class Format:
    """A kind of trace, with how to recognise and read it."""

    name: str
    """What `trace.format` and `trace inspect` call it."""
    matches: Callable[[Sample], object]
    """True for a file in this format, given that it is in none of those listed before it."""
    records: RowReader | None = None
    """The requests in one row. Without it the file is read as a table, by the names of its columns."""
    header_names: tuple[str, ...] = ()
    """Folded names by which its CSV header is found. A format without any is detected in JSON only."""
    time_unit: str | None = None
    """The unit of its times, where they are numbers and no dates."""
    no_text_hint: str = ""
    """Why a file in this format may lack its prompts."""
    columns: frozenset[tuple[str, str]] = frozenset()
    """The fields and paths that it reads anyway. To give only these as `trace.columns` does not make it a table."""


def malformed(error: Exception) -> Record:
    problem = str(error) if type(error) is ValueError else "the record is not shaped as its format says"
    return Record(drop="malformed", problem=problem)


def folded(row: Any) -> Row:
    """An object under the folded names of its keys, without its empty cells."""
    if not isinstance(row, dict):
        return {}
    return {fold(key): value for key, value in row.items() if value is not None and value != ""}


def first(row: Row, *keys: str) -> Any:
    """The value of the first of the keys that has one."""
    return next((row[key] for key in keys if row.get(key) is not None), None)


def count(value: Any) -> int:
    """A number of tokens, or UNKNOWN for a blank."""
    if type(value) is int and 0 <= value < 2**31:
        return value
    if is_blank(value):
        return UNKNOWN
    try:
        if (number := float(str(value))).is_integer() and 0 <= number < 2**31:
            return int(number)
    except ValueError:
        pass
    raise ValueError("a count of tokens must be a whole number, 0 or more")


def label(value: Any) -> str | None:
    return None if value is None or value == "" else str(value)


def tags_of(value: Any) -> Tags:
    """The tags in an object, or in a list of `key:value` and bare words."""
    if isinstance(value, list):
        parts = (str(each).partition(":") for each in value)
        value = {key.strip(): rest.strip() or "true" for key, _, rest in parts}
    if not isinstance(value, dict):
        return ()
    flat = ((key, each) for key, each in value.items() if each is not None and not isinstance(each, dict | list))
    return tuple(sorted((key, each if isinstance(each, str) else json.dumps(each)) for key, each in flat))


def require_unredacted(text: object) -> None:
    """Raises DroppedError for a text, or a list of parts, that a logger has replaced or cut."""
    if isinstance(text, list):
        for part in text:
            require_unredacted(part.get("text") if isinstance(part, dict) else part)
    elif isinstance(text, str):
        if len(text) < 30 and text.strip("[]<>_* \n").replace("-", "").lower() in _REDACTED:
            raise DroppedError("redacted")
        if _CUT in text:
            raise DroppedError("truncated")


def _follows_a_call(messages: list[Row]) -> bool:
    """Whether a tool's result comes after the last answer. Agents add reminders behind the result."""
    for message in reversed(messages):
        if message["role"] in ("tool", "assistant"):
            return bool(message["role"] == "tool")
    return False


def _prompt_characters(body: Row) -> int:
    if "messages" not in body:
        prompt = body.get("prompt")
        if not (isinstance(prompt, str | list) and prompt):
            raise ValueError("`body` has no text; give it `messages` (chat) or `prompt` (completions)")
        return len(prompt) if isinstance(prompt, str) else _content_characters(prompt)
    messages, total = body["messages"], 0
    for message in messages if type(messages) is list and messages else [None]:
        if type(message) is not dict or "role" not in message:
            raise ValueError('`body.messages` must be a non-empty list like [{"role": "user", "content": "..."}]')
        content = message.get("content")
        if type(content) is str and len(message) == 2:
            total += len(content)
        else:
            total += message_characters(message)
    return total + len(str(body["tools"])) if body.get("tools") else total


def message_characters(message: Row) -> int:
    require_shallow(message)
    thought = _content_characters(message.get("reasoning"))
    return _content_characters(message.get("content")) + thought + len(str(message.get("tool_calls") or ""))


def _content_characters(content: Any) -> int:
    if isinstance(content, list):
        return sum(map(_content_characters, content))
    if isinstance(content, dict):
        return _content_characters(content.get("text"))
    return CHARACTERS_PER_TOKEN if isinstance(content, int) else len(content) if isinstance(content, str) else 0


def constrains(key: str, value: Any) -> bool:
    """Whether this field of a request makes vLLM decode under a grammar."""
    if key == "response_format":
        return isinstance(value, dict) and value.get("type") not in (None, "text")
    if key == "tool_choice":
        return value == "required" or isinstance(value, dict)
    return key in _GRAMMARS and bool(value)
