"""A Starlette application that adds the middleware as vLLM does."""

import asyncio

from starlette.applications import Starlette
from starlette.responses import StreamingResponse
from starlette.routing import Route, WebSocketRoute

from tests.replay.wire import WHOLE
from tuner.capture import Middleware


async def chat(request):
    body = await request.json()

    async def events():
        yield WHOLE[0]
        try:
            await asyncio.sleep(body.get("pause_s", 0))
        except asyncio.CancelledError:
            print("the request was cancelled", flush=True)
            raise
        if body.get("crash"):
            raise RuntimeError("as asked")
        for event in WHOLE[1:]:
            yield event

    return StreamingResponse(events(), media_type="text/event-stream")


async def echo(websocket):
    await websocket.accept()
    await websocket.send_text(await websocket.receive_text())
    await websocket.close()


app = Starlette(routes=[Route("/v1/chat/completions", chat, methods=["POST"]), WebSocketRoute("/v1/realtime", echo)])
app.add_middleware(Middleware)
