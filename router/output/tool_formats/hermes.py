"""The Hermes format, which Qwen uses too: each call between `<tool_call>` and `</tool_call>`.

It is also the format that the router teaches to a model whose chat template knows no tools.
"""

from kvrelay.router.output.tool_formats.base import ToolFormat

HERMES = ToolFormat(
    opener="<tool_call>",
    closer="</tool_call>",
    prefix="\n",
    suffix="\n",
    separator="\n</tool_call>\n<tool_call>\n",
)
