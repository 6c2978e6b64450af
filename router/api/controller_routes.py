"""The admin routes of rollouts, which a router passes on to the controller of `kvrelay serve`."""

from dataclasses import dataclass
from typing import Protocol

from fastapi import APIRouter, Request
from pydantic import ConfigDict, Field

from kvrelay.common.errors import InvalidRequestError
from kvrelay.router.api.body_reader import read_body
from kvrelay.router.api.replies import Json
from kvrelay.router.request.body.bodies import JsonBody

DEFAULT_STREAM_TIMEOUT_S = 3600
MAX_STREAM_TIMEOUT_S = 86400
_NAME = r"^[^\x00-\x1f\x7f]+$"


class RolloutBody(JsonBody):
    """The body of `POST /rollout`. With no model and no revision, the model is opened anew."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    model: str | None = Field(None, max_length=4096, pattern=_NAME)
    revision: str | None = Field(None, max_length=256, pattern=_NAME)
    surge: bool = True  # Start a new worker before an old one stops, where there is room.
    # How long an old worker may take to finish its streams.
    stream_timeout_s: float = Field(DEFAULT_STREAM_TIMEOUT_S, ge=0, le=MAX_STREAM_TIMEOUT_S)


class Controller(Protocol):
    """What a router asks of the controller, which may run in another process."""

    async def start_rollout(self, request: RolloutBody) -> Json:
        """Start a rollout, and return its description. The rollout goes on without the caller."""

    async def cancel_rollout(self) -> Json:
        """Make the running rollout go back to the old model, and return its description."""

    def describe(self) -> Json:
        """The entries "rollout" and "autoscale" of `GET /cluster`."""


@dataclass
class ControllerRoutes:
    """The routes under `/rollout`. Include them in the admin routes, which check the caller."""

    controller: Controller | None = None  # Only `kvrelay serve` has one.

    def routes(self) -> APIRouter:
        routes = APIRouter()
        routes.post("/rollout", status_code=202)(self._start_rollout)
        routes.get("/rollout")(self._describe_rollout)
        routes.delete("/rollout")(self._cancel_rollout)
        return routes

    def describe(self) -> Json:
        """The controller's entries of `GET /cluster`, which are null without a controller."""
        if self.controller is None:
            return {"rollout": None, "autoscale": None}
        return self.controller.describe()

    async def _start_rollout(self, request: Request) -> Json:
        body = RolloutBody.parse(await read_body(request) or b"{}")
        return {"rollout": await self._require_controller().start_rollout(body)}

    async def _describe_rollout(self) -> Json:
        return {"rollout": self._require_controller().describe()["rollout"]}

    async def _cancel_rollout(self) -> Json:
        return {"rollout": await self._require_controller().cancel_rollout()}

    def _require_controller(self) -> Controller:
        if not self.controller:
            raise InvalidRequestError(
                "only `kvrelay serve` replaces workers, and this router is a kvrelay-router. "
                "Start the new workers yourself, then drain the old ones; or use `helm upgrade`."
            )
        return self.controller
