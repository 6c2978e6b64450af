"""Turns the calls that a tool format reads into deltas, once each call is known to be good.

To *announce* a call is to emit its first delta, which carries its id and name. A stream cannot take
an announced call back. So a call is announced when it ends, unless a grammar rules out a malformed
call.
"""

import json
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from kvrelay.router.output.delta import ToolCallDelta
from kvrelay.router.output.text_reader import UnexpectedTextError

Schemas = Mapping[str, Mapping[str, Any]]  # The JSON schema of each function's arguments, by name.


def is_json(text: str) -> bool:
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


class CallWriter:
    """Collects one choice's tool calls as deltas, for `ToolCallParser`.

    For each call, the format's `read_call` calls `begin` once, and then `write`.
    """

    def __init__(self, schemas: Schemas, new_id: Callable[[], str], is_constrained: bool) -> None:
        self.is_constrained = is_constrained  # Whether a grammar holds the calls to their schemas.
        self.num_calls = 0
        self.name = ""  # The function's name in the call that is being read.
        self.is_announced = False
        self._schemas = schemas
        self._new_id = new_id
        self._arguments: list[str] = []
        self._deltas: list[ToolCallDelta] = []

    @property
    def schema(self) -> Mapping[str, Any]:
        return self._schemas[self.name]

    @property
    def has_whole_arguments(self) -> bool:
        arguments = "".join(self._arguments)
        return arguments.lstrip().startswith("{") and is_json(arguments)

    def begin(self, name: object) -> None:
        """Start a call. Raise `UnexpectedTextError` unless the function `name` may be called."""
        if not isinstance(name, str) or name not in self._schemas:
            raise UnexpectedTextError
        self.name = name

    def write(self, text: str) -> None:
        """Add to the JSON of the call's arguments."""
        self._arguments.append(text)
        if not self.is_announced:
            if self.is_constrained:
                self.announce()
        elif self._deltas:
            self._deltas[-1].arguments += text
        else:
            self._deltas.append(ToolCallDelta(self.num_calls - 1, text))

    def write_escaped(self, text: str) -> None:
        """Add `text` to a JSON string that has been opened."""
        self.write(msgspec.json.encode(text)[1:-1].decode())

    def announce(self) -> None:
        if not self.is_announced:
            arguments = "".join(self._arguments)
            self._deltas.append(ToolCallDelta(self.num_calls, arguments, self._new_id(), self.name))
            self.num_calls += 1
            self.is_announced = True

    def reset(self) -> None:
        """Get ready for the next call."""
        self.name, self.is_announced, self._arguments = "", False, []

    def pop_deltas(self) -> list[ToolCallDelta]:
        deltas, self._deltas = self._deltas, []
        return deltas
