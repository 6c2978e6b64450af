"""OpenAI's routes for generating text: /v1/completions and /v1/chat/completions."""

import asyncio
import re
import uuid
from typing import Protocol

from fastapi import APIRouter, Request
from fastapi.responses import Response

from kvrelay.common.errors import KvrelayError
from kvrelay.router.api.body_reader import BodyReader
from kvrelay.router.api.completion_response import CompletionResponse
from kvrelay.router.api.errors import error_response, http_status, team_limit_of
from kvrelay.router.api.key_guard import team_of
from kvrelay.router.api.models import check_model_name
from kvrelay.router.api.replies import ReplyFormat, ReplyFormatter
from kvrelay.router.dispatch.choice_runner import ChoiceRunner
from kvrelay.router.dispatch.dispatcher import Dispatcher
from kvrelay.router.observability.request_trace import RequestTrace
from kvrelay.router.observability.telemetry import Telemetry
from kvrelay.router.output.delta import Usage
from kvrelay.router.request.body.bodies import AnyBody, ChatBody, CompletionBody
from kvrelay.router.request.grammar.schema_checks import SchemaChecker
from kvrelay.router.request.parsed import ParsedRequest, ReplyOptions
from kvrelay.router.request.parser import RequestParser
from kvrelay.router.teams.admission import Admission

_VALID_REQUEST_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)


class Dialect(Protocol):
    """What differs between the APIs that generate text. Each request has its own instance."""

    # Whether a token limit that does not fit in the context is lowered, instead of refused.
    token_limit_may_shrink: bool

    def read_body(self, data: bytes) -> AnyBody:
        """Validate the body, and translate it if need be. Runs in a thread."""

    def rename_field(self, error: KvrelayError) -> None:
        """Make an error about the translated body name the field that the client sent."""

    def reply_format(
        self, request_id: str, model: str, options: ReplyOptions, usage: Usage
    ) -> ReplyFormat: ...


class _CompletionDialect:
    """The `Dialect` of completions and chat, which need no translation."""

    token_limit_may_shrink = False

    def __init__(self, body_type: type[AnyBody]) -> None:
        self._body_type = body_type

    def read_body(self, data: bytes) -> AnyBody:
        return self._body_type.parse(data)

    def rename_field(self, error: KvrelayError) -> None:
        pass

    def reply_format(
        self, request_id: str, model: str, options: ReplyOptions, usage: Usage
    ) -> ReplyFormat:
        return ReplyFormatter(request_id, model, options, usage)


class CompletionHandler:
    """Reads and checks a request, and returns the response that will run it."""

    def __init__(
        self,
        model_name: str,
        body_reader: BodyReader,
        parser: RequestParser,
        admission: Admission,
        dispatcher: Dispatcher,
        telemetry: Telemetry,
        shutting_down: asyncio.Event,
    ) -> None:
        """Setting `shutting_down` ends the running requests with an error."""
        self._model_name = model_name
        self._body_reader = body_reader
        self._parser = parser
        self._schema_checker = SchemaChecker()
        self._admission = admission
        self._dispatcher = dispatcher
        self._telemetry = telemetry
        self._shutting_down = shutting_down

    def routes(self) -> APIRouter:
        routes = APIRouter()

        @routes.post("/v1/completions")
        async def complete(request: Request) -> Response:
            return await self.handle(request, _CompletionDialect(CompletionBody))

        @routes.post("/v1/chat/completions")
        async def chat(request: Request) -> Response:
            return await self.handle(request, _CompletionDialect(ChatBody))

        return routes

    async def handle(self, request: Request, dialect: Dialect) -> Response:
        given_id = request.headers.get("x-request-id", "")
        request_id = given_id if _VALID_REQUEST_ID.fullmatch(given_id) else uuid.uuid4().hex
        trace = RequestTrace(request_id, request.headers.get("traceparent", ""))
        team, hashings = team_of(request), self._dispatcher.page_hashings()

        def parse_in_thread(data: bytes) -> ParsedRequest:
            body = dialect.read_body(data)
            check_model_name(body.model or self._model_name, self._model_name)
            parsed = self._parser.parse(request_id, body, dialect.token_limit_may_shrink, team)
            # Hash the prompts' pages now, in this thread. `hashes` caches its result, so routing
            # will not have to compute the hashes on the event loop.
            for prompt in parsed.prompts:
                for hashing in hashings:
                    prompt.hashed.hashes(hashing)
            return parsed

        try:
            with self._admission.reserve(team):
                parsed = await self._body_reader.read_and_parse(request, parse_in_thread)
                parsed.use_fallbacks(await self._schema_checker.check(parsed.schemas))
        except KvrelayError as error:
            dialect.rename_field(error)
            self._telemetry.record_request(
                trace, team.name, http_status(error), {}, team_limit_of(error)
            )
            return error_response(error, {"x-request-id": request_id})
        preferred_workers = request.headers.get("x-kvrelay-prefer", "").split(",")
        runner = ChoiceRunner(
            parsed, self._admission, self._dispatcher, self._telemetry, trace, preferred_workers
        )
        options = parsed.reply_options
        reply = dialect.reply_format(request_id, self._model_name, options, runner.usage)
        return CompletionResponse(
            runner, reply, self._shutting_down, trace, self._telemetry, dialect.rename_field
        )
