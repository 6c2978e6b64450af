"""The OpenAPI document of the model's routes.

The request schemas come from the pydantic models that validate requests. The reply schemas are
written here, and must follow replies.py and the two reply.py under agents/.
"""

import functools
from importlib.metadata import version
from typing import Any

from msgspec.json import encode
from pydantic.json_schema import models_json_schema

from kvrelay.router.api.agents.messages.body import CountTokensBody, MessagesBody
from kvrelay.router.api.agents.responses.body import ResponsesBody
from kvrelay.router.request.body.bodies import (
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    TokenizeBody,
)

JsonObject = dict[str, Any]

_BODIES = (
    CompletionBody,
    ChatBody,
    TokenizeBody,
    DetokenizeBody,
    ResponsesBody,
    MessagesBody,
    CountTokensBody,
)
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
        completion_tokens_details=_object(reasoning_tokens=_COUNT),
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
    optional = {"reasoning": _TEXT, "reasoning_content": _TEXT, "tool_calls": _list(call)}
    message = _object(optional, role=_TEXT, content=_or_null(_TEXT))
    model = _object(id=_TEXT, object=_TEXT, created=_COUNT, owned_by=_TEXT, max_model_len=_COUNT)
    error = _object(message=_TEXT, type=_TEXT, param=_or_null(_TEXT), code=_or_null(_TEXT))
    return {
        "Completion": _reply_schema("text_completion", completion_logprobs, text=_TEXT),
        "ChatCompletion": _reply_schema("chat.completion", chat_logprobs, message=message),
        "Response": _response_schema(),
        **_messages_schemas(),
        "Tokens": _object(
            count=_COUNT,
            max_model_len=_COUNT,
            tokens=_list(_COUNT),
            token_strs=_or_null(_list(_TEXT)),
        ),
        "Prompt": _object(prompt=_TEXT),
        "Model": model,
        "Models": _object(object=_TEXT, data=_list(model)),
        "Error": _object(error=error),
    }


def _typed(kind: str, optional: JsonObject | None = None, /, **required: Any) -> JsonObject:
    """The schema of an object whose `type` is `kind`."""
    return _object(optional, type={"const": kind}, **required)


def _response_schema() -> JsonObject:
    item = {"id": _TEXT, "status": {"enum": ["completed", "incomplete"]}}
    call, namespace = {**item, "call_id": _TEXT, "name": _TEXT}, {"namespace": _TEXT}
    thoughts = _list(_typed("reasoning_text", text=_TEXT))
    items = [
        _typed("reasoning", {"encrypted_content": _TEXT}, **item, content=thoughts),
        _typed("message", **item, role=_TEXT, content=_list(_typed("output_text", text=_TEXT))),
        _typed("function_call", namespace, **call, arguments=_TEXT),
        _typed("custom_tool_call", namespace, **call, input=_TEXT),
    ]
    usage = _object(
        input_tokens=_COUNT,
        input_tokens_details=_object(cached_tokens=_COUNT),
        output_tokens=_COUNT,
        output_tokens_details=_object(reasoning_tokens=_COUNT),
        total_tokens=_COUNT,
    )
    return _object(
        **item,
        object={"const": "response"},
        created_at=_COUNT,
        model=_TEXT,
        incomplete_details=_or_null(_object(reason=_TEXT)),
        output=_list({"oneOf": items}),
        usage=usage,
    )


def _messages_schemas() -> JsonObject:
    blocks = [
        _typed("thinking", thinking=_TEXT, signature=_TEXT),
        _typed("text", text=_TEXT),
        _typed("tool_use", id=_TEXT, name=_TEXT, input=_object()),
    ]
    reply = _typed(
        "message",
        id=_TEXT,
        role=_TEXT,
        model=_TEXT,
        content=_list({"oneOf": blocks}),
        stop_reason=_TEXT,
        stop_sequence=_or_null(_TEXT),
        usage=_object(input_tokens=_COUNT, cache_read_input_tokens=_COUNT, output_tokens=_COUNT),
    )
    return {
        "MessagesReply": reply,
        "TokenCount": _object(input_tokens=_COUNT),
        "MessagesError": _typed("error", error=_object(type=_TEXT, message=_TEXT)),
    }


def _json_content(name: str) -> JsonObject:
    return {"application/json": {"schema": {"$ref": _REF.format(model=name)}}}


def _operation(
    name: str, reply: str, body: str | None = None, error: str = "Error", **more: Any
) -> JsonObject:
    content = _json_content(reply)
    if body:
        more["requestBody"] = {"required": True, "content": _json_content(body)}
        content["text/event-stream"] = {}
    responses = {
        "200": {"description": "The answer", "content": content},
        "default": {"description": "An error", "content": _json_content(error)},
    }
    return {"operationId": name, "responses": responses, **more}


@functools.cache
def describe_api(model_name: str) -> bytes:
    """The document, as JSON."""
    _, bodies = models_json_schema([(body, "validation") for body in _BODIES], ref_template=_REF)
    schemas = bodies["$defs"]
    for body in _BODIES:
        schemas[body.__name__]["properties"]["model"] = {"enum": [model_name, None]}
    schemas["Message"]["required"] = ["role"]  # A message with tool calls needs no content.
    schemas["TokenizeBody"]["properties"]["messages"] = schemas["ChatBody"]["properties"][
        "messages"
    ]
    name = {"name": "name", "in": "path", "required": True, "schema": _TEXT, "example": model_name}
    paths = {
        "/v1/completions": {"post": _operation("complete", "Completion", "CompletionBody")},
        "/v1/chat/completions": {"post": _operation("chat", "ChatCompletion", "ChatBody")},
        "/v1/responses": {"post": _operation("respond", "Response", "ResponsesBody")},
        "/v1/messages": {
            "post": _operation("createMessage", "MessagesReply", "MessagesBody", "MessagesError")
        },
        "/v1/messages/count_tokens": {
            "post": _operation("countTokens", "TokenCount", "CountTokensBody", "MessagesError")
        },
        "/tokenize": {"post": _operation("tokenize", "Tokens", "TokenizeBody")},
        "/detokenize": {"post": _operation("detokenize", "Prompt", "DetokenizeBody")},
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
