"""Tools with `defer_loading`, which a client reveals in the middle of a conversation.

The list of tools is at the top of the prompt, so adding a tool there would lose the cached prefix.
A deferred tool therefore stays out of the list, and is described where the client first names it.
"""

from kvrelay.router.api.agents.messages.body import ClientTool
from kvrelay.router.output.call_writer import to_json
from kvrelay.router.request.body.bodies import ChatBody
from kvrelay.router.request.body.chat_fields import Function, Tool


class DeferredTools:
    """The deferred tools of one request."""

    def __init__(self, tools: list[ClientTool]) -> None:
        """If every tool has `defer_loading`, the flag is ignored.

        A template teaches the model the call format only when the prompt lists at least one tool.
        """
        deferred = {tool.name: tool for tool in tools if tool.defer_loading}
        self._not_described = deferred if len(deferred) < len(tools) else {}
        self.names = frozenset(self._not_described)

    def reveal(self, name: str) -> str:
        """The text for a mention of a tool. Only the first mention has the tool's definition."""
        text = f"You can now call the tool {name}."
        if tool := self._not_described.pop(name, None):
            definition = {"description": tool.description or "", "parameters": tool.input_schema}
            text += f"\n{to_json({'name': name, **definition})}"
        return text


class ChatWithDeferredTools(ChatBody):
    """A chat request in which the model may call tools that the prompt does not list."""

    _deferred_names: frozenset[str] = frozenset()

    def defer(self, tools: DeferredTools) -> None:
        self._deferred_names = tools.names

    @property
    def offered_tools(self) -> list[Tool]:
        deferred = self._deferred_names
        return [tool for tool in super().offered_tools if tool.function.name not in deferred]

    @property
    def callable_functions(self) -> dict[int, Function]:
        with_all_listed = ChatBody.model_construct(tools=self.tools, tool_choice=self.tool_choice)
        return with_all_listed.callable_functions
