"""Translates a request to OpenAI's Responses API into a chat request."""

import codecs

import msgspec
import pydantic_core

from kvrelay.common.errors import KvrelayError
from kvrelay.router.api.agents.blocks import BlockFormatter
from kvrelay.router.api.agents.chat_translation import rename_field, to_chat_body
from kvrelay.router.api.agents.conversation import OMITTED_MEDIA, Conversation
from kvrelay.router.api.agents.packed_thoughts import unpack_thoughts
from kvrelay.router.api.agents.responses import body as api
from kvrelay.router.api.agents.responses.reply import ResponseEncoder
from kvrelay.router.api.agents.responses.tools import (
    CUSTOM_ARGUMENT,
    ToolEntry,
    flat_name,
    flatten_tools,
)
from kvrelay.router.api.replies import Json, ReplyFormat
from kvrelay.router.output.delta import Usage
from kvrelay.router.request.body.bodies import ChatBody, field_error
from kvrelay.router.request.parsed import ReplyOptions

_FIELD_NAMES = {
    "prompt": "input",
    "messages": "input",
    "reasoning_effort": "reasoning.effort",
    "response_format": "text.format.schema",
}
# The fields of a request that its response repeats, with their defaults.
_REPEATED_FIELDS: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "reasoning": None,
    "temperature": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": None,
}


class ResponsesDialect:
    """The `Dialect` of one request to /v1/responses."""

    token_limit_may_shrink = True  # A `max_output_tokens` that does not fit is lowered.

    def __init__(self) -> None:
        self._field_names: dict[str, str] = {}
        self._tools: dict[str, ToolEntry] = {}  # By the function's name in the chat request.
        self._repeated: Json = {}
        self._packs_thoughts = False

    def read_body(self, data: bytes) -> ChatBody:
        body = api.ResponsesBody.parse(data)
        tools = list(flatten_tools(body.tools or []))
        self._tools = {entry.function_name: entry for entry in tools}
        self._repeated = _repeated_fields(data)
        self._packs_thoughts = "reasoning.encrypted_content" in (body.include or [])
        self._field_names = _FIELD_NAMES | {
            f"tools.{index}.function.{key}": f"{entry.path}.{key}"
            for index, entry in enumerate(tools)
            for key in ("name", "parameters")
        }
        conversation = Conversation()
        conversation.add_text("system", body.instructions or "")
        for item in body.input:
            _add_item(conversation, item)
        return to_chat_body(
            ChatBody,
            body,
            messages=conversation.messages(),
            max_tokens=body.max_output_tokens,
            tools=[entry.for_chat() for entry in tools],
            tool_choice=body.tool_choice and body.tool_choice.for_chat(),
            parallel_tool_calls=body.parallel_tool_calls,
            reasoning_effort=body.reasoning and body.reasoning.effort,
            response_format=_response_format(body.text.format if body.text else None),
        )

    def rename_field(self, error: KvrelayError) -> None:
        rename_field(error, self._field_names)

    def reply_format(
        self, request_id: str, model: str, options: ReplyOptions, usage: Usage
    ) -> ReplyFormat:
        fields = {"model": model, **self._repeated}
        encoder = ResponseEncoder(
            request_id, fields, usage, self._tools, packs_thoughts=self._packs_thoughts
        )
        return BlockFormatter(encoder, usage, streams=options.streams, shown_stops=[])


def _repeated_fields(data: bytes) -> Json:
    """The repeated fields as the client wrote them, with the keys that validation drops."""
    given = pydantic_core.from_json(data.removeprefix(codecs.BOM_UTF8))
    return {
        name: default if given.get(name) is None else msgspec.Raw(msgspec.json.encode(given[name]))
        for name, default in _REPEATED_FIELDS.items()
    }


def _add_item(conversation: Conversation, item: api.InputItem) -> None:
    match item:
        case api.MessageItem():
            for part in item.content:
                conversation.add_text(item.role.replace("developer", "system"), part.text)
        case api.ReasoningItem():
            thoughts = _join(item.content) or unpack_thoughts(item.encrypted_content)
            conversation.add_thoughts(thoughts or _join(item.summary))
        case api.FunctionCallItem():
            name = flat_name(item.namespace, item.name)
            conversation.add_call(item.call_id, name, item.arguments)
        case api.CustomCallItem():
            name = flat_name(item.namespace, item.name)
            conversation.add_call(item.call_id, name, {CUSTOM_ARGUMENT: item.input})
        case api.CallOutputItem():
            texts = [p.text if isinstance(p, api.ItemText) else OMITTED_MEDIA for p in item.output]
            conversation.add_result(item.call_id, texts)


def _join(parts: list[api.ItemText] | None) -> str:
    return "\n\n".join(part.text for part in parts or [])


def _response_format(given: api.TextFormat | None) -> Json | None:
    if not given or given.type != "json_schema":
        return {"type": given.type} if given else None
    if given.schema_ is None:
        raise field_error("text.format.schema", "is required with the type 'json_schema'")
    schema = {"name": given.name, "schema": given.schema_, "strict": given.strict}
    return {"type": "json_schema", "json_schema": schema}
