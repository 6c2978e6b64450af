"""The OpenAPI document of the /v1 routes. Its bodies are the models that check requests."""

import functools
from importlib.metadata import version
from typing import Any

from msgspec.json import encode
from pydantic.json_schema import models_json_schema

from kvrelay.router.api.replies import Json
from kvrelay.router.request.bodies import ChatBody, CompletionBody

_REF = "#/components/schemas/{model}"
_TEXT, _COUNT, _NUMBER = {"type": "string"}, {"type": "integer"}, {"type": "number"}


def _object(optional: Json | None = None, /, **required: Any) -> Json:
    properties = {**required, **(optional or {})}
    return {"type": "object", "properties": properties, "required": list(required)}


def _list(item: Json) -> Json:
    return {"type": "array", "items": item}


def _or_null(schema: Json) -> Json:
    return {"anyOf": [schema, {"type": "null"}]}


def _reply(kind: str, logprobs: Json, **content: Json) -> Json:
    choice = _object(
        {"token_ids": _list(_COUNT)},
        index=_COUNT,
        finish_reason={"enum": ["stop", "length", "tool_calls"]},
        logprobs=_or_null(logprobs),
        **content,
    )
    usage = _object(
        prompt_tokens=_COUNT,
        completion_tokens=_COUNT,
        total_tokens=_COUNT,
        prompt_tokens_details=_object(cached_tokens=_COUNT),
    )
    return _object(
        id=_TEXT,
        object={"const": kind},
        created=_COUNT,
        model=_TEXT,
        choices=_list(choice),
        usage=usage,
    )


def _replies() -> Json:
    columns = _object(
        tokens=_list(_TEXT),
        token_logprobs=_list(_or_null(_NUMBER)),
        top_logprobs=_list(_or_null({"type": "object", "additionalProperties": _NUMBER})),
        text_offset=_list(_COUNT),
    )
    score = {"token": _TEXT, "logprob": _NUMBER, "bytes": _list(_COUNT)}
    scores = _object(content=_list(_object(**score, top_logprobs=_list(_object(**score)))))
    call = _object(id=_TEXT, type=_TEXT, function=_object(name=_TEXT, arguments=_TEXT))
    message = _object({"tool_calls": _list(call)}, role=_TEXT, content=_or_null(_TEXT))
    model = _object(id=_TEXT, object=_TEXT, created=_COUNT, owned_by=_TEXT, max_model_len=_COUNT)
    error = _object(message=_TEXT, type=_TEXT, param=_or_null(_TEXT), code=_or_null(_TEXT))
    return {
        "Completion": _reply("text_completion", columns, text=_TEXT),
        "ChatCompletion": _reply("chat.completion", scores, message=message),
        "Model": model,
        "Models": _object(object=_TEXT, data=_list(model)),
        "Error": _object(error=error),
    }


def _json(name: str) -> Json:
    return {"application/json": {"schema": {"$ref": _REF.format(model=name)}}}


def _operation(name: str, reply: str, body: str | None = None, **more: Any) -> Json:
    content = _json(reply)
    if body:
        more["requestBody"] = {"required": True, "content": _json(body)}
        content["text/event-stream"] = {}
    responses = {
        "200": {"description": "The answer", "content": content},
        "default": {"description": "An error", "content": _json("Error")},
    }
    return {"operationId": name, "responses": responses, **more}


@functools.cache
def describe_api(model_name: str) -> bytes:
    _, bodies = models_json_schema(
        [(CompletionBody, "validation"), (ChatBody, "validation")], ref_template=_REF
    )
    schemas = bodies["$defs"]
    for body in ("CompletionBody", "ChatBody"):
        schemas[body]["properties"]["model"] = {"enum": [model_name, None]}
    schemas["Message"]["required"] = ["role"]  # An assistant's may be only its tool calls.
    name = {"name": "name", "in": "path", "required": True, "schema": _TEXT, "example": model_name}
    paths = {
        "/v1/completions": {"post": _operation("complete", "Completion", "CompletionBody")},
        "/v1/chat/completions": {"post": _operation("chat", "ChatCompletion", "ChatBody")},
        "/v1/models": {"get": _operation("listModels", "Models")},
        "/v1/models/{name}": {"get": _operation("getModel", "Model", parameters=[name])},
    }
    return encode(
        {
            "openapi": "3.1.0",
            "info": {"title": "kvrelay", "version": version("kvrelay")},
            "paths": paths,
            "security": [{}, {"apiKey": []}],
            "components": {
                "schemas": {**schemas, **_replies()},
                "securitySchemes": {"apiKey": {"type": "http", "scheme": "bearer"}},
            },
        }
    )
