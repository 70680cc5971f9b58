"""The HTTP server."""

import asyncio
import os
import signal
import socket
import time

from aiohttp import web
from aiohttp.typedefs import Handler

from tuner.sim import VERSION
from tuner.sim.calls import ApiError, tokenize
from tuner.sim.completions import Completions
from tuner.sim.core import Core
from tuner.sim.deployment import Deployment
from tuner.sim.engine import Engine
from tuner.sim.faults import Faults
from tuner.sim.logs import log
from tuner.sim.metrics import Metrics
from tuner.sim.scheduler import Scheduler

_MAX_BODY_BYTES = 256 * 2**20
_WATCH_S = 0.5


class Server:
    def __init__(self, deployment: Deployment, faults: Faults, core: Core) -> None:
        self._deployment = deployment
        self._faults = faults
        self._core = core
        self._metrics = Metrics(deployment)
        self._engine = Engine(Scheduler(deployment, self._metrics))
        self._keys = deployment.flags.api_key or os.environ.get("VLLM_API_KEY", "").split()

    async def serve(self, listener: socket.socket) -> None:
        """Answer until a signal comes or the core dies."""
        engine = asyncio.create_task(self._engine.run())
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGINT, engine.cancel)
        if "ignore_sigterm" not in self._faults:
            loop.add_signal_handler(signal.SIGTERM, engine.cancel)
        # Running requests are aborted at shutdown; aiohttp reads a timeout of 0 as no limit.
        runner = web.AppRunner(self._application(), access_log=None, handler_cancellation=True, shutdown_timeout=0.01)
        await runner.setup()
        try:
            await web.SockSite(runner, listener, backlog=2048).start()
            log("INFO", f"Starting vLLM server on http://{self._deployment.flags.host}:{listener.getsockname()[1]}")
            print("INFO:     Application startup complete.", flush=True)
            while self._core.alive and not engine.done():
                await asyncio.wait([engine], timeout=_WATCH_S)
            if engine.done() and not engine.cancelled():
                engine.result()
            log("INFO", "[shutdown] API server: shutdown triggered")
        finally:
            await runner.cleanup()

    def _application(self) -> web.Application:
        completions = Completions(self._deployment, self._engine, self._faults, self._core.stop)
        application = web.Application(middlewares=[self._guard], client_max_size=_MAX_BODY_BYTES)
        application.add_routes(
            [
                web.get("/health", self._health),
                web.get("/version", self._version),
                web.get("/metrics", self._scrape),
                web.get("/v1/models", self._models),
                web.post("/tokenize", self._tokenize),
                web.post("/v1/chat/completions", completions.handle),
                web.post("/v1/completions", completions.handle),
            ]
        )
        return application

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        scheme, _, key = request.headers.get("Authorization", "").partition(" ")
        if self._keys and request.path.startswith("/v1") and not (scheme.lower() == "bearer" and key in self._keys):
            return web.json_response({"error": "Unauthorized"}, status=401)
        try:
            return await handler(request)
        except ApiError as error:
            return web.json_response(error.body, status=error.status)
        except web.HTTPNotFound:
            return web.json_response({"detail": "Not Found"}, status=404)

    async def _health(self, _: web.Request) -> web.Response:
        return web.Response(status=200 if self._core.alive else 503)

    async def _version(self, _: web.Request) -> web.Response:
        if "no_version" in self._faults:
            raise web.HTTPNotFound
        return web.json_response({"version": VERSION})

    async def _tokenize(self, request: web.Request) -> web.Response:
        if "no_tokenize" in self._faults:
            raise web.HTTPNotFound
        tokens = tokenize(await request.json())
        return web.json_response(
            {"count": len(tokens), "max_model_len": self._deployment.max_model_len, "tokens": tokens}
        )

    async def _scrape(self, _: web.Request) -> web.Response:
        if "no_metrics" in self._faults:
            raise web.HTTPNotFound
        scheduler = self._engine.scheduler
        gauges = {
            "num_requests_running": len(scheduler.running),
            "num_requests_waiting": len(scheduler.waiting),
            "kv_cache_usage_perc": scheduler.kv_usage,
        }
        return web.Response(text="" if self._deployment.flags.disable_log_stats else self._metrics.render(gauges))

    async def _models(self, _: web.Request) -> web.Response:
        flags = self._deployment.flags
        card = {"object": "model", "created": int(time.time()), "owned_by": "vllm", "permission": []}
        base = {"root": flags.model, "parent": None, "max_model_len": self._deployment.max_model_len}
        adapter = {"parent": flags.names[0], "max_model_len": None}
        cards = [{"id": name, **card, **base} for name in flags.names]
        cards += [{"id": name, **card, "root": path, **adapter} for name, path in flags.lora_modules]
        return web.json_response({"object": "list", "data": cards})
