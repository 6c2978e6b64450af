"""Reads the JSON in tool calls. `ToolCallParser` validates the arguments when a call ends."""

import re
from typing import Any

import msgspec

from kvrelay.router.output.call_writer import CallWriter, to_json
from kvrelay.router.output.text_reader import Reading, Sink, TextReader, UnexpectedTextError

SCALAR_CHARACTERS = re.compile(r"[\w.+-]*")
_PLAIN_STRING_CHARACTERS = re.compile(r'[^"\\\x00-\x1f]*')
_CHARACTERS_BETWEEN_STRINGS = re.compile(r"[ \t\r\n0-9,:.+\-Eaeflnrstu]*")
_ARGUMENT_KEYS = ("arguments", "parameters")


def read_json_call(reader: TextReader, call: CallWriter) -> Reading[None]:
    """Read `{"name": ..., "arguments": ...}`, with its keys in any order."""
    arguments: Any = None
    is_written = False
    yield from reader.expect("{")
    while True:
        key = yield from read_value(reader)
        yield from reader.expect(":")
        yield from reader.skip_whitespace()
        is_arguments = key in _ARGUMENT_KEYS and not (is_written or arguments)
        if is_arguments and call.name and (yield from reader.peek("{")):
            yield from copy_value(reader, call.write)
            is_written = True
        else:
            value = yield from read_value(reader)
            if is_arguments:
                arguments = value
            elif key == "name" and not call.name:
                call.begin(value)
        if (yield from reader.expect(",", "}")) == "}":
            break
    if not call.name:
        raise UnexpectedTextError
    if not is_written:  # The arguments came before the name, are JSON in a string, or are absent.
        arguments = arguments or {}
        call.write(arguments if isinstance(arguments, str) else _encode(arguments))


def read_value(reader: TextReader) -> Reading[Any]:
    pieces: list[str] = []
    yield from copy_value(reader, pieces.append)
    try:
        return msgspec.json.decode("".join(pieces))
    except (msgspec.DecodeError, RecursionError):
        raise UnexpectedTextError from None


def copy_value(reader: TextReader, sink: Sink) -> Reading[None]:
    """Copy one JSON value unvalidated. Raise at a character that cannot occur outside strings."""
    yield from reader.skip_whitespace()
    if not (yield from reader.peek('"', "{", "[")):
        sink((yield from reader.read_word(SCALAR_CHARACTERS)))
        return
    depth = 0
    while True:
        sink(character := (yield from reader.expect(*'"{[]}')))
        if character == '"':
            yield from _copy_rest_of_string(reader, sink)
        else:
            depth += 1 if character in "{[" else -1
        if not depth:
            return
        yield from reader.copy_run(_CHARACTERS_BETWEEN_STRINGS, sink)


def _copy_rest_of_string(reader: TextReader, sink: Sink) -> Reading[None]:
    """Copy up to the closing quote. A raw newline or tab has only one meaning, so escape it."""
    while True:
        yield from reader.copy_run(_PLAIN_STRING_CHARACTERS, sink)
        character = yield from reader.read_character()
        if character == "\\":
            sink(character + (yield from reader.read_character()))
        elif character == '"':
            sink(character)
            return
        else:
            sink(to_json(character)[1:-1])


def _encode(value: Any) -> str:
    try:
        return msgspec.json.encode(value).decode()
    except RecursionError:
        raise UnexpectedTextError from None
