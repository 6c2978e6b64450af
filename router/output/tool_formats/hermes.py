"""The Hermes format, which Qwen uses too: each call is JSON in `<tool_call>` tags.

It is also the format that the router teaches to a model whose chat template knows no tools.
"""

from kvrelay.router.output.tool_formats.base import ToolFormat
from kvrelay.router.output.tool_formats.json_syntax import read_json_call

HERMES = ToolFormat(
    opener="<tool_call>",
    prefix="\n",
    head='{"name": "%s", "arguments": ',
    tail="}",
    separator="\n</tool_call>\n<tool_call>\n",
    suffix="\n",
    closer="</tool_call>",
    markers=("<tool_call>", "</tool_call>"),
    read_call=read_json_call,
    call_start="{",
    probe='<tool_call>{"name":"probe","arguments":{"x"',
)
