"""The format of Granite 3.1 to 3.3. Granite 4 uses the Hermes format instead.

    <|tool_call|>[{"name": NAME, "arguments": {...}}, ...]

The chat template lists the tools and asks for this format, but does not write earlier calls.
"""

from kvrelay.router.output.call_writer import CallWriter
from kvrelay.router.output.text_reader import Reading, TextReader
from kvrelay.router.output.tool_formats.base import ToolFormat
from kvrelay.router.output.tool_formats.json_syntax import read_json_call


def _read_call(reader: TextReader, call: CallWriter) -> Reading[None]:
    yield from reader.skip_whitespace()
    yield from reader.accept("[")
    yield from read_json_call(reader, call)


GRANITE = ToolFormat(
    opener="<|tool_call|>",
    prefix="[",
    head='{"name": "%s", "arguments": ',
    tail="}",
    separator=", ",
    closer="]",
    markers=("<|tool_call|>",),
    read_call=_read_call,
    call_start="{",
    bare_start='{"name"',
    probe="<|tool_call|>followedbyaJSONlist",
)
