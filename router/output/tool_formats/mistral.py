"""Mistral's format: `[TOOL_CALLS]`, then a JSON list of calls."""

from kvrelay.router.output.tool_formats.base import ToolFormat

MISTRAL = ToolFormat(
    opener="[TOOL_CALLS]", prefix="[", suffix="]", separator=", ", has_short_ids=True
)
