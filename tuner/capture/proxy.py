"""Listen, relay until a signal comes, and let the requests under way finish."""

import asyncio
import gc
import resource
import signal
import socket
import time
from contextlib import suppress

import uvloop

from tuner.capture.recorder import Recorder
from tuner.capture.relay import Relay, cause
from tuner.capture.upstream import Upstream
from tuner.errors import InputError

_BACKLOG = 4096
_THIS_MACHINE = ("localhost", "127.0.0.1", "0.0.0.0", "::1", "::")
# A launcher such as `uv run` passes on a signal that its whole process group has had already.
_SAME_SIGNAL_S = 0.2


def listen(host: str, port: int, upstream: Upstream) -> socket.socket:
    if port == upstream.port and (host == upstream.host or {host, upstream.host} <= set(_THIS_MACHINE)):
        raise InputError(f"--port: {port} is the upstream's own, so the proxy would call itself; choose another")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except (OSError, TypeError, UnicodeError) as error:
        reason = cause(error) if isinstance(error, OSError) else "not a host name"
        raise InputError(f"--host, --port: cannot listen on {host}:{port} ({reason}); choose another") from None
    # Accepted connections inherit this. Without it, one whose client vanished would stay for ever.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    return listener


def serve(listener: socket.socket, upstream: Upstream, recorder: Recorder, drain_s: float) -> None:
    # Each stream takes two descriptors, and the usual limit is 1,024.
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    # A full collection would walk every imported module while the streams wait.
    gc.freeze()
    uvloop.run(_serve(listener, upstream, recorder, drain_s))


async def _serve(listener: socket.socket, upstream: Upstream, recorder: Recorder, drain_s: float) -> None:
    loop = asyncio.get_running_loop()
    relays: set[Relay] = set()
    signalled = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            loop.add_signal_handler(number, signalled.set)
    host, port = listener.getsockname()[:2]
    server = await loop.create_server(lambda: Relay(upstream, recorder, relays), sock=listener, backlog=_BACKLOG)
    address = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    recorder.note(f"Passing {address} on to {upstream.url} and recording to {recorder.settings.out}. Ctrl-C stops.")
    await signalled.wait()

    server.close()
    for relay in list(relays):
        relay.finish()
    if busy := sum(not relay.conversation.idle for relay in relays):
        recorder.note(f"Waiting up to {drain_s:g} s for the requests under way ({busy}). Ctrl-C again cuts them off.")
    started = time.monotonic()
    while relays and (waited_s := time.monotonic() - started) < drain_s:
        if waited_s < _SAME_SIGNAL_S:
            signalled.clear()
        elif signalled.is_set():
            break
        await asyncio.sleep(0.02)
    for relay in list(relays):
        relay.cut()
