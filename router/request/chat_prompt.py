"""Renders a conversation and its tools as a prompt, even if the chat template knows no tools."""

import json
from typing import Any

from kvrelay.common.errors import InvalidRequestError
from kvrelay.router.output.tool_formats import FORMATS
from kvrelay.router.output.tool_formats.base import ToolFormat
from kvrelay.router.output.tool_formats.hermes import HERMES
from kvrelay.router.request.bodies import ChatBody
from kvrelay.router.request.tokenizer import Tokenizer

Messages = list[dict[str, Any]]

_TOOL_INSTRUCTIONS = """You can call these functions, each given as a line of JSON:
<tools>
{tools}
</tools>

To call one, write its name and arguments like this:
<tool_call>
{{"name": "the_function", "arguments": {{"an_argument": "its value"}}}}
</tool_call>"""


class ChatPromptRenderer:
    """Applies one model's chat template.

    At start-up it renders sample conversations to learn what the template supports. If the
    template has no tool format that we know, tools and calls are written into the messages' text
    in the Hermes format.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._native_format = self._detect_tool_format()
        self.tool_format = self._native_format or HERMES
        system = {"role": "system", "content": "probe_system"}
        sample = self._render_sample([system, {"role": "user", "content": "x"}])
        self._has_system_role = system["content"] in sample

    def render(self, body: ChatBody) -> str:
        messages = [message.for_template() for message in body.messages]
        tools = [
            tool.model_dump(exclude={"function": {"strict"}}, exclude_none=True)
            for tool in body.offered_tools
        ]
        if self._native_format:
            _fit_call_ids(messages, self._native_format)
            for tool in tools:  # These two fields are optional in the API, but not in templates.
                tool["function"].setdefault("description", "")
                tool["function"].setdefault("parameters", {"type": "object", "properties": {}})
        else:
            messages, tools = self._add_tool_instructions(_calls_as_text(messages), tools), []
        continues = bool(body.continue_final_message)
        return self._tokenizer.render_chat(
            messages,
            body.chat_template_kwargs,
            tools=tools or None,
            documents=body.documents or None,
            add_generation_prompt=body.add_generation_prompt is not False and not continues,
            continue_final_message=continues,
        )

    def _add_tool_instructions(self, messages: Messages, tools: list[dict[str, Any]]) -> Messages:
        """Describe the tools in the system message, or without that role in the first message."""
        if not tools:
            return messages
        instructions = _TOOL_INSTRUCTIONS.format(tools="\n".join(map(_to_json, tools)))
        first, *rest = messages
        if first["role"] == "system":
            return [{**first, "content": f"{first['content']}\n\n{instructions}"}, *rest]
        if self._has_system_role:
            return [{"role": "system", "content": instructions}, *messages]
        return [{**first, "content": f"{instructions}\n\n{first['content']}"}, *rest]

    def _detect_tool_format(self) -> ToolFormat | None:
        """The format in which the template writes calls. None unless it also lists the tools."""
        parameters = {"type": "object", "properties": {"x": {"type": "integer", "description": ""}}}
        function = {"name": "probe", "description": "probe_tool", "parameters": parameters}
        called = {"name": "probe", "arguments": {"x": 1}}
        call = {"id": "a" * 9, "type": "function", "function": called}
        messages: Messages = [
            {"role": "user", "content": "x"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": "x", "tool_call_id": call["id"]},
        ]
        text = self._render_sample(messages, [{"type": "function", "function": function}])
        if "probe_tool" not in text:
            return None
        return next((each for each in FORMATS if each.has_call(text, "probe", "x")), None)

    def _render_sample(self, messages: Messages, tools: list[dict[str, Any]] | None = None) -> str:
        """The template's text for a sample conversation, or "" if the template refuses it."""
        try:
            return self._tokenizer.render_chat(messages, tools=tools)
        except InvalidRequestError:
            return ""


def _to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _fit_call_ids(messages: Messages, tool_format: ToolFormat) -> None:
    """Replace, in place, the ids of calls and results with ids that the template accepts."""
    for message in messages:
        for call in message.get("tool_calls", []):
            call["id"] = tool_format.fit_id(call["id"] or "")
        if isinstance(call_id := message.get("tool_call_id"), str):
            message["tool_call_id"] = tool_format.fit_id(call_id)


def _calls_as_text(messages: Messages) -> Messages:
    """Write calls into the assistant's text, and each run of tool results as one user message."""
    turns: list[tuple[dict[str, Any], list[str]]] = []
    for message in messages:
        if message["role"] == "tool":
            if not turns or turns[-1][0]["role"] != "tool":
                turns.append((message, []))
            turns[-1][1].append(f"<tool_response>\n{message['content']}\n</tool_response>")
        else:
            calls = (_to_json(call["function"]) for call in message.pop("tool_calls", []))
            lines = [message["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
            turns.append((message, [line for line in lines if line]))
    return [
        ({"role": "user"} if message["role"] == "tool" else message) | {"content": "\n".join(lines)}
        for message, lines in turns
    ]
