"""The ways in which model families write tool calls, one file for each.

A format is data (`base.py`), from which both the parser and the grammar are built. To add one,
write its file and list it in `FORMATS`. The router picks the first format in `FORMATS` that the
model's chat template uses.
"""

from kvrelay.router.output.tool_formats.hermes import HERMES
from kvrelay.router.output.tool_formats.llama import LLAMA
from kvrelay.router.output.tool_formats.mistral import MISTRAL

FORMATS = (HERMES, MISTRAL, LLAMA)
