"""The tools of the Responses API, and their translation into the functions of a chat request.

A chat template knows only a flat list of functions with JSON arguments. So a tool in a namespace
gets the name `NAMESPACE__NAME`, and a custom tool, which takes free text, gets one string argument.
"""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple

import pydantic_core
from pydantic import BaseModel, BeforeValidator

from kvrelay.router.api.agents.fields import Items, by_type
from kvrelay.router.api.replies import Json
from kvrelay.router.request.body.bodies import field_error
from kvrelay.router.request.body.chat_fields import Schema, ToolName

CUSTOM_ARGUMENT = "input"


class FunctionTool(BaseModel):
    """A function that the model may call. `parameters` is the JSON schema of its arguments."""

    type: Literal["function"]
    name: ToolName
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None


class CustomFormat(BaseModel):
    """The grammar of a custom tool's text. The model is shown the grammar, but not held to it."""

    syntax: str = ""
    definition: str = ""


class CustomTool(BaseModel):
    """A tool that takes free text."""

    type: Literal["custom"]
    name: ToolName
    description: str | None = None
    format: CustomFormat | None = None


CallableTool = FunctionTool | CustomTool


class NamespaceTool(BaseModel):
    """A named group of tools."""

    type: Literal["namespace"]
    name: ToolName
    tools: Items[Annotated[CallableTool, by_type(CallableTool)]]


class WebSearchTool(BaseModel):
    """OpenAI's own search, which Codex offers by default. The model is not told of it."""

    type: Literal["web_search", "web_search_preview"]


_OfferedTool = CallableTool | NamespaceTool | WebSearchTool
OfferedTool = Annotated[_OfferedTool, by_type(_OfferedTool)]


class ChosenTool(BaseModel):
    """The tool that the model must call."""

    type: Literal["function", "custom"]
    name: ToolName
    namespace: ToolName | None = None

    def for_chat(self) -> Json:
        return {"type": "function", "function": {"name": flat_name(self.namespace, self.name)}}


class ChosenTools(BaseModel):
    """The tools that the model may call, or with the mode "required" must choose from."""

    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Items[ChosenTool]

    def for_chat(self) -> Json:
        allowed = {"mode": self.mode, "tools": [tool.for_chat() for tool in self.tools]}
        return {"type": "allowed_tools", "allowed_tools": allowed}


class ModeChoice(BaseModel):
    """Whether the model may, must or must not call a tool."""

    type: Literal["auto", "required", "none"]

    def for_chat(self) -> str:
        return self.type


_ToolChoice = ModeChoice | ChosenTool | ChosenTools
ToolChoice = Annotated[
    _ToolChoice,
    by_type(_ToolChoice),
    BeforeValidator(
        lambda value: {"type": value} if isinstance(value, str) else value,
        json_schema_input_type=Literal["auto", "required", "none"] | _ToolChoice,
    ),
]


class ToolEntry(NamedTuple):
    """Where a function of the chat request came from."""

    tool: CallableTool
    namespace: str | None
    path: str  # In the client's request, such as "tools.2.tools.0".

    @property
    def function_name(self) -> str:
        return flat_name(self.namespace, self.tool.name)

    def for_chat(self) -> Json:
        tool = self.tool
        function: Json = {"name": self.function_name, "description": tool.description}
        if isinstance(tool, FunctionTool):
            return {"function": function | {"parameters": tool.parameters, "strict": tool.strict}}
        text = {"type": "string", "description": "The text to give the tool."}
        if (grammar := tool.format) and grammar.definition:
            text["description"] += f" Its {grammar.syntax} grammar:\n{grammar.definition}"
        properties = {CUSTOM_ARGUMENT: text}
        parameters = {"type": "object", "properties": properties, "required": [CUSTOM_ARGUMENT]}
        return {"function": function | {"parameters": parameters}}


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def flatten_tools(tools: list[OfferedTool]) -> Iterator[ToolEntry]:
    if tools and all(isinstance(tool, WebSearchTool) for tool in tools):
        raise field_error("tools", "this server cannot search the web")
    for index, tool in enumerate(tools):
        if isinstance(tool, NamespaceTool):
            for inner_index, inner in enumerate(tool.tools):
                yield ToolEntry(inner, tool.name, f"tools.{index}.tools.{inner_index}")
        elif not isinstance(tool, WebSearchTool):
            yield ToolEntry(tool, None, f"tools.{index}")


def custom_input(arguments: str) -> str:
    """The `input` string in a custom tool's JSON arguments, or else the raw arguments."""
    try:
        parsed: Any = pydantic_core.from_json(arguments, allow_partial="trailing-strings")
    except ValueError:
        return arguments
    text = parsed.get(CUSTOM_ARGUMENT) if isinstance(parsed, dict) else None
    return text if isinstance(text, str) else arguments
