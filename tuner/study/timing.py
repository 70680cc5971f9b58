"""The record of one replayed request."""

from typing import Literal

from msgspec import Struct

Outcome = Literal["completed", "too_long", "refused", "error", "timeout"]


class Timing(Struct, gc=False, array_like=True):
    """One request. Times are seconds from the start of its load."""

    position: int
    """Its place in the load, the same under every config."""
    line: int
    """Its line in the trace."""
    outcome: Outcome
    due_s: float
    sent_s: float | None
    """None when the deadline came first."""
    start_s: float
    """Where its latencies count from: `due_s` in an open loop, `sent_s` in a closed one."""
    end_s: float
    first_token_s: float | None = None
    last_token_s: float | None = None
    prompt_tokens: int | None = None
    output_tokens: int = 0
    tpot_s: float | None = None
    gaps: bytes = b""
    """For each chunk after the first, its gap in seconds and its tokens, as little-endian float32 pairs."""
    counted: Literal["chunks", "total", "none"] = "chunks"
    """Whether the server counted tokens in every chunk, only at the end, or not at all."""
    drafts: int | None = None
    draft_tokens: int | None = None
    accepted_tokens: int | None = None
    error: str | None = None
