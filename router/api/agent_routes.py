"""The routes of OpenAI's Responses API and Anthropic's Messages API. `agents/` translates them."""

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse, Response

from kvrelay.common.errors import InvalidRequestError, KvrelayError
from kvrelay.router.api.agents.messages.body import CountTokensBody, MessagesBody
from kvrelay.router.api.agents.messages.dialect import MessagesDialect
from kvrelay.router.api.agents.responses.body import STATELESS
from kvrelay.router.api.agents.responses.dialect import ResponsesDialect
from kvrelay.router.api.body_reader import BodyReader
from kvrelay.router.api.completions import CompletionHandler
from kvrelay.router.api.key_guard import team_of
from kvrelay.router.api.models import check_model_name
from kvrelay.router.request.prompt.encoder import PromptEncoder
from kvrelay.router.teams.admission import Admission


def agent_routes(
    model_name: str,
    completions: CompletionHandler,
    body_reader: BodyReader,
    encoder: PromptEncoder,
    admission: Admission,
) -> APIRouter:
    routes = APIRouter()

    @routes.post("/v1/responses")
    async def respond(request: Request) -> Response:
        return await completions.handle(request, ResponsesDialect())

    @routes.api_route("/v1/responses/{path:path}", methods=["GET", "POST", "DELETE"])
    async def stored_response(request: Request) -> Response:
        raise InvalidRequestError(f"only POST /v1/responses is supported, because {STATELESS}")

    @routes.post("/v1/messages")
    async def create_message(request: Request) -> Response:
        return await completions.handle(request, MessagesDialect(MessagesBody))

    @routes.post("/v1/messages/count_tokens")
    async def count_tokens(request: Request) -> Response:
        dialect = MessagesDialect(CountTokensBody)

        def count_in_thread(data: bytes) -> int:
            body = dialect.read_body(data)
            check_model_name(body.model or model_name, model_name)
            return len(encoder.tokenize_chat(body))

        try:
            with admission.reserve(team_of(request)):
                count = await body_reader.read_and_parse(request, count_in_thread)
        except KvrelayError as error:
            dialect.rename_field(error)
            raise
        return JSONResponse({"input_tokens": count})

    return routes
