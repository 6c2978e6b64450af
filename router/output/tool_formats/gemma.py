"""Gemma 4's format: like JSON, but with bare keys, and with unescaped strings between two tokens.

<|tool_call>call:NAME{KEY:<|"|>TEXT<|"|>,KEY:[1,true]}<tool_call|>
"""

import re

from kvrelay.router.output.call_writer import CallWriter, to_json
from kvrelay.router.output.text_reader import Reading, TextReader, UnexpectedTextError
from kvrelay.router.output.tool_formats.base import NAME_CHARACTERS, ParameterSyntax, ToolFormat
from kvrelay.router.output.tool_formats.json_syntax import SCALAR_CHARACTERS, copy_value

_QUOTE = '<|"|>'
_KEY_CHARACTERS = re.compile(r"[^:{}<\n]*")
_MAX_DEPTH = 64


def _read_call(reader: TextReader, call: CallWriter) -> Reading[None]:
    yield from reader.expect("call:")
    call.begin((yield from reader.read_word(NAME_CHARACTERS)))
    yield from _read_value(reader, call, 0)


def _read_value(reader: TextReader, call: CallWriter, depth: int) -> Reading[None]:
    if depth > _MAX_DEPTH:
        raise UnexpectedTextError
    yield from reader.skip_whitespace()
    if bracket := (yield from reader.accept("{", "[")):
        yield from _read_items(reader, call, bracket, depth)
    elif not (yield from _read_string(reader, call)):
        word = yield from reader.read_word(SCALAR_CHARACTERS)
        call.write("null" if word == "None" else word)  # The template writes null as Python does.


def _read_items(reader: TextReader, call: CallWriter, bracket: str, depth: int) -> Reading[None]:
    """Read the rest of an object or an array."""
    end = "}" if bracket == "{" else "]"
    call.write(bracket)
    yield from reader.skip_whitespace()
    found = yield from reader.accept(end)
    while found != end:
        if bracket == "{":
            yield from reader.skip_whitespace()
            if not (yield from _read_string(reader, call)):
                call.write(to_json((yield from reader.read_word(_KEY_CHARACTERS)).rstrip()))
            yield from reader.expect(":")
            call.write(": ")
        yield from _read_value(reader, call, depth + 1)
        if (found := (yield from reader.expect(",", end))) == ",":
            call.write(", ")
    call.write(end)


def _read_string(reader: TextReader, call: CallWriter) -> Reading[bool]:
    """Read a string in Gemma's quotes or in JSON's, if one comes next."""
    if (yield from reader.peek('"')):
        yield from copy_value(reader, call.write)
        return True
    if not (yield from reader.peek("<")):
        return False
    yield from reader.expect(_QUOTE)
    call.write('"')
    yield from reader.copy_until((_QUOTE,), call.write_escaped)
    yield from reader.expect(_QUOTE)
    call.write('"')
    return True


GEMMA = ToolFormat(
    opener="<|tool_call>",
    head="call:%s",
    parameters=ParameterSyntax(
        string_head=f"%s:{_QUOTE}",
        string_tail=_QUOTE,
        json_head="%s:",
        json_tail="",
        separator=",",
        start="{",
        end="}",
        is_sorted=True,
    ),
    separator="<tool_call|><|tool_call>",
    closer="<tool_call|>",
    markers=("<|tool_call>", "<tool_call|>", _QUOTE),
    read_call=_read_call,
    probe="<|tool_call>call:probe{x:",
)
