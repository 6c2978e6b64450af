"""The last step of translating a request: from the fields of a chat request to a `ChatBody`."""

from collections.abc import Mapping
from typing import Any, TypeVar

from msgspec.json import encode

from kvrelay.common.errors import InvalidRequestError, KvrelayError
from kvrelay.router.api.agents.fields import AgentBody
from kvrelay.router.request.body.bodies import ChatBody

Chat = TypeVar("Chat", bound=ChatBody)


def to_chat_body(chat_type: type[Chat], body: AgentBody, **translated: Any) -> Chat:
    """Validate the chat request as if a client had sent it, so that every limit applies."""
    given = {name: value for name, value in translated.items() if value is not None}
    return chat_type.parse(encode({**body.common_chat_fields(), **given}))


def rename_field(error: KvrelayError, names: Mapping[str, str]) -> None:
    """Make an error about a field of the chat request name the field that the client sent.

    `names` maps paths in the chat request to paths in the client's. The longest match applies.
    """
    if not isinstance(error, InvalidRequestError) or not (param := error.param):
        return
    if matches := [path for path in names if f"{param}.".startswith(f"{path}.")]:
        error.param = names[max(matches, key=len)]
        if str(error).startswith(f"{param}:"):
            error.args = (error.param + str(error).removeprefix(param),)
