"""The body of a request to OpenAI's Responses API, as pydantic models that validate it.

The names and docstrings of the models appear in /v1/openapi.json.
"""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, field_validator

from kvrelay.router.api.agents.fields import AgentBody, Items, by_type, or_one_string
from kvrelay.router.api.agents.responses.tools import OfferedTool, ToolChoice
from kvrelay.router.request.body import limits
from kvrelay.router.request.body.chat_fields import Schema

STATELESS = 'this server stores nothing. Send "store": false, and the whole conversation as input.'


class ItemText(BaseModel):
    """A piece of text."""

    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


class ItemRefusal(BaseModel):
    """An earlier refusal by the assistant."""

    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class ItemMedia(BaseModel):
    """An image or a file in a tool's result. The model sees a note in its place."""

    type: Literal["input_image", "input_file"]


MessagePart = Annotated[ItemText | ItemRefusal, by_type(ItemText | ItemRefusal)]
OutputPart = Annotated[ItemText | ItemMedia, by_type(ItemText | ItemMedia)]


class MessageItem(BaseModel):
    """One message of a conversation."""

    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[Items[MessagePart], or_one_string(MessagePart, "text", type="input_text")]


class ReasoningItem(BaseModel):
    """Earlier thoughts, from the first of these three fields that has any."""

    type: Literal["reasoning"]
    content: Items[ItemText] | None = None
    encrypted_content: str | None = None
    summary: Items[ItemText] | None = None


class FunctionCallItem(BaseModel):
    """An earlier call of a function."""

    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str


class CustomCallItem(BaseModel):
    """An earlier call of a custom tool."""

    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    input: str


class CallOutputItem(BaseModel):
    """The result of an earlier call."""

    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Annotated[Items[OutputPart], or_one_string(OutputPart, "text", type="input_text")]


def _refuse_reference(item: Any) -> Any:
    if isinstance(item, dict) and (item.get("type") == "item_reference" or item.keys() == {"id"}):
        raise ValueError(f"refers to a stored item, but {STATELESS}")
    return item


_InputItem = MessageItem | ReasoningItem | FunctionCallItem | CustomCallItem | CallOutputItem
InputItem = Annotated[
    _InputItem, by_type(_InputItem, "message"), BeforeValidator(_refuse_reference)
]


class TextFormat(BaseModel):
    """Whether the answer is free text, any JSON object, or JSON that follows `schema`."""

    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    schema_: Schema | None = Field(None, alias="schema")
    strict: bool | None = None


class TextConfig(BaseModel):
    """The format of the answer."""

    format: TextFormat | None = None


class ReasoningConfig(BaseModel):
    """How hard the model thinks."""

    effort: str | None = None


class ResponsesBody(AgentBody):
    """The body of POST /v1/responses."""

    input: Annotated[Items[InputItem], or_one_string(InputItem, "content", role="user")]
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1, lt=2**31)
    tools: Annotated[Items[OfferedTool], Field(max_length=limits.MAX_TOOLS)] | None = None
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    text: TextConfig | None = None
    reasoning: ReasoningConfig | None = None
    include: Items[str] | None = None
    metadata: Annotated[dict[str, Any], Field(max_length=16)] | None = None
    # These fields need a server that keeps state.
    store: Literal[False] | None = None
    background: Literal[False] | None = None
    previous_response_id: None = None
    conversation: None = None
    prompt: None = None

    @field_validator(
        "store", "background", "previous_response_id", "conversation", "prompt", mode="before"
    )
    @classmethod
    def _refuse_state(cls, value: Any) -> Any:
        if value:
            raise ValueError(STATELESS)
        return None

    @field_validator("include")
    @classmethod
    def _refuse_logprobs(cls, names: list[str] | None) -> list[str] | None:
        if "message.output_text.logprobs" in (names or []):
            raise ValueError("logprobs are supported only by /v1/chat/completions")
        return names
