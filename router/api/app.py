"""The router's HTTP routes."""

import time
from collections.abc import Callable

from fastapi import APIRouter, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from kvrelay.common.errors import KvrelayError, UnavailableError
from kvrelay.router.api.completions import CompletionHandler
from kvrelay.router.api.openapi import describe_api
from kvrelay.router.api.replies import HttpError, Json, error_response
from kvrelay.router.observability.worker_report import describe_worker
from kvrelay.router.request.bodies import ChatBody, CompletionBody
from kvrelay.router.workers.registry import WorkerRegistry


def build_app(
    completions: CompletionHandler,
    registry: WorkerRegistry,
    context_length: int,
    admin: APIRouter,
    describe_router: Callable[[], Json],
    render_metrics: Callable[[], bytes],
    is_private: bool,
) -> FastAPI:
    """If it `is_private`, the routes that need no key tell nothing of the cluster."""
    app = FastAPI(title="kvrelay", openapi_url=None)
    app.include_router(admin)
    model = {
        "id": completions.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "kvrelay",
        "max_model_len": context_length,
    }

    @app.exception_handler(KvrelayError)
    async def refuse(request: Request, error: KvrelayError) -> Response:
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        message = f"{request.method} {request.url.path}: {error.detail}"
        return error_response(HttpError(error.status_code, message), dict(error.headers or {}))

    @app.post("/v1/completions")
    async def complete(request: Request) -> Response:
        return await completions.handle(request, CompletionBody)

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await completions.handle(request, ChatBody)

    @app.get("/v1/models")
    async def list_models() -> Json:
        return {"object": "list", "data": [model]}

    @app.get("/v1/models/{name:path}")
    async def get_model(name: str) -> Json:
        completions.check_model(name)
        return model

    @app.get("/v1/openapi.json")
    async def openapi() -> Response:
        return Response(describe_api(completions.name), media_type="application/json")

    @app.get("/health")
    async def health() -> Json:
        return {"status": "ok"}

    @app.get("/ready")
    async def ready() -> Json:
        try:
            registry.check_ready()
        except UnavailableError as error:
            raise (UnavailableError("not ready; see /cluster") if is_private else error) from None
        return {"status": "ready"}

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(render_metrics(), media_type=CONTENT_TYPE_LATEST)

    @app.get("/cluster")
    async def cluster() -> Json:
        await registry.refresh()
        return {
            "workers": list(map(describe_worker, registry.workers)),
            "router": describe_router(),
        }

    return app
