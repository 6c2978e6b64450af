"""vLLM's routes for converting between text and token ids: /tokenize and /detokenize."""

from collections.abc import Callable
from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response

from kvrelay.router.api.body_reader import BodyReader
from kvrelay.router.api.key_guard import team_of
from kvrelay.router.api.models import check_model_name
from kvrelay.router.request.body.bodies import ChatBody, DetokenizeBody, TokenizeBody, field_error
from kvrelay.router.request.prompt.encoder import PromptEncoder
from kvrelay.router.teams.admission import Admission


def tokenize_routes(
    model_name: str, body_reader: BodyReader, encoder: PromptEncoder, admission: Admission
) -> APIRouter:
    routes = APIRouter()

    def tokenize_body(data: bytes) -> dict[str, Any]:
        body = TokenizeBody.parse(data)
        check_model_name(body.model or model_name, model_name)
        if (body.prompt is None) == (body.messages is None):
            raise field_error("prompt", "give either prompt or messages")
        if body.prompt is None:
            tokens = encoder.tokenize_chat(ChatBody.parse(data))
        else:
            tokens = encoder.tokenize_text(body.prompt, body.add_special_tokens is not False)
        return {
            "count": len(tokens),
            "max_model_len": encoder.context_length,
            "tokens": tokens,
            "token_strs": encoder.token_names(tokens) if body.return_token_strs else None,
        }

    def detokenize_body(data: bytes) -> dict[str, Any]:
        body = DetokenizeBody.parse(data)
        check_model_name(body.model or model_name, model_name)
        return {"prompt": encoder.detokenize(body.tokens)}

    async def answer(request: Request, convert: Callable[[bytes], dict[str, Any]]) -> Response:
        with admission.reserve(team_of(request)):
            reply = await body_reader.read_and_parse(
                request, lambda data: msgspec.json.encode(convert(data))
            )
        return Response(reply, media_type="application/json")

    @routes.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        return await answer(request, tokenize_body)

    @routes.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        return await answer(request, detokenize_body)

    return routes
