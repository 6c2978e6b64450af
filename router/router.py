"""Puts a router together and serves it. `kvrelay serve` and `kvrelay-router` both use this."""

import asyncio
import contextlib
import logging
import math
import socket
from functools import partial
from typing import Any

import psutil
import uvicorn
from starlette.types import ASGIApp

from kvrelay.common.config.exposure import has_api_key
from kvrelay.common.config.settings import RouterPlan
from kvrelay.common.errors import UnavailableError
from kvrelay.common.model.source import ModelSource
from kvrelay.common.net.addresses import join_address
from kvrelay.common.net.http import EmbeddedHttpServer
from kvrelay.router.api.admin import AdminRoutes
from kvrelay.router.api.agent_routes import agent_routes
from kvrelay.router.api.app import build_app, cluster_routes, monitoring_routes
from kvrelay.router.api.body_reader import BodyReader
from kvrelay.router.api.browser_guard import BrowserGuard
from kvrelay.router.api.completions import CompletionHandler
from kvrelay.router.api.controller_routes import ControllerRoutes
from kvrelay.router.api.key_guard import KeyGuard
from kvrelay.router.api.metrics_route import metrics_route
from kvrelay.router.api.models import model_routes
from kvrelay.router.api.tokenize import tokenize_routes
from kvrelay.router.dispatch.dispatcher import Dispatcher
from kvrelay.router.dispatch.worker_selector import WorkerSelector
from kvrelay.router.observability.cluster_metrics import ClusterCollector
from kvrelay.router.observability.cluster_report import ClusterReport
from kvrelay.router.observability.telemetry import Telemetry
from kvrelay.router.observability.wanted_workers import WantedWorkers
from kvrelay.router.process import drop_stalled_readers, prepare_process
from kvrelay.router.request.parser import RequestParser
from kvrelay.router.request.prompt.tokenizer import Tokenizer
from kvrelay.router.server_only_model import RouterModel
from kvrelay.router.status_page.routes import status_page_routes
from kvrelay.router.teams.admission import Admission
from kvrelay.router.teams.directory import TeamDirectory
from kvrelay.router.workers.discovery import WorkerDiscovery
from kvrelay.router.workers.http.expected_model import ExpectedModel
from kvrelay.router.workers.http.key import ServerKey
from kvrelay.router.workers.http.settings import ServerSettings
from kvrelay.router.workers.registry import WorkerRegistry
from kvrelay.storage.model_fingerprint import model_fingerprint

logger = logging.getLogger(__name__)

_SHUTDOWN_GRACE_S = 2  # Time after the drain to send errors to the clients that are left.


