"""The OpenAPI document of the /v1 routes.

The request schemas come from the pydantic models that validate requests. The reply schemas are
written here, and must follow replies.py.
"""

import functools
from importlib.metadata import version
from typing import Any

from msgspec.json import encode
from pydantic.json_schema import models_json_schema

from kvrelay.router.request.bodies import ChatBody, CompletionBody

JsonObject = dict[str, Any]

_REF = "#/components/schemas/{model}"
_TEXT, _COUNT, _NUMBER = {"type": "string"}, {"type": "integer"}, {"type": "number"}


def _object(optional: JsonObject | None = None, /, **required: Any) -> JsonObject:
    """The schema of an object with these optional and required properties."""
    properties = {**required, **(optional or {})}
    return {"type": "object", "properties": properties, "required": list(required)}


def _list(item: JsonObject) -> JsonObject:
    return {"type": "array", "items": item}


def _or_null(schema: JsonObject) -> JsonObject:
    return {"anyOf": [schema, {"type": "null"}]}


def _reply_schema(kind: str, logprobs: JsonObject, **content: JsonObject) -> JsonObject:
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


def _reply_schemas() -> JsonObject:
    completion_logprobs = _object(
        tokens=_list(_TEXT),
        token_logprobs=_list(_or_null(_NUMBER)),
        top_logprobs=_list(_or_null({"type": "object", "additionalProperties": _NUMBER})),
        text_offset=_list(_COUNT),
    )
    token_logprob = {"token": _TEXT, "logprob": _NUMBER, "bytes": _list(_COUNT)}
    chat_logprobs = _object(
        content=_list(_object(**token_logprob, top_logprobs=_list(_object(**token_logprob))))
    )
    call = _object(id=_TEXT, type=_TEXT, function=_object(name=_TEXT, arguments=_TEXT))
    message = _object({"tool_calls": _list(call)}, role=_TEXT, content=_or_null(_TEXT))
    model = _object(id=_TEXT, object=_TEXT, created=_COUNT, owned_by=_TEXT, max_model_len=_COUNT)
    error = _object(message=_TEXT, type=_TEXT, param=_or_null(_TEXT), code=_or_null(_TEXT))
    return {
        "Completion": _reply_schema("text_completion", completion_logprobs, text=_TEXT),
        "ChatCompletion": _reply_schema("chat.completion", chat_logprobs, message=message),
        "Model": model,
        "Models": _object(object=_TEXT, data=_list(model)),
        "Error": _object(error=error),
    }


def _json_content(name: str) -> JsonObject:
    return {"application/json": {"schema": {"$ref": _REF.format(model=name)}}}


def _operation(name: str, reply: str, body: str | None = None, **more: Any) -> JsonObject:
    content = _json_content(reply)
    if body:
        more["requestBody"] = {"required": True, "content": _json_content(body)}
        content["text/event-stream"] = {}
    responses = {
        "200": {"description": "The answer", "content": content},
        "default": {"description": "An error", "content": _json_content("Error")},
    }
    return {"operationId": name, "responses": responses, **more}


@functools.cache
def describe_api(model_name: str) -> bytes:
    """The document, as JSON."""
    _, bodies = models_json_schema(
        [(CompletionBody, "validation"), (ChatBody, "validation")], ref_template=_REF
    )
    schemas = bodies["$defs"]
    for body in ("CompletionBody", "ChatBody"):
        schemas[body]["properties"]["model"] = {"enum": [model_name, None]}
    schemas["Message"]["required"] = ["role"]  # A message with tool calls needs no content.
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
                "schemas": {**schemas, **_reply_schemas()},
                "securitySchemes": {"apiKey": {"type": "http", "scheme": "bearer"}},
            },
        }
    )
