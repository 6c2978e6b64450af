"""A worker's HTTP server, for Kubernetes and Prometheus: `/health`, `/ready` and `/metrics`."""

import asyncio
import logging
import socket
from collections.abc import Callable, Iterator

import uvicorn
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from prometheus_client.core import Metric
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from kvrelay.common.config.settings import WorkerPlan
from kvrelay.common.net.addresses import host_without_port, is_loopback, join_address
from kvrelay.common.net.hosts_and_origins import is_own_host
from kvrelay.common.net.http import EmbeddedHttpServer, has_bearer_key
from kvrelay.proto.worker_pb2 import State
from kvrelay.worker.calls import OpenCalls
from kvrelay.worker.metrics import gateway_metrics, with_model_name, worker_metrics
from kvrelay.worker.state_message import state_from_message

logger = logging.getLogger(__name__)

# `/health` fails once the loop has been stuck this long, so that Kubernetes restarts the worker.
# Routers need no such help: they stop using a stuck worker within seconds.
_UNHEALTHY_AFTER_S = 60


def refuse_foreign_hosts(app: ASGIApp, names: list[str]) -> ASGIApp:
    """Guards `app` against DNS rebinding: on loopback, the `Host` header must be one of `names`.

    Otherwise a web page could point its own DNS name at 127.0.0.1, and read the metrics.
    """

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        host = Headers(scope=scope).get("host")
        if host and is_loopback(scope["server"][0]) and not is_own_host(host, names):
            message = "on loopback, a worker with no --metrics-key answers only to its own names"
            await PlainTextResponse(message, 403)(scope, receive, send)
        else:
            await app(scope, receive, send)

    return guarded


class ProbeServer:
    """Serves `--metrics-port`. It is also the Prometheus collector of the worker's metrics."""

    def __init__(
        self, plan: WorkerPlan, address: str, state: Callable[[], State], calls: OpenCalls
    ) -> None:
        self._calls = calls
        self._plan = plan
        self._address = address
        self._state = state
        self._registry = CollectorRegistry()
        self._registry.register(self)
        routes = {"/health": self._health, "/ready": self._ready, "/metrics": self._metrics}
        app: ASGIApp = Starlette(routes=[Route(path, answer) for path, answer in routes.items()])
        if not plan.access.metrics_key:  # With a key, DNS rebinding gains a web page nothing.
            app = refuse_foreign_hosts(
                app, [host_without_port(plan.listen.host), host_without_port(address)]
            )
        self._server = EmbeddedHttpServer(
            uvicorn.Config(app, log_level="error", lifespan="off", ws="none", limit_concurrency=256)
        )

    def start(self, listener: socket.socket) -> None:
        logger.info(
            "probes and metrics are at http://%s", join_address(*listener.getsockname()[:2])
        )
        self._serving = asyncio.create_task(self._server.serve([listener]))

    async def stop(self) -> None:
        self._server.should_exit = self._server.force_exit = True
        await self._serving

    def collect(self) -> Iterator[Metric]:
        state = state_from_message(self._state())
        yield from with_model_name(self._plan.model.model, worker_metrics([(self._address, state)]))
        yield from gateway_metrics(self._plan.model.model, [state], state.waiting, state.running)

    async def _health(self, request: Request) -> Response:
        stuck = self._state().overdue_s > _UNHEALTHY_AFTER_S
        return PlainTextResponse("stuck", 503) if stuck else PlainTextResponse("ok")

    async def _ready(self, request: Request) -> Response:
        """Fails while the worker is stuck or shutting down.

        A worker that an operator has drained stays ready. Otherwise routers would no longer
        discover the worker, and could not undo the drain.
        """
        if self._calls.shutting_down:
            return PlainTextResponse("leaving", 503)
        return await self._health(request)

    async def _metrics(self, request: Request) -> Response:
        access = self._plan.access
        needs_key = access.metrics_key or access.secret_is_given
        authorization = request.headers.get("authorization", "").encode("latin-1")
        if needs_key and not has_bearer_key(authorization, [access.metrics_key]):
            return PlainTextResponse("this route needs the worker's --metrics-key", 401)
        return Response(generate_latest(self._registry), media_type=CONTENT_TYPE_LATEST)
