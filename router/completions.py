"""Takes in one completion or chat request."""

import asyncio
import re
import uuid

from fastapi import Request
from fastapi.responses import Response

from kvrelay.common.errors import KvrelayError
from kvrelay.common.model_config import ModelSource
from kvrelay.router.answer import Answer
from kvrelay.router.choices import Choices
from kvrelay.router.dispatch import Dispatcher
from kvrelay.router.generation import AnyBody, OrderMaker
from kvrelay.router.intake import Intake
from kvrelay.router.journey import Journey
from kvrelay.router.order import Order
from kvrelay.router.replies import HttpError, Reply, error_response, status_of
from kvrelay.router.schema_checks import SchemaChecks
from kvrelay.router.telemetry import Telemetry

_REQUEST_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)


class Completions:
    def __init__(
        self, name: str, source: ModelSource, dispatcher: Dispatcher, telemetry: Telemetry
    ) -> None:
        self.name = name
        self.closing = asyncio.Event()  # Ends the requests in hand with an error.
        self.intake = Intake()
        self.orders = OrderMaker(source)
        self._schemas = SchemaChecks()
        self._dispatcher = dispatcher
        self._telemetry = telemetry

    def check_model(self, name: str) -> None:
        if name != self.name:
            message = f"the model {name!r:.200} does not exist. This cluster serves {self.name!r}."
            raise HttpError(404, message, "model_not_found")

    async def handle(self, request: Request, kind: type[AnyBody]) -> Response:
        given = request.headers.get("x-request-id", "")
        request_id = given if _REQUEST_ID.fullmatch(given) else uuid.uuid4().hex
        journey = Journey(request_id, request.headers.get("traceparent", ""))
        pagings = self._dispatcher.pagings()

        def prepare(data: bytes) -> Order:
            body = kind.parse(data)
            self.check_model(body.model or self.name)
            order = self.orders.make(request_id, body)
            for group in order.groups:
                for paging in pagings:
                    group.prompt.hashes(paging)  # It keeps them, so routing need not hash.
            return order

        try:
            with self._dispatcher.counted():
                order = await self.intake.take(request, prepare)
                await self._schemas.check(order.schemas)
        except KvrelayError as error:
            self._telemetry.finish(journey, status_of(error), {})
            return error_response(error, {"x-request-id": request_id})
        preferred = request.headers.get("x-kvrelay-prefer", "").split(",")
        choices = Choices(order, self._dispatcher, self._telemetry, journey, preferred)
        reply = Reply(request_id, self.name, order.style, choices.usage)
        return Answer(choices, reply, self.closing, journey, self._telemetry)
