"""Tells tool calls from prose in a model's text, as it arrives."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import msgspec

from kvrelay.router.output.tool_formats.base import ToolFormat

_BLANKS = " \t\r\n"
_ARGUMENT_KEYS = ("arguments", "parameters")
_MAX_GAP = 64  # Characters between an opener and its call.


@dataclass
class ToolCallDelta:
    """More of a call's arguments. Its first delta also has the id and the name."""

    index: int
    arguments: str = ""
    id: str | None = None
    name: str | None = None


class ToolCallParser:
    """Looks at each character once, so the result does not depend on where tokens end.

    What looks like a call but is not JSON, or names no tool, is passed on as prose.
    """

    def __init__(
        self, form: ToolFormat, names: Collection[str], *, parallel: bool, is_forced: bool = False
    ) -> None:
        """If a call `is_forced`, there is no prose: a call cut before its name is dropped."""
        self._is_forced = is_forced
        self.num_calls = 0
        self.is_done = False  # It has the one call that is allowed.
        self._form, self._names, self._parallel = form, names, parallel
        self._step: Callable[[str], None] = self._in_prose if form.opener else self._in_gap
        self._held = ""  # All or part of a marker.
        self._object: list[str] = []  # The call so far, until it is announced.
        self._depth = 0
        self._in_string = self._escaped = False
        self._head_tried = self._announced = self._in_arguments = False
        self._prose: list[str] = []
        self._deltas: list[ToolCallDelta] = []

    @property
    def has_whole_calls(self) -> bool:
        return self.num_calls > 0 and not self._in_arguments

    def add(self, text: str, *, is_last: bool = False) -> tuple[str, list[ToolCallDelta]]:
        for character in text:
            if not self.is_done:
                self._step(character)
        if is_last and not self._is_forced and self._step != self._after_call:
            self._give_up()
        prose, deltas = "".join(self._prose), self._deltas
        self._prose, self._deltas = [], []
        return prose, deltas

    def _in_prose(self, character: str) -> None:
        held, opener = self._held + character, self._form.opener
        while not opener.startswith(held):
            self._prose.append(held[0])
            held = held[1:]
        self._held = held
        if opener and held == opener:
            self._step = self._in_gap

    def _in_gap(self, character: str) -> None:
        if character == "{":
            self._begin_object()
        elif character in _BLANKS + self._form.lead and len(self._held) < _MAX_GAP:
            self._held += character
        else:
            self._give_up()
            self._in_prose(character)

    def _after_call(self, character: str) -> None:
        form, held = self._form, self._held + character
        if held == "{":
            self._begin_object()
        elif held == form.opener:
            self._held, self._step = held, self._in_gap
        elif held == form.closer or (not self._held and character in f"{_BLANKS},;{form.trail}"):
            self._held = ""
        elif form.opener.startswith(held) or form.closer.startswith(held):
            self._held = held
        else:
            self._give_up()
            self._in_prose(character)

    def _begin_object(self) -> None:
        self._object, self._depth, self._step = ["{"], 1, self._in_object
        self._head_tried = self._announced = False

    def _in_object(self, character: str) -> None:
        if self._in_string:
            self._in_string = self._escaped or character != '"'
            self._escaped = not self._escaped and character == "\\"
        elif character == '"':
            self._in_string = True
        elif character in "{[":
            if character == "{" and self._depth == 1 and not self._head_tried:
                self._try_head()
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

    def _try_head(self) -> None:
        """If the name came first, the arguments can be passed on as they come."""
        self._head_tried = True
        head = self._read("".join(self._object) + "{}}")
        if head and next(reversed(head)) in _ARGUMENT_KEYS:
            self._announce(head["name"], "")
            self._in_arguments = True

    def _end_object(self) -> None:
        if not self._announced and (call := self._read("".join(self._object))):
            given: Any = next((call[key] for key in _ARGUMENT_KEYS if call.get(key)), {})
            text = given if isinstance(given, str) else msgspec.json.encode(given).decode()
            self._announce(call["name"], text)
        if self._announced:
            self._step, self.is_done = self._after_call, not self._parallel
        else:
            self._give_up()

    def _read(self, text: str) -> dict[str, Any] | None:
        try:
            call: dict[str, Any] = msgspec.json.decode(text)
        except (msgspec.DecodeError, RecursionError):
            return None
        return call if isinstance(name := call.get("name"), str) and name in self._names else None

    def _announce(self, name: str, arguments: str) -> None:
        self._deltas.append(ToolCallDelta(self.num_calls, arguments, self._form.new_id(), name))
        self.num_calls += 1
        self._held, self._object, self._announced = "", [], True

    def _give_up(self) -> None:
        self._prose += [self._held, *self._object]
        self._held, self._object, self._step = "", [], self._in_prose
