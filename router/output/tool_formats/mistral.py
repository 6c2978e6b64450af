"""Mistral's two formats. One function reads both, but a grammar allows only the template's.

[TOOL_CALLS]NAME[ARGS]{...}[TOOL_CALLS]NAME[CALL_ID]ID[ARGS]{...}
[TOOL_CALLS][{"name": NAME, "arguments": {...}}, ...]
"""

from kvrelay.router.output.call_writer import CallWriter
from kvrelay.router.output.text_reader import Reading, TextReader
from kvrelay.router.output.tool_formats.base import NAME_CHARACTERS, ToolFormat
from kvrelay.router.output.tool_formats.json_syntax import copy_value, read_json_call

_MARKERS = ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]")


def _read_call(reader: TextReader, call: CallWriter) -> Reading[None]:
    yield from reader.skip_whitespace()
    if (yield from reader.accept("[")) or (yield from reader.peek("{")):
        yield from read_json_call(reader, call)
        return
    call.begin((yield from reader.read_word(NAME_CHARACTERS)))
    if (yield from reader.accept("[CALL_ID]")):
        yield from reader.read_word(NAME_CHARACTERS)  # Skip the model's id: it may not be unique.
    if not (yield from reader.peek("{")):
        yield from reader.expect("[ARGS]")
    yield from copy_value(reader, call.write)


MISTRAL = ToolFormat(
    opener="[TOOL_CALLS]",
    head="%s[ARGS]",
    separator="[TOOL_CALLS]",
    markers=_MARKERS,
    read_call=_read_call,
    call_start="{",
    probe="[TOOL_CALLS]probe[",
    has_short_ids=True,
)

MISTRAL_LIST = ToolFormat(
    opener="[TOOL_CALLS]",
    prefix="[",
    head='{"name": "%s", "arguments": ',
    tail="}",
    separator=", ",
    closer="]",
    markers=_MARKERS,
    read_call=_read_call,
    call_start="{",
    bare_start='{"name"',
    probe='[TOOL_CALLS][{"name":"probe"',
    has_short_ids=True,
)
