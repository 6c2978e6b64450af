"""A whole router. `kvrelay serve` and `kvrelay-router` both wrap this."""

import asyncio
import contextlib
import logging
import math
import socket

import psutil
import uvicorn

from kvrelay.common.config.settings import RouterPlan
from kvrelay.common.errors import UnavailableError
from kvrelay.common.model.source import ModelSource
from kvrelay.common.net.addresses import join_address
from kvrelay.common.net.http import EmbeddedHttpServer
from kvrelay.router.api.admin import AdminRoutes
from kvrelay.router.api.app import build_app
from kvrelay.router.api.browser_guard import BrowserGuard
from kvrelay.router.api.completions import CompletionHandler
from kvrelay.router.api.key_guard import KeyGuard
from kvrelay.router.api.replies import Json
from kvrelay.router.dispatch.dispatcher import Dispatcher
from kvrelay.router.dispatch.worker_selector import WorkerSelector
from kvrelay.router.observability.telemetry import Telemetry
from kvrelay.router.process import drop_stalled_readers, prepare_process
from kvrelay.router.workers.discovery import WorkerDiscovery
from kvrelay.router.workers.registry import WorkerRegistry
from kvrelay.storage.model_fingerprint import model_fingerprint

logger = logging.getLogger(__name__)


_LAST_WORDS_S = 2  # After the drain, for telling the clients that are left.


class Router:
    def __init__(self, source: ModelSource, plan: RouterPlan, first_number: int = 0) -> None:
        """`first_number` is that of the first worker that it names itself."""
        self.settings = settings = plan.router
        drain_timeout_s, secret = plan.http.drain_timeout_s, plan.access.cluster_secret
        self.registry = WorkerRegistry(
            model_fingerprint(source.config),
            settings.hang_timeout_s,
            drain_timeout_s,
            secret,
            first_number,
            source.vocabulary_digest,
        )
        self.discovery = WorkerDiscovery(self.registry)
        self.model_name = name = settings.served_model_name or source.name
        routing = WorkerSelector(self.registry, settings)
        self._dispatcher = Dispatcher(self.registry, routing, settings.max_concurrent_requests)
        self._telemetry = Telemetry(name, settings, self.registry, self._dispatcher)
        self._completions = CompletionHandler(name, source, self._dispatcher, self._telemetry)
        self.admin = AdminRoutes(
            self.registry, self.discovery, routing, self._completions, settings.admin_key
        )
        app = build_app(
            self._completions,
            self.registry,
            source.context_length,
            self.admin.routes(),
            self._describe,
            self._telemetry.render,
            is_private=bool(settings.api_key),
        )
        self._drain_timeout_s = drain_timeout_s
        self._server = EmbeddedHttpServer(
            uvicorn.Config(
                BrowserGuard(KeyGuard(app, settings, plan.access.metrics_key), plan),
                ssl_certfile=settings.ssl_certfile,
                ssl_keyfile=settings.ssl_keyfile,
                proxy_headers=False,  # The admin routes go by the socket's own peer.
                log_level="warning",
                access_log=False,
                lifespan="off",
                ws="none",
                timeout_keep_alive=75,  # Longer than clients', so that they close first.
                timeout_graceful_shutdown=math.ceil(drain_timeout_s) + _LAST_WORDS_S,
            )
        )

    async def serve(self, listener: socket.socket) -> None:
        """Until `stop`, and then the drain."""
        prepare_process(self.settings.max_concurrent_requests)
        drop_stalled_readers(listener)
        scheme = "https" if self.settings.ssl_certfile else "http"
        url = f"{scheme}://{join_address(*listener.getsockname()[:2])}"
        logger.info("listening on %s", url)
        jobs = self.registry.watch(), self.discovery.watch(), self._announce(url)
        tasks = [asyncio.create_task(job) for job in jobs]
        try:
            await self._server.serve([listener])
        finally:
            for task in tasks:
                task.cancel()
            await self.registry.close()
            if self._telemetry.tracing:
                self._telemetry.tracing.close()

    def stop(self) -> None:
        """Starts the drain. A second call ends it."""
        delay_s = 0 if self._server.should_exit else self._drain_timeout_s
        asyncio.get_running_loop().call_later(delay_s, self._completions.closing.set)
        self._server.should_exit = True

    def _describe(self) -> Json:
        return {
            "policy": self.settings.policy,
            "hang_timeout_s": self.settings.hang_timeout_s,
            "requests": self._dispatcher.num_requests,
            "rss_bytes": psutil.Process().memory_info().rss,
            "totals": dict(self._dispatcher.totals),
            "stages": self._telemetry.stages(),
        }

    async def _announce(self, url: str) -> None:
        await self.registry.all_joined.wait()
        with contextlib.suppress(UnavailableError):  # The registry has logged why not.
            self.registry.check_ready()
            logger.info("ready: %s is served at %s/v1", self.model_name, url)