class Router:
    """One router: its HTTP server, its workers and everything between them."""

    def __init__(self, source: RouterModel, plan: RouterPlan, first_number: int = 0) -> None:
        """The ids that the router gives to workers count from `first_number`."""
        self.settings = settings = plan.router
        self.model_name = name = settings.served_model_name or source.name
        self._drain_timeout_s = plan.http.drain_timeout_s
        self._shutting_down = asyncio.Event()
        self._teams = teams = TeamDirectory(plan)
        parser = RequestParser(
            source,
            chat_template_file=settings.chat_template,
            tool_call_parser=settings.tool_call_parser,
            reasoning_parser=settings.reasoning_parser,
            targets=plan.targets,
        )
        fingerprint, vocabulary_digest = f"{source.name}, which only servers can run", ""
        if isinstance(source, ModelSource):
            fingerprint = model_fingerprint(source.config)
            vocabulary_digest = source.vocabulary_digest
        self.registry = registry = WorkerRegistry(
            fingerprint,
            settings.hang_timeout_s,
            self._drain_timeout_s,
            plan.access.cluster_secret,
            first_number,
            vocabulary_digest,
            _server_settings(source, parser.tokenizer, plan),
        )
        self.discovery = WorkerDiscovery(registry)
        selector = WorkerSelector(registry, settings)
        dispatcher = Dispatcher(registry, selector)
        self._counters = dispatcher.counters
        admission = Admission(settings.max_concurrent_requests, dispatcher.counters)
        self.cluster_report = report = ClusterReport(name, registry, plan.targets, self._describe)
        self.wanted_workers = WantedWorkers(registry)
        collectors = ClusterCollector(name, registry, dispatcher.counters), self.wanted_workers
        self._telemetry = telemetry = Telemetry(name, settings, collectors, report.recent_requests)
        body_reader = BodyReader()
        completions = CompletionHandler(
            name, body_reader, parser, admission, dispatcher, telemetry, self._shutting_down
        )
        self.admin = AdminRoutes(
            registry, self.discovery, selector, body_reader, parser, teams, settings.admin_key
        )
        self.controller_routes = controller = ControllerRoutes()
        report.add_section("rollout", lambda: controller.describe()["rollout"])
        report.add_section("autoscale", lambda: controller.describe()["autoscale"])
        admin_routes = self.admin.routes()  # Routes that are included here get the admin check.
        admin_routes.include_router(controller.routes())
        route_groups = [
            completions.routes(),
            agent_routes(name, completions, body_reader, parser.encoder, admission),
            tokenize_routes(name, body_reader, parser.encoder, admission),
            model_routes(name, source.context_length),
            metrics_route(telemetry, teams),
            cluster_routes(report),
            monitoring_routes(registry, has_api_key=has_api_key(settings)),
            status_page_routes(),
            admin_routes,
        ]
        app = KeyGuard(build_app(route_groups), plan, teams)
        self._server = _http_server(BrowserGuard(app, plan), plan)

    async def serve(self, listener: socket.socket) -> None:
        """Serve until `stop` is called and the drain has ended."""
        prepare_process(self.settings.max_concurrent_requests)
        drop_stalled_readers(listener)
        scheme = "https" if self.settings.ssl_certfile else "http"
        url = f"{scheme}://{join_address(*listener.getsockname()[:2])}"
        logger.info("listening on %s", url)
        watchers = (
            self.registry,
            self.discovery,
            self._teams,
            self.cluster_report,
            self.wanted_workers,
        )
        background = [*(each.watch() for each in watchers), self._log_when_ready(url)]
        tasks = [asyncio.create_task(each) for each in background]
        try:
            await self._server.serve([listener])
        finally:
            for task in tasks:
                task.cancel()
            await self.registry.close()
            self._telemetry.close()

    def stop(self) -> None:
        """Take no more requests, and give running ones --drain-timeout. A second call ends them."""
        delay_s = 0 if self._server.should_exit else self._drain_timeout_s
        asyncio.get_running_loop().call_later(delay_s, self._shutting_down.set)
        self._server.should_exit = True

    def _describe(self) -> dict[str, Any]:
        """The "router" entry of `GET /cluster`."""
        return {
            "policy": self.settings.policy,
            "hang_timeout_s": self.settings.hang_timeout_s,
            "requests": self._counters.in_flight,
            "rss_bytes": psutil.Process().memory_info().rss,
            "totals": self._counters.totals(),
            "stages": self._telemetry.describe_stages(),
        }

    async def _log_when_ready(self, url: str) -> None:
        await self.registry.all_joined.wait()
        with contextlib.suppress(UnavailableError):  # The registry has logged the cause.
            self.registry.check_ready()
            logger.info("ready: %s is served at %s/v1", self.model_name, url)


def _server_settings(source: RouterModel, tokenizer: Tokenizer, plan: RouterPlan) -> ServerSettings:
    model = ExpectedModel(
        source.name,
        source.context_length,
        source.config.vocab_size,
        tokenizer.eos_token_ids,
        tokenizer.decode_all,
        partial(tokenizer.vocabulary.require, "model"),
    )
    key = ServerKey(plan.router.worker_api_key, plan.router.worker_api_key_file)
    has_teams = plan.router.api_keys_file is not None
    return ServerSettings(model, plan.http.drain_timeout_s, key.read, has_teams)


def _http_server(app: ASGIApp, plan: RouterPlan) -> EmbeddedHttpServer:
    config = uvicorn.Config(
        app,
        ssl_certfile=plan.router.ssl_certfile,
        ssl_keyfile=plan.router.ssl_keyfile,
        proxy_headers=False,  # The admin routes must see the socket's real peer.
        log_level="warning",
        access_log=False,
        lifespan="off",
        ws="none",
        timeout_keep_alive=75,  # Longer than clients' timeouts, so that the client closes first.
        timeout_graceful_shutdown=math.ceil(plan.http.drain_timeout_s) + _SHUTDOWN_GRACE_S,
    )
    return EmbeddedHttpServer(config)
