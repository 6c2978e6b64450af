"""Builds the FastAPI app, and holds the routes for monitoring: probes, metrics and /cluster."""

from collections.abc import Callable, Iterable
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from kvrelay.common.errors import KvrelayError, UnavailableError
from kvrelay.router.api.errors import HttpError, error_response
from kvrelay.router.observability.worker_report import describe_worker
from kvrelay.router.workers.registry import WorkerRegistry


def build_app(route_groups: Iterable[APIRouter]) -> FastAPI:
    """An app with these routes, whose errors all have the format of the route's API."""
    app = FastAPI(title="kvrelay", openapi_url=None)
    for routes in route_groups:
        app.include_router(routes)

    @app.exception_handler(KvrelayError)
    async def handle_our_error(request: Request, error: KvrelayError) -> Response:
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def handle_unknown_route(request: Request, error: HTTPException) -> Response:
        message = f"{request.method} {request.url.path}: {error.detail}"
        return error_response(HttpError(error.status_code, message), dict(error.headers or {}))

    return app


def monitoring_routes(
    registry: WorkerRegistry,
    describe_router: Callable[[], dict[str, Any]],
    render_metrics: Callable[[], bytes],
    *,
    has_api_key: bool,
) -> APIRouter:
    """Build the routes /health, /ready, /metrics and /cluster.

    /ready needs no key. So if the router has an API key, /ready hides why the router is not ready.
    """
    routes = APIRouter()

    @routes.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> dict[str, Any]:
        return {"status": "ok"}

    @routes.api_route("/ready", methods=["GET", "HEAD"])
    async def ready() -> dict[str, Any]:
        try:
            registry.check_ready()
        except UnavailableError as error:
            raise (UnavailableError("not ready; see /cluster") if has_api_key else error) from None
        return {"status": "ready"}

    @routes.api_route("/metrics", methods=["GET", "HEAD"])
    async def metrics() -> Response:
        return Response(render_metrics(), media_type=CONTENT_TYPE_LATEST)

    @routes.api_route("/cluster", methods=["GET", "HEAD"])
    async def cluster() -> dict[str, Any]:
        await registry.refresh()
        workers = list(map(describe_worker, registry.workers))
        return {"workers": workers, "router": describe_router()}

    return routes
