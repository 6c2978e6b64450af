"""Separates tool calls from prose in a model's text, as the text arrives.

The *opener* and the *closer* are the markers around a call, such as `<tool_call>` and
`</tool_call>`. To *announce* a call is to emit its first delta, which carries its id and name.
"""

from collections.abc import Callable, Collection
from typing import Any

import msgspec

from kvrelay.router.output.delta import ToolCallDelta
from kvrelay.router.output.tool_formats.base import ToolFormat

_WHITESPACE = " \t\r\n"
_ARGUMENT_KEYS = ("arguments", "parameters")
_MAX_GAP_CHARS = 64  # The most characters from the start of an opener to the "{" of its call.


class ToolCallParser:
    """A state machine over one choice's characters, so token boundaries do not affect the result.

    Its states are the methods `_in_prose`, `_in_gap` (after an opener), `_in_object` (in a call's
    JSON) and `_after_call`. What looks like a call but is not JSON, or names no offered tool, is
    passed on as prose.
    """

    def __init__(
        self,
        tool_format: ToolFormat,
        names: Collection[str],
        *,
        parallel: bool,
        is_forced: bool = False,
    ) -> None:
        """`parallel` allows several calls. `is_forced` says that a grammar allows only calls.

        A forced call that is cut off before its name is dropped, instead of becoming prose.
        """
        self.num_calls = 0
        self.is_done = False  # Only one call is allowed, and it is complete.
        self._format = tool_format
        self._names = names
        self._parallel = parallel
        self._is_forced = is_forced
        self._state: Callable[[str], None] = self._in_prose if tool_format.opener else self._in_gap
        self._held = ""  # All or part of a marker, which becomes prose if no call follows.
        # The JSON object that is being read.
        self._object: list[str] = []  # The object's characters, until it is announced as a call.
        self._depth = 0
        self._in_string = self._escaped = False
        self._tried_early_announce = self._announced = self._in_arguments = False
        # What the current call of `add` will return.
        self._prose: list[str] = []
        self._deltas: list[ToolCallDelta] = []

    @property
    def has_whole_calls(self) -> bool:
        """Whether there is a call, and no call's arguments are cut off."""
        return self.num_calls > 0 and not self._in_arguments

    def add(self, text: str, *, is_last: bool = False) -> tuple[str, list[ToolCallDelta]]:
        """Take more text. Return the prose and the pieces of calls that are certain by now."""
        for character in text:
            if not self.is_done:
                self._state(character)
        if is_last and not self._is_forced and self._state != self._after_call:
            self._fall_back_to_prose()
        prose, deltas = "".join(self._prose), self._deltas
        self._prose, self._deltas = [], []
        return prose, deltas

    def _in_prose(self, character: str) -> None:
        held, opener = self._held + character, self._format.opener
        while not opener.startswith(held):
            self._prose.append(held[0])
            held = held[1:]
        self._held = held
        if opener and held == opener:
            self._state = self._in_gap

    def _in_gap(self, character: str) -> None:
        if character == "{":
            self._begin_object()
        elif character in _WHITESPACE + self._format.prefix and len(self._held) < _MAX_GAP_CHARS:
            self._held += character
        else:
            self._fall_back_to_prose()
            self._in_prose(character)

    def _after_call(self, character: str) -> None:
        opener, closer, held = self._format.opener, self._format.closer, self._held + character
        is_filler = not self._held and character in f"{_WHITESPACE},;{self._format.suffix}"
        if held == "{":
            self._begin_object()
        elif held == opener:
            self._held, self._state = held, self._in_gap
        elif held == closer or is_filler:
            self._held = ""
        elif opener.startswith(held) or closer.startswith(held):
            self._held = held
        else:
            self._fall_back_to_prose()
            self._in_prose(character)

    def _begin_object(self) -> None:
        self._object, self._depth, self._state = ["{"], 1, self._in_object
        self._tried_early_announce = self._announced = False

    def _in_object(self, character: str) -> None:
        if self._in_string:
            self._in_string = self._escaped or character != '"'
            self._escaped = not self._escaped and character == "\\"
        elif character == '"':
            self._in_string = True
        elif character in "{[":
            if character == "{" and self._depth == 1 and not self._tried_early_announce:
                self._try_early_announce()
            self._depth += 1
        elif character in "}]":
            self._depth -= 1
        if self._in_arguments:
            if not self._deltas:
                self._deltas.append(ToolCallDelta(self.num_calls - 1))
            self._deltas[-1].arguments += character
            self._in_arguments = self._depth > 1
        elif not self._announced:
            self._object.append(character)
        if not self._depth:
            self._end_object()

    def _try_early_announce(self) -> None:
        """At the arguments' "{": if the name came first, announce the call and stream the rest."""
        self._tried_early_announce = True
        call = self._parse_call("".join(self._object) + "{}}")
        if call and next(reversed(call)) in _ARGUMENT_KEYS:
            self._announce(call["name"], "")
            self._in_arguments = True

    def _end_object(self) -> None:
        if not self._announced and (call := self._parse_call("".join(self._object))):
            given: Any = next((call[key] for key in _ARGUMENT_KEYS if call.get(key)), {})
            arguments = given if isinstance(given, str) else msgspec.json.encode(given).decode()
            self._announce(call["name"], arguments)
        if self._announced:
            self._state, self.is_done = self._after_call, not self._parallel
        else:
            self._fall_back_to_prose()

    def _parse_call(self, text: str) -> dict[str, Any] | None:
        """The JSON object in `text`, if it is valid and names an offered tool."""
        try:
            call: dict[str, Any] = msgspec.json.decode(text)
        except (msgspec.DecodeError, RecursionError):
            return None
        return call if isinstance(name := call.get("name"), str) and name in self._names else None

    def _announce(self, name: str, arguments: str) -> None:
        """Emit a call's first delta. From here on, its text can no longer become prose."""
        self._deltas.append(ToolCallDelta(self.num_calls, arguments, self._format.new_id(), name))
        self.num_calls += 1
        self._held, self._object, self._announced = "", [], True

    def _fall_back_to_prose(self) -> None:
        self._prose += [self._held, *self._object]
        self._held, self._object, self._state = "", [], self._in_prose
