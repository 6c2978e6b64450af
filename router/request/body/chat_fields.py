"""The nested fields of a chat request, as pydantic models: messages, tools, response format."""

from typing import Annotated, Any, Literal, Self

import msgspec
from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator, model_validator

from kvrelay.router.request.body.limits import MAX_SCHEMA_BYTES, MAX_TOOLS, JsonSize, TooDeepError

ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]
Schema = dict[str, Any]
# The fields of a message in which chat templates look for the assistant's earlier thoughts.
THOUGHT_FIELDS = ("reasoning", "reasoning_content", "thinking")


def _check_schema_size(schema: Schema | None) -> Schema | None:
    if len(msgspec.json.encode(schema)) > MAX_SCHEMA_BYTES:
        raise ValueError(f"the schema is over {MAX_SCHEMA_BYTES >> 10} KiB")
    return schema


class Function(BaseModel):
    """A function that the model may call. `parameters` is the JSON schema of its arguments."""

    name: ToolName
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None

    _limit_schema_size = field_validator("parameters")(_check_schema_size)


class Tool(BaseModel):
    """An entry of `tools`."""

    type: Literal["function"] = "function"
    function: Function


class FunctionName(BaseModel):
    """The function that `tool_choice` names."""

    name: ToolName


class NamedTool(BaseModel):
    """A `tool_choice` that forces a call of one function."""

    type: Literal["function"] = "function"
    function: FunctionName


class AllowedTools(BaseModel):
    """The tools that the model may call, and whether it must call one."""

    mode: Literal["auto", "required"]
    tools: Annotated[list[NamedTool], Field(max_length=MAX_TOOLS, fail_fast=True)]


class AllowedToolsChoice(BaseModel):
    """A `tool_choice` that allows only some tools. The prompt lists all, so it stays cached."""

    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class CalledFunction(BaseModel):
    """The name and the arguments of an earlier tool call."""

    name: str
    arguments: dict[str, Any] | str = {}

    @field_validator("arguments", mode="before", json_schema_input_type=str | dict[str, Any] | None)
    @classmethod
    def _as_an_object(cls, value: Any, info: ValidationInfo) -> Any:
        """Parse the arguments: clients send a JSON string, which a template would quote again.

        A string that is not a JSON object, as when `max_tokens` cut a call short, stays a string.
        """
        if not isinstance(value, str):
            return {} if value is None else value
        request_size: JsonSize = info.context or JsonSize()
        try:
            request_size.add(data := value.encode())
            return msgspec.json.decode(data.strip() or b"{}", type=dict)
        except (TooDeepError, msgspec.DecodeError):
            return value


class ToolCall(BaseModel):
    """A tool call in an earlier message of the assistant."""

    id: str | None = ""
    type: Literal["function"] | None = "function"
    function: CalledFunction


class TextPart(BaseModel):
    """A piece of text in a message whose content is a list."""

    type: Literal["text"]
    text: str


class RefusalPart(BaseModel):
    """An earlier refusal by the assistant, in a message whose content is a list."""

    type: Literal["refusal"]
    refusal: str


class Message(BaseModel):
    """One message of a conversation. Unknown fields are passed to the chat template."""

    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str
    tool_calls: Annotated[list[ToolCall], Field(fail_fast=True)] | None = None
    # The thoughts in an earlier message of the assistant. Clients differ in the field's name.
    reasoning: str | None = None
    reasoning_content: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _as_templates_expect(cls, message: Any) -> Any:
        """Replace a null content and the role "developer", which templates cannot handle."""
        role = message.get("role") if isinstance(message, dict) else None
        if role == "assistant" and message.get("content") is None:
            return {**message, "content": message.get("refusal") or ""}
        return {**message, "role": "system"} if role == "developer" else message

    @field_validator(
        "content", mode="before", json_schema_input_type=str | list[TextPart | RefusalPart] | None
    )
    @classmethod
    def _text_of_parts(cls, value: Any) -> Any:
        if not isinstance(value, list):
            return value
        return "\n".join(_text_of(part, index) for index, part in enumerate(value))

    def for_template(self) -> dict[str, Any]:
        """The message as a dict. Empty `tool_calls` are left out: templates test for the key."""
        left_out = {"reasoning", "reasoning_content", *([] if self.tool_calls else ["tool_calls"])}
        message = self.model_dump(exclude=left_out)
        if thoughts := self.reasoning or self.reasoning_content:
            message |= dict.fromkeys(THOUGHT_FIELDS, thoughts)
        return message


def _text_of(part: Any, index: int) -> str:
    kind = part.get("type", "text") if isinstance(part, dict) else None
    text = part.get("refusal" if kind == "refusal" else "text") if kind else None
    if isinstance(text, str):
        return text
    if kind in ("text", "refusal"):
        raise ValueError(f"part {index} needs a string as its {kind!r}")
    raise ValueError(
        f"part {index} is of type {kind!r:.40}, but only 'text' and 'refusal' are supported"
    )


class JsonSchema(BaseModel):
    """The schema that the answer must follow."""

    name: str | None = None
    schema_: Schema = Field(alias="schema")
    strict: bool | None = None

    _limit_schema_size = field_validator("schema_")(_check_schema_size)


class ResponseFormat(BaseModel):
    """Whether the answer is free text, any JSON object, or JSON that follows a schema."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if self.type == "json_schema" and not self.json_schema:
            raise ValueError("the type 'json_schema' needs the field json_schema")
        return self
