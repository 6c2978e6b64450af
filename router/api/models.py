"""The routes that describe what is served: /v1/models and /v1/openapi.json."""

import time
from typing import Any

from fastapi import APIRouter, Response

from kvrelay.router.api.errors import HttpError
from kvrelay.router.api.openapi import describe_api


def model_routes(model_name: str, context_length: int) -> APIRouter:
    routes = APIRouter()
    model = {
        "id": model_name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "kvrelay",
        "max_model_len": context_length,
    }

    @routes.api_route("/v1/models", methods=["GET", "HEAD"])
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": [model]}

    @routes.get("/v1/models/{name:path}")
    async def get_model(name: str) -> dict[str, Any]:
        check_model_name(name, model_name)
        return model

    @routes.get("/v1/openapi.json")
    async def openapi() -> Response:
        return Response(describe_api(model_name), media_type="application/json")

    return routes


def check_model_name(requested: str, served: str) -> None:
    if requested != served:
        message = f"the model {requested!r:.200} does not exist. This cluster serves {served!r}."
        raise HttpError(404, message, "model_not_found")
