"""Llama 3's format: the whole answer is a call in JSON, with its arguments under "parameters"."""

from kvrelay.router.output.call_writer import CallWriter
from kvrelay.router.output.text_reader import Reading, TextReader
from kvrelay.router.output.tool_formats.base import ToolFormat
from kvrelay.router.output.tool_formats.json_syntax import read_json_call


def _read_call(reader: TextReader, call: CallWriter) -> Reading[None]:
    yield from reader.accept("<|python_tag|>")  # Shown only if the request keeps special tokens.
    yield from read_json_call(reader, call)


LLAMA = ToolFormat(
    head='{"name": "%s", "parameters": ',
    tail="}",
    markers=(),
    read_call=_read_call,
    call_start="{",
    probe='{"name":"probe","parameters":{"x"',
)
