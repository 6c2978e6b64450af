"""Llama 3's format: the whole answer is one call, with its arguments under "parameters"."""

from kvrelay.router.output.tool_formats.base import ToolFormat

LLAMA = ToolFormat(arguments_key="parameters")
