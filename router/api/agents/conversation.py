"""Builds the messages of a chat request from the smaller items that both APIs send."""

from dataclasses import dataclass, field
from typing import Any

# Shown in place of an image or a file that a tool returned. A 400 would end the agent's
# session, because the result stays in the history of every later request.
OMITTED_MEDIA = "[An image or a file was left out here. You can read only text.]"


@dataclass
class _Turn:
    role: str
    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[dict[str, Any]] = field(default_factory=list)
    call_id: str = ""  # The id of the call whose result a "tool" turn holds.

    def as_message(self) -> dict[str, Any]:
        message: dict[str, Any] = {"role": self.role, "content": _join(self.texts)}
        if self.role == "tool":
            message["tool_call_id"] = self.call_id
        if thoughts := _join(self.thoughts):
            message["reasoning"] = thoughts
        if self.calls:
            message["tool_calls"] = self.calls
        return message


class Conversation:
    """Joins neighboring items of one role into one message, as chat templates expect.

    A new item changes only the last message, so a conversation's prompts share their prefix.
    """

    def __init__(self) -> None:
        self._turns: list[_Turn] = []

    def add_text(self, role: str, text: str) -> None:
        """Add text from "system", "user" or "assistant".

        Many templates allow a system message only at the start, and moving later system text there
        would change the cached prefix. So that text joins the user's message or the tool result
        before it, or starts a user's message after the assistant's.
        """
        if role == "system":
            if not text:
                return
            last_role = self._turns[-1].role if self._turns else "system"
            role = "user" if last_role == "assistant" else last_role
        self._turn_of(role).texts.append(text)

    def add_thoughts(self, text: str) -> None:
        if text:
            self._turn_of("assistant").thoughts.append(text)

    def add_call(self, call_id: str, name: str, arguments: str | dict[str, Any]) -> None:
        call = {"id": call_id, "function": {"name": name, "arguments": arguments}}
        self._turn_of("assistant").calls.append(call)

    def add_result(self, call_id: str, texts: list[str]) -> None:
        self._turns.append(_Turn("tool", texts, call_id=call_id))

    def messages(self) -> list[dict[str, Any]]:
        return [turn.as_message() for turn in self._turns]

    def _turn_of(self, role: str) -> _Turn:
        if not self._turns or self._turns[-1].role != role:
            self._turns.append(_Turn(role))
        return self._turns[-1]


def _join(texts: list[str]) -> str:
    return "\n\n".join(filter(None, texts))
