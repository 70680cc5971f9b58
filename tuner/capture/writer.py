"""The process that turns exchanges into rows and writes them. It ends when its input does."""

import os
import pickle
import signal
import sys
import time
from contextlib import suppress

from tuner.capture.exchange import Exchange, Skipped
from tuner.capture.rows import Rows, encode
from tuner.capture.trace_file import TraceFile

# Far above what the built-in masks need. This is CPU time, so a busy machine does not use it up.
_ROW_CPU_S, _CPU_S_PER_MIB = 1.0, 3.0
_PAUSE_S = 0.002


def main(descriptor: int) -> None:
    # A service manager signals every process at once, while the server is still finishing its streams.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGVTALRM, _out_of_time)
    # Waking up must not take the core from the server.
    with suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    with suppress(EOFError, pickle.UnpicklingError):
        settings, secret = pickle.load(sys.stdin.buffer)
        rows, trace = Rows(settings, secret), TraceFile(descriptor, settings.requests)
        _reply(trace.rows)
        fault = None
        while True:
            exchange = _next_exchange()
            try:
                outcome = "stopped" if fault else _write(exchange, rows, trace)
            except Skipped as skipped:
                outcome = skipped.args[0]
            except OSError as error:
                outcome, fault = "stopped", f"cannot write to {settings.out} ({error.strerror})"
            except Exception:
                # Any client can send anything, and must not end the recording with it.
                outcome = "not_a_request"
            _reply((outcome, trace.rows, fault))


def _next_exchange() -> Exchange:
    waiting_since = time.monotonic()
    exchange: Exchange = pickle.load(sys.stdin.buffer)
    # A client often asks again the moment that its answer ends. Unless rows are piling up, leave it the core.
    if time.monotonic() - waiting_since > _PAUSE_S:
        time.sleep(_PAUSE_S)
    return exchange


def _write(exchange: Exchange, rows: Rows, trace: TraceFile) -> str:
    mib = (len(exchange.request) + len(exchange.response)) / 2**20
    signal.setitimer(signal.ITIMER_VIRTUAL, _ROW_CPU_S + _CPU_S_PER_MIB * mib)
    try:
        row = rows.build(exchange)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    if not trace.append(encode(row)):
        return "stopped"
    return "failed" if "error" in row.get("response", ()) else "answered"


def _out_of_time(*_: object) -> None:
    raise Skipped("slow_mask")


def _reply(message: object) -> None:
    # If the server has been killed, what it sent is still worth writing.
    with suppress(OSError):
        os.write(1, pickle.dumps(message))
