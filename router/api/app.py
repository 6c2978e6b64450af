"""Builds the FastAPI app, and holds the routes for monitoring: the probes and /cluster."""

from collections.abc import Iterable
from typing import Any

import msgspec
from fastapi import APIRouter, FastAPI, Request, Response
from starlette.exceptions import HTTPException

from kvrelay.common.errors import KvrelayError, UnavailableError
from kvrelay.router.api.errors import HttpError, error_response
from kvrelay.router.observability.cluster_report import ClusterReport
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


def monitoring_routes(registry: WorkerRegistry, *, has_api_key: bool) -> APIRouter:
    """Build the routes /health and /ready.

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

    return routes


def cluster_routes(report: ClusterReport) -> APIRouter:
    """Build the routes /cluster and /cluster/summary."""
    routes = APIRouter()

    @routes.api_route("/cluster", methods=["GET", "HEAD"])
    async def cluster() -> Response:
        return _live_json(await report.describe())

    @routes.api_route("/cluster/summary", methods=["GET", "HEAD"])
    async def summary() -> Response:
        return _live_json(report.summarize())

    return routes


def _live_json(content: object) -> Response:
    """Encode with msgspec, because FastAPI's encoder takes milliseconds for a large cluster."""
    headers = {"cache-control": "no-store"}
    return Response(msgspec.json.encode(content), headers=headers, media_type="application/json")
