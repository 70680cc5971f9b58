"""A request and its response as raw bytes, and how they travel to the writer process."""

import pickle
from dataclasses import dataclass, field
from typing import IO

MAX_REQUEST_BYTES = 32 * 2**20
MAX_RESPONSE_BYTES = 64 * 2**20

Headers = list[tuple[bytes, bytes]]
"""In order, with the names in lower case."""


@dataclass(slots=True)
class Exchange:
    time: float
    query: bytes
    headers: Headers
    request: bytearray = field(default_factory=bytearray)
    status: int = 0
    response_headers: Headers = field(default_factory=list)
    response: bytearray = field(default_factory=bytearray)
    error: str | None = None
    """Why the response did not reach its end."""
    duration_s: float | None = None


class Skipped(Exception):
    """An exchange that gives no row. The argument is a key of `SKIPPED`."""


SKIPPED = {
    "not_sampled": "it is outside the sample",
    "unauthorized": "the server refused its credentials",
    "other_api": "only chat completions and completions are recorded",
    "not_a_request": "its body is not a whole completion request in JSON",
    "too_large": f"it is over {MAX_REQUEST_BYTES >> 20} MiB, or its answer is over {MAX_RESPONSE_BYTES >> 20} MiB",
    "backlog": "the recording fell behind the traffic",
    "token_ids": "its prompt is token ids, which cannot be masked",
    "slow_mask": "masking took too long; look for nested repeats in the mask patterns",
    "stopped": "the recording stopped before it was written",
}


def header(headers: Headers, name: bytes) -> bytes:
    for key, value in headers:
        if key == name:
            return value
    return b""


def send(pipe: IO[bytes], message: object) -> None:
    # Protocol 5 writes a large body straight from its buffer, and so without holding the GIL.
    pickle.dump(message, pipe, protocol=5)
    pipe.flush()
