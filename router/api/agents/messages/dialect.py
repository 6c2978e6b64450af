"""Translates a request to Anthropic's Messages API into a chat request."""

import re
from typing import Any

from kvrelay.common.errors import KvrelayError
from kvrelay.router.api.agents.blocks import BlockFormatter
from kvrelay.router.api.agents.chat_translation import rename_field, to_chat_body
from kvrelay.router.api.agents.conversation import OMITTED_MEDIA, Conversation
from kvrelay.router.api.agents.messages import body as api
from kvrelay.router.api.agents.messages.deferred_tools import ChatWithDeferredTools, DeferredTools
from kvrelay.router.api.agents.messages.reply import MessageEncoder
from kvrelay.router.api.agents.packed_thoughts import unpack_thoughts
from kvrelay.router.api.replies import Json, ReplyFormat
from kvrelay.router.output.delta import Usage
from kvrelay.router.request.body.bodies import ChatBody, field_error
from kvrelay.router.request.parsed import ReplyOptions

# Claude Code starts its system prompt with this line, which changes between requests. In the
# prompt, the line would keep every later token out of the prefix cache.
_BILLING_LINE = re.compile(r"\A\s*x-anthropic-billing-header:.*\n*")

_FIELD_NAMES = {
    "prompt": "messages",
    "messages": "messages",
    "stop": "stop_sequences",
    "reasoning_effort": "output_config.effort",
    "response_format": "output_config.format.schema",
}


class MessagesDialect:
    """The `Dialect` of one request to /v1/messages or /v1/messages/count_tokens."""

    token_limit_may_shrink = True  # Claude Code asks for 32,000 tokens, whatever the context.

    def __init__(self, body_type: type[api.CountTokensBody]) -> None:
        self._body_type = body_type
        self._field_names: dict[str, str] = {}
        self._stops: list[str] = []
        self._max_tokens: int | None = None
        self._shows_thoughts = True

    def read_body(self, data: bytes) -> ChatBody:
        body = self._body_type.parse(data)
        self._stops = body.stop_sequences or []
        self._max_tokens = body.max_tokens if isinstance(body, api.MessagesBody) else None
        self._shows_thoughts = not (body.thinking and body.thinking.display == "omitted")
        self._field_names = _FIELD_NAMES | {
            f"tools.{index}.function.parameters": f"tools.{index}.input_schema"
            for index in range(len(body.tools or []))
        }
        deferred = DeferredTools(body.tools or [])
        messages = _chat_messages(body, deferred)
        chat = to_chat_body(
            ChatWithDeferredTools,
            body,
            messages=messages,
            continue_final_message=_ends_in_a_partial_answer(messages) or None,
            max_tokens=self._max_tokens,
            stop=body.stop_sequences,
            # `BlockFormatter` removes the stop sequence from the text, and the reply names it.
            include_stop_str_in_output=bool(self._stops),
            **_tool_fields(body),
            **_output_fields(body),
        )
        chat.defer(deferred)
        return chat

    def rename_field(self, error: KvrelayError) -> None:
        rename_field(error, self._field_names)

    def reply_format(
        self, request_id: str, model: str, options: ReplyOptions, usage: Usage
    ) -> ReplyFormat:
        encoder = MessageEncoder(
            request_id, model, usage, self._max_tokens, shows_thoughts=self._shows_thoughts
        )
        return BlockFormatter(encoder, usage, streams=options.streams, shown_stops=self._stops)


def _chat_messages(body: api.CountTokensBody, deferred: DeferredTools) -> list[Json]:
    conversation = Conversation()
    for part in body.system or []:
        conversation.add_text("system", _BILLING_LINE.sub("", part.text))
    for message in body.messages:
        # Templates expect results right after their calls, so a message's results go first.
        for block in sorted(message.content, key=lambda block: block.type != "tool_result"):
            _add_block(conversation, message.role, block, deferred)
    messages = conversation.messages()
    if messages[-1:] == [{"role": "assistant", "content": ""}]:
        messages.pop()
    return messages


def _add_block(
    conversation: Conversation, role: str, block: api.ContentBlock, deferred: DeferredTools
) -> None:
    match block:
        case api.TextBlock():
            conversation.add_text(role, block.text)
        case api.ThinkingBlock():
            conversation.add_thoughts(block.thinking or unpack_thoughts(block.signature))
        case api.ToolUseBlock():
            conversation.add_call(block.id, block.name, block.input)
        case api.ToolResultBlock():
            texts = [_result_text(part, deferred) for part in block.content or []]
            failure = ["The tool failed."] if block.is_error else []
            conversation.add_result(block.tool_use_id, failure + texts)
        case api.ToolChangeBlock(type="tool_addition"):
            conversation.add_text(role, deferred.reveal(block.tool.name))
        case api.ToolChangeBlock():
            conversation.add_text(role, f"You can no longer call the tool {block.tool.name}.")


def _result_text(part: api.ResultPart, deferred: DeferredTools) -> str:
    if isinstance(part, api.ToolReferenceBlock):
        return deferred.reveal(part.tool_name)
    return part.text if isinstance(part, api.TextBlock) else OMITTED_MEDIA


def _ends_in_a_partial_answer(messages: list[Json]) -> bool:
    """Whether the client has begun the assistant's answer, for the model to continue."""
    last = messages[-1] if messages else {}
    return last.get("role") == "assistant" and bool(last["content"]) and "tool_calls" not in last


def _tool_fields(body: api.CountTokensBody) -> dict[str, Any]:
    functions = [
        {
            "name": tool.name,
            "description": tool.description,
            "parameters": tool.input_schema,
            "strict": tool.strict,
        }
        for tool in body.tools or []
    ]
    fields: dict[str, Any] = {"tools": [{"function": each} for each in functions]}
    if choice := body.tool_choice:
        fields["parallel_tool_calls"] = not choice.disable_parallel_tool_use
        fields["tool_choice"] = "required" if choice.type == "any" else choice.type
        if choice.type == "tool":
            if not choice.name:
                raise field_error("tool_choice.name", "is required with the type 'tool'")
            fields["tool_choice"] = {"type": "function", "function": {"name": choice.name}}
    return fields


def _output_fields(body: api.CountTokensBody) -> dict[str, Any]:
    """The chat fields for thinking and for the answer's format."""
    config = body.output_config or api.OutputConfig()
    fields: dict[str, Any] = {"reasoning_effort": config.effort}
    if body.thinking:
        thinks = body.thinking.type != "disabled"
        # Chat templates differ in the variable's name.
        switches = {"enable_thinking": thinks, "thinking": thinks}
        fields["chat_template_kwargs"] = switches | (body.chat_template_kwargs or {})
    if answer := config.format or body.output_format:
        schema = {"schema": answer.schema_, "strict": True}
        fields["response_format"] = {"type": "json_schema", "json_schema": schema}
    return fields
