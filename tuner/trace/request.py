"""A recorded request, and the plan by which a load sends some of them."""

from msgspec import Struct

from tuner.trace.spool import Span

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
ROUTES = (None, RESPONSES, MESSAGES)
"""The values of a request's `route`. A trace's columns hold the position of one."""


class Request(Struct, frozen=True, gc=False, array_like=True):
    """A recorded request. Its text is in a spool."""

    line: int
    """Its line in the trace. No two requests share one: where a line holds several, they are numbered on."""
    body: Span
    chat: bool
    """Whether it goes through the chat template, as all but a completion does."""
    time: float | None = None
    """Seconds from the trace's first request."""
    session: str | None = None
    temperature: float | None = None
    tags: tuple[tuple[str, str], ...] = ()
    answer: Span | None = None
    """The recorded answer's UTF-8 text, in the same spool as the bodies."""
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    """Both counts are as the trace states them."""
    route: str | None = None
    """The API that its body is written for. None for chat and completions, which the body tells apart."""
    structured: bool = False
    """Whether it is decoded under a grammar."""
    duration_s: float | None = None
    """How long the recorded answer took."""
    tool_s: float = 0.0
    """If it carries a tool's result: the recorded time from the end of its session's previous answer to its arrival."""
    message: Span | None = None
    """The recorded answer as the JSON of a chat message, if it has reasoning or tool calls."""

    @property
    def path(self) -> str:
        return self.route or ("/v1/chat/completions" if self.chat else "/v1/completions")


class Send(Struct, frozen=True, gc=False, array_like=True):
    """One sending of a request within a load."""

    position: int
    request: Request
    due_s: float = 0.0
    lap: int = 0
    """How often the load has been through the whole trace already. Laps share no prefix cache."""
    tool_s: float = 0.0
    """How long it waits after the answer to the turn before."""
    stratum: int | None = None
    """Equal for requests of which the load was given a fixed share."""

    @property
    def conversation(self) -> tuple[str, int] | int:
        """Sends with the same value go one after the other."""
        return self.position if self.request.session is None else (self.request.session, self.lap)


class LoadPlan(Struct, frozen=True):
    """The requests of one load, and when to send them."""

    sends: list[Send]
    concurrency: int | None = None
    """None for an open loop, which sends each request when it is due."""
    send_for_s: float | None = None
    """A closed loop starts no request after this; the rest are not part of the load."""
    deadline_s: float | None = None
    """Requests that are not finished by then are timeouts."""
    timeout_s: float | None = None
    """A request that is not finished this long after its own start is a timeout."""
