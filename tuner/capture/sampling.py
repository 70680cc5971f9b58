"""Keep a share of the sessions, each one whole."""

import hashlib
import random
import re

from tuner.capture.exchange import Exchange, header
from tuner.capture.settings import Settings

# This runs beside the traffic, so the body is searched and not parsed. Inside a JSON string the quotes are escaped.
_SESSION_FIELD = re.compile(rb'"session_id"\s{0,16}:\s{0,16}(?:"([^"]{1,512})|(\d{1,64}))')
# A server may seed the global generator, and alike in each of its processes.
_DICE = random.Random()


def sampled(exchange: Exchange, settings: Settings) -> bool:
    """The same answer for a session in every process and on every machine."""
    if settings.sample == 1:
        return True
    session = header(exchange.headers, settings.session_header.encode())
    if not session and (found := _SESSION_FIELD.search(exchange.request)):
        session = found[1] or found[2]
    draw = int.from_bytes(hashlib.sha256(session).digest()[:6]) / 2**48 if session else _DICE.random()
    return draw < settings.sample
