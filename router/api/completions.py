"""Takes in one completion or chat request."""

import asyncio
import re
import uuid

from fastapi import Request
from fastapi.responses import Response

from kvrelay.common.errors import KvrelayError
from kvrelay.common.model.source import ModelSource
from kvrelay.router.api.body_reader import BodyReader
from kvrelay.router.api.completion_response import CompletionResponse
from kvrelay.router.api.replies import HttpError, ReplyFormatter, error_response, status_of
from kvrelay.router.dispatch.choice_runner import ChoiceRunner
from kvrelay.router.dispatch.dispatcher import Dispatcher
from kvrelay.router.observability.request_trace import RequestTrace
from kvrelay.router.observability.telemetry import Telemetry
from kvrelay.router.request.parsed import ParsedRequest
from kvrelay.router.request.parser import AnyBody, RequestParser
from kvrelay.router.request.schema_checks import SchemaChecker

_REQUEST_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)


class CompletionHandler:
    def __init__(
        self, name: str, source: ModelSource, dispatcher: Dispatcher, telemetry: Telemetry
    ) -> None:
        self.name = name
        self.closing = asyncio.Event()  # Ends the requests in hand with an error.
        self.intake = BodyReader()
        self.orders = RequestParser(source)
        self._schemas = SchemaChecker()
        self._dispatcher = dispatcher
        self._telemetry = telemetry

    def check_model(self, name: str) -> None:
        if name != self.name:
            message = f"the model {name!r:.200} does not exist. This cluster serves {self.name!r}."
            raise HttpError(404, message, "model_not_found")

    async def handle(self, request: Request, kind: type[AnyBody]) -> Response:
        given = request.headers.get("x-request-id", "")
        request_id = given if _REQUEST_ID.fullmatch(given) else uuid.uuid4().hex
        journey = RequestTrace(request_id, request.headers.get("traceparent", ""))
        pagings = self._dispatcher.pagings()

        def prepare(data: bytes) -> ParsedRequest:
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
        choices = ChoiceRunner(order, self._dispatcher, self._telemetry, journey, preferred)
        reply = ReplyFormatter(request_id, self.name, order.style, choices.usage)
        return CompletionResponse(choices, reply, self.closing, journey, self._telemetry)
