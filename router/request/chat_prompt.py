"""A conversation and its tools as a prompt, whether or not the template knows of tools."""

import json
from typing import Any

from kvrelay.common.errors import InvalidRequestError
from kvrelay.router.output.tool_formats.base import FORMATS, HERMES, ToolFormat
from kvrelay.router.request.bodies import ChatBody
from kvrelay.router.request.tokenizer import Tokenizer

Messages = list[dict[str, Any]]

_TOOLS_NOTE = """You can call these functions, each given as a line of JSON:
<tools>
{tools}
</tools>

To call one, write its name and arguments like this:
<tool_call>
{{"name": "the_function", "arguments": {{"an_argument": "its value"}}}}
</tool_call>"""


class ChatPromptRenderer:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._own_format = self._find_format()
        self.tool_format = self._own_format or HERMES
        system = {"role": "system", "content": "probe_system"}
        shown = self._probe([system, {"role": "user", "content": "x"}])
        self._has_system_role = system["content"] in shown

    def render(self, body: ChatBody) -> str:
        messages = [message.for_template() for message in body.messages]
        tools = [
            tool.model_dump(exclude={"function": {"strict"}}, exclude_none=True)
            for tool in body.offered_tools
        ]
        if self._own_format:
            _fit_ids(messages, self._own_format)
            for function in (tool["function"] for tool in tools):  # Templates count on both.
                function.setdefault("description", "")
                function.setdefault("parameters", {"type": "object", "properties": {}})
        else:
            messages, tools = self._with_note(_spell_out_calls(messages), tools), []
        continues = bool(body.continue_final_message)
        return self._tokenizer.render_chat(
            messages,
            body.chat_template_kwargs,
            tools=tools or None,
            documents=body.documents or None,
            add_generation_prompt=body.add_generation_prompt is not False and not continues,
            continue_final_message=continues,
        )

    def _with_note(self, messages: Messages, tools: list[dict[str, Any]]) -> Messages:
        if not tools:
            return messages
        note = _TOOLS_NOTE.format(tools="\n".join(map(_dump, tools)))
        first, *rest = messages
        if first["role"] == "system":
            return [{**first, "content": f"{first['content']}\n\n{note}"}, *rest]
        if self._has_system_role:
            return [{"role": "system", "content": note}, *messages]
        return [{**first, "content": f"{note}\n\n{first['content']}"}, *rest]

    def _find_format(self) -> ToolFormat | None:
        """That in which the template writes a call, if it also shows the model its tools."""
        parameters = {"type": "object", "properties": {"x": {"type": "integer", "description": ""}}}
        function = {"name": "probe", "description": "probe_tool", "parameters": parameters}
        called = {"name": "probe", "arguments": {"x": 1}}
        call = {"id": "a" * 9, "type": "function", "function": called}
        messages: Messages = [
            {"role": "user", "content": "x"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": "x", "tool_call_id": call["id"]},
        ]
        text = self._probe(messages, [{"type": "function", "function": function}])
        shown = (form for form in FORMATS if form.is_shown_in(text, "probe"))
        return next(shown, None) if "probe_tool" in text else None

    def _probe(self, messages: Messages, tools: list[dict[str, Any]] | None = None) -> str:
        try:
            return self._tokenizer.render_chat(messages, tools=tools)
        except InvalidRequestError:
            return ""


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _fit_ids(messages: Messages, form: ToolFormat) -> None:
    for message in messages:
        for call in message.get("tool_calls", []):
            call["id"] = form.fit_id(call["id"] or "")
        if isinstance(answered := message.get("tool_call_id"), str):
            message["tool_call_id"] = form.fit_id(answered)


def _spell_out_calls(messages: Messages) -> Messages:
    """Calls become the assistant's text, and each run of results one message of the user's."""
    turns: list[tuple[dict[str, Any], list[str]]] = []
    for message in messages:
        if message["role"] == "tool":
            if not turns or turns[-1][0]["role"] != "tool":
                turns.append((message, []))
            turns[-1][1].append(f"<tool_response>\n{message['content']}\n</tool_response>")
        else:
            calls = (_dump(call["function"]) for call in message.pop("tool_calls", []))
            lines = [message["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
            turns.append((message, [line for line in lines if line]))
    return [
        ({"role": "user"} if message["role"] == "tool" else message) | {"content": "\n".join(lines)}
        for message, lines in turns
    ]
