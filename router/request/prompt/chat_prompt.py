"""Renders a conversation and its tools as a prompt, even if the chat template knows no tools."""

from typing import Any

from kvrelay.router.output.call_writer import to_json
from kvrelay.router.request.body.bodies import ChatBody
from kvrelay.router.request.prompt import history
from kvrelay.router.request.prompt.template_probe import TemplateTraits
from kvrelay.router.request.prompt.tokenizer import Tokenizer

Messages = list[dict[str, Any]]

_TOOL_INSTRUCTIONS = """You can call these functions, each given as a line of JSON:
<tools>
{tools}
</tools>

To call one, write its name and arguments like this:
{example}"""
_THINKING_SWITCHES = ("enable_thinking", "thinking")  # Templates differ in the variable's name.


class ChatPromptRenderer:
    """Applies one model's chat template.

    Tools that the template does not list, and calls that it does not write in a known format, are
    written into the messages' text.
    """

    def __init__(self, tokenizer: Tokenizer, traits: TemplateTraits) -> None:
        self._tokenizer = tokenizer
        self._traits = traits

    def render(self, body: ChatBody) -> str:
        traits = self._traits
        messages = [message.for_template() for message in body.messages]
        if not traits.takes_later_system_messages:
            messages = history.fold_system_messages(messages)
        messages = history.results_in_call_order(messages)
        tools = [
            tool.model_dump(exclude={"function": {"strict"}}, exclude_none=True)
            for tool in body.offered_tools
        ]
        if traits.writes_calls:
            as_text = traits.takes_arguments_as_text
            messages = history.fit_calls(messages, traits.tool_format, arguments_as_text=as_text)
        elif traits.lists_tools:
            history.calls_into_content(messages, traits.tool_format)
        else:
            messages = history.calls_as_text(messages, traits.tool_format)
        if traits.lists_tools:
            for tool in tools:  # These two fields are optional in the API, but not in templates.
                tool["function"].setdefault("description", "")
                tool["function"].setdefault("parameters", {"type": "object", "properties": {}})
        else:
            messages, tools = self._add_tool_instructions(messages, tools), []
        if traits.takes_thoughts_as_part:
            history.thoughts_as_parts(messages)
        if traits.takes_preamble_as_thoughts:
            history.preambles_as_thoughts(messages)
        continues = bool(body.continue_final_message)
        return self._tokenizer.render_chat(
            messages,
            _template_variables(body),
            tools=tools or None,
            documents=body.documents or None,
            add_generation_prompt=body.add_generation_prompt is not False and not continues,
            continue_final_message=continues,
        )

    def _add_tool_instructions(self, messages: Messages, tools: list[dict[str, Any]]) -> Messages:
        """Describe the tools in the system message, or else in the first message's text."""
        if not tools:
            return messages
        example = self._traits.tool_format.write_call("the_function", {"an_argument": "its value"})
        lines = "\n".join(map(to_json, tools))
        instructions = _TOOL_INSTRUCTIONS.format(tools=lines, example=example)
        first, *rest = messages
        if first["role"] == "system":
            return [{**first, "content": f"{first['content']}\n\n{instructions}"}, *rest]
        if self._traits.has_system_role:
            return [{"role": "system", "content": instructions}, *messages]
        return [{**first, "content": f"{instructions}\n\n{first['content']}"}, *rest]


def _template_variables(body: ChatBody) -> dict[str, Any]:
    """The variables that `reasoning_effort` implies, overridden by `chat_template_kwargs`."""
    given: dict[str, Any] = body.chat_template_kwargs or {}
    if not (effort := body.reasoning_effort):
        return given
    implied: dict[str, Any] = {"reasoning_effort": effort}
    if given.keys().isdisjoint(_THINKING_SWITCHES):
        implied |= dict.fromkeys(_THINKING_SWITCHES, effort != "none")
    return implied | given
