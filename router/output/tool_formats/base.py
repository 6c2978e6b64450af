"""The description of a tool-call format, from which both its parser and its grammar are built."""

import hashlib
import re
import secrets
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from kvrelay.router.output.call_writer import CallWriter, to_json
from kvrelay.router.output.text_reader import Reading, TextReader

NAME_CHARACTERS = re.compile(r"[A-Za-z0-9_.:/-]*")


@dataclass(frozen=True)
class ParameterSyntax:
    """How a format writes arguments one by one, with strings unescaped, instead of as JSON.

    A *head* is the text before a value, and a *tail* the text after it. In a head, `%s` stands for
    the parameter's name.
    """

    string_head: str
    string_tail: str
    json_head: str  # For a value of any other type, which is written as JSON.
    json_tail: str
    separator: str = ""
    start: str = ""
    end: str = ""
    if_empty: str = ""  # May stand between `start` and `end` in a call without arguments.
    is_sorted: bool = False  # The model was trained on arguments in alphabetical order.
    has_python_booleans: bool = False  # The model was trained on `True` and `False`.

    def write(self, arguments: Mapping[str, Any]) -> str:
        written = (
            self.string_head % name + value + self.string_tail
            if isinstance(value, str)
            else self.json_head % name + to_json(value) + self.json_tail
            for name, value in arguments.items()
        )
        return self.start + self.separator.join(written) + self.end


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """A block of calls is `opener prefix CALL separator CALL ... suffix closer`.

    Each CALL is `head ARGUMENTS tail`. A grammar allows exactly this text. `read_call` also accepts
    the variations that models write without a grammar.
    """

    opener: str = ""  # Without an opener, a call is recognized only at the start of the answer.
    before_opener: str = ""  # Blank lines that the model was trained to write before the opener.
    prefix: str = ""
    head: str  # `%s` stands for the function's name.
    parameters: ParameterSyntax | None = None  # None if ARGUMENTS is a JSON object.
    tail: str = ""
    separator: str | None = None  # None if the model makes one call at a time.
    suffix: str = ""
    closer: str = ""
    markers: tuple[str, ...]  # The parts of the format's text that may be special tokens.

    # Reads one call, after the opener or the previous call. Raises `UnexpectedTextError`.
    read_call: Callable[[TextReader, CallWriter], Reading[None]]
    call_start: str = ""  # How a further call in the same block begins.
    bare_start: str = ""  # After a malformed call, this text begins a call without an opener.
    may_omit_opener: bool = False  # `bare_start` begins a call even with no malformed call before.
    ends_the_reply: bool = False  # Whatever the model writes after a call is dropped.

    # Identifies the format for request/prompt/template_probe.py: part of what the chat template
    # writes for a sample call `probe(x=...)`, with all whitespace removed.
    probe: str
    has_short_ids: bool = False  # The chat template takes only ids of nine letters and digits.

    def write_call(self, name: str, arguments: Mapping[str, Any] | str) -> str:
        """A block with one call. `arguments` is a string if the call was cut short."""
        return self.write_calls([(name, arguments)])

    def write_calls(self, calls: Iterable[tuple[str, Mapping[str, Any] | str]]) -> str:
        """One block with all of `calls`, each of which is a name and its arguments."""
        texts = []
        for name, arguments in calls:
            if self.parameters and not isinstance(arguments, str):
                written = self.parameters.write(arguments)
            else:
                written = to_json(arguments)
            texts.append(self.head % name + written + self.tail)
        joined = (self.separator or "").join(texts)
        return self.opener + self.prefix + joined + self.suffix + self.closer

    def new_id(self) -> str:
        return self.fit_id(f"call_{secrets.token_hex(12)}")

    def fit_id(self, call_id: str) -> str:
        """Map a call's id to one that the chat template accepts. Equal ids stay equal."""
        if not self.has_short_ids or re.fullmatch("[A-Za-z0-9]{9}", call_id):
            return call_id
        return hashlib.sha256(call_id.encode()).hexdigest()[:9]
