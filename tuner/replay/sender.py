"""A process that only sends and times, so that nothing else competes for its interpreter.

Its standard input is a socket to the replay that started it. It ends when that socket closes.
"""

import asyncio
import contextlib
import gc
import resource
import socket

import msgspec
import uvloop

from tuner.replay.client import Client, open_session
from tuner.replay.loops import ClosedLoop, open_loop
from tuner.replay.protocol import HEADER_BYTES, Job, Report, framed

_REPORT_EVERY_S = 0.2


async def _receive(reader: asyncio.StreamReader) -> bytes:
    return await reader.readexactly(int.from_bytes(await reader.readexactly(HEADER_BYTES)))


async def _serve() -> None:
    reader, writer = await asyncio.open_unix_connection(sock=socket.socket(fileno=0))
    job = msgspec.msgpack.decode(await _receive(reader), type=Job)
    report = Report()
    async with open_session(job.target.api_key) as session:
        # A full collection over the imported modules would pause every stream.
        gc.freeze()
        writer.write(framed(report))
        origin = msgspec.msgpack.decode(await _receive(reader), type=float)
        client = Client(session, job, origin, report)
        load = asyncio.create_task(
            ClosedLoop(client, job.plan, report).run() if job.plan.concurrency else open_loop(client, job.plan, report)
        )
        while not report.last:
            await asyncio.wait([load], timeout=_REPORT_EVERY_S)
            if reader.at_eof() or writer.is_closing():
                load.cancel()
                await asyncio.wait([load])
                return
            if load.done():
                load.result()
                report.last = True
            writer.write(framed(report))
            report.timings.clear()
            report.answers.clear()
    writer.close()
    await writer.wait_closed()


if __name__ == "__main__":
    # Each stream needs a descriptor, and the usual soft limit is 1,024.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
        uvloop.run(_serve())
