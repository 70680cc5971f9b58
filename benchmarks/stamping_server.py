"""A server that writes the time into each chunk: `stamping_server STEP_S staggered|lockstep bare|asgi --port N`.

`bare` costs as little as possible. `asgi` runs under uvicorn, with the capture middleware if it is configured. It
stamps a chunk with the time that it was due, since a middleware that held up the event loop would delay the stamp too.
"""

import asyncio
import json
import math
import os
import sys
import time

import uvicorn
import uvloop

from tuner.capture import Middleware

STEP_S, MODE, KIND, PORT = float(sys.argv[1]), sys.argv[2], sys.argv[3], int(sys.argv[5])
EVENT = (
    b'data: {"id":"chatcmpl-0123456789abcdef","object":"chat.completion.chunk","stamp":%d,"model":"stamping","choices":'
    b'[{"index":0,"delta":{"content":" word"},"logprobs":null,"finish_reason":%s,"token_ids":null}]}\n\n'
)


def event(stamp_s, last):
    return EVENT % (stamp_s * 1e9, b'"length"' if last else b"null") + b"data: [DONE]\n\n" * last


def first_step(loop):
    return (math.ceil(loop.time() / STEP_S) + 1) * STEP_S if MODE == "lockstep" else loop.time() + STEP_S


class Connection(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport, self.loop = transport, asyncio.get_running_loop()

    def data_received(self, data):
        """The benchmark's requests are small enough to come in one piece."""
        if data.startswith(b"GET"):
            self.transport.write(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok")
            return
        tokens, due = json.loads(data.partition(b"\r\n\r\n")[2])["max_tokens"], first_step(self.loop)
        self.transport.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
        self.loop.call_at(due, self.send, due, tokens)

    def send(self, due, left):
        data = event(time.monotonic(), left == 1)
        self.transport.write(b"%x\r\n%s\r\n" % (len(data), data) + b"0\r\n\r\n" * (left == 1))
        if left > 1:
            self.loop.call_at(due + STEP_S, self.send, due + STEP_S, left - 1)


async def bare():
    server = await asyncio.get_running_loop().create_server(Connection, "127.0.0.1", PORT, backlog=4096)
    await server.serve_forever()


async def app(scope, receive, send):
    if scope["type"] == "lifespan":
        for stage in ("startup", "shutdown"):
            await receive()
            await send({"type": f"lifespan.{stage}.complete"})
        return
    loop, body = asyncio.get_running_loop(), (await receive())["body"]
    tokens, due = json.loads(body)["max_tokens"] if body else 1, first_step(loop)
    await send({"type": "http.response.start", "status": 200, "headers": []})
    for number in range(tokens):
        await asyncio.sleep(due + number * STEP_S - loop.time())
        last = number == tokens - 1
        await send({"type": "http.response.body", "body": event(due + number * STEP_S, last), "more_body": not last})


if __name__ == "__main__":
    if KIND == "bare":
        uvloop.run(bare())
    else:
        served = Middleware(app) if "SPECTUNE_CAPTURE_OUT" in os.environ else app
        uvicorn.run(served, host="127.0.0.1", port=PORT, access_log=False, timeout_keep_alive=60)
