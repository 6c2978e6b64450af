"""The body of a request to Anthropic's Messages API, as pydantic models that validate it.

The names and docstrings of the models appear in /v1/openapi.json.
"""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from kvrelay.router.api.agents.fields import AgentBody, Items, by_type, or_one_string
from kvrelay.router.request.body import limits
from kvrelay.router.request.body.bodies import Stops
from kvrelay.router.request.body.chat_fields import Schema, ToolName


class TextBlock(BaseModel):
    """A piece of text."""

    type: Literal["text"]
    text: str


class MediaBlock(BaseModel):
    """An image or a document in a tool's result. The model sees a note in its place."""

    type: Literal["image", "document"]


class ToolReferenceBlock(BaseModel):
    """A tool that the client's own tool search has found."""

    type: Literal["tool_reference"]
    tool_name: str


_ResultPart = TextBlock | MediaBlock | ToolReferenceBlock
ResultPart = Annotated[_ResultPart, by_type(_ResultPart)]


class ToolResultBlock(BaseModel):
    """The result of an earlier tool call."""

    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[Items[ResultPart], or_one_string(ResultPart, "text", type="text")] | None = (
        None
    )
    is_error: bool | None = None


class ToolUseBlock(BaseModel):
    """An earlier tool call."""

    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class ThinkingBlock(BaseModel):
    """Earlier thoughts. If `thinking` is empty, they are read from a signature of this server."""

    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    signature: str | None = None


class ChangedTool(BaseModel):
    """The entry of `tools` that a `ToolChangeBlock` names."""

    type: Literal["tool_reference"]
    name: str


class ToolChangeBlock(BaseModel):
    """Says that a tool can, or can no longer, be called from this point of the conversation."""

    type: Literal["tool_addition", "tool_removal"]
    tool: ChangedTool


_ContentBlock = TextBlock | ToolUseBlock | ToolResultBlock | ThinkingBlock | ToolChangeBlock
ContentBlock = Annotated[_ContentBlock, by_type(_ContentBlock)]


class BlockMessage(BaseModel):
    """One message of a conversation."""

    role: Literal["user", "assistant", "system"]
    content: Annotated[Items[ContentBlock], or_one_string(ContentBlock, "text", type="text")]


class ClientTool(BaseModel):
    """A tool that the client runs. Tools that a server would run are not supported."""

    type: Literal["custom"] = "custom"
    name: ToolName
    description: str | None = None
    input_schema: Schema
    strict: bool | None = None
    defer_loading: bool | None = None


class MessagesToolChoice(BaseModel):
    """Whether the model may, must or must not call a tool. The type "tool" needs `name`."""

    type: Literal["auto", "any", "tool", "none"]
    name: ToolName | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingConfig(BaseModel):
    """Whether the model thinks, and whether its thoughts are shown. `budget_tokens` is ignored."""

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    display: str | None = None


class OutputFormat(BaseModel):
    """The JSON schema that the answer must follow."""

    type: Literal["json_schema"]
    schema_: Schema = Field(alias="schema")


class OutputConfig(BaseModel):
    """How hard the model thinks, and the format of its answer."""

    effort: str | None = None
    format: OutputFormat | None = None


_Tools = Items[Annotated[ClientTool, by_type(ClientTool, "custom")]]


class CountTokensBody(AgentBody):
    """The body of POST /v1/messages/count_tokens."""

    messages: Items[BlockMessage] = Field(min_length=1)
    system: Annotated[Items[TextBlock], or_one_string(TextBlock, "text", type="text")] | None = None
    tools: Annotated[_Tools, Field(max_length=limits.MAX_TOOLS)] | None = None
    tool_choice: MessagesToolChoice | None = None
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None  # The earlier name of `output_config.format`.
    stop_sequences: Stops | None = None
    mcp_servers: list[Any] | None = Field(None, max_length=0)


class MessagesBody(CountTokensBody):
    """The body of POST /v1/messages."""

    max_tokens: int = Field(ge=1, lt=2**31)
