"""The ways in which model families write tool calls, one file for each. Start at `base.py`.

`json_syntax.py` and `xml_syntax.py` read what several formats share. To add a format, write its
file, list it in `TOOL_FORMATS`, and list its name in `TOOL_CALL_PARSER_NAMES` of
common/config/settings.py.
"""

from kvrelay.router.output.tool_formats.deepseek_v3 import DEEPSEEK_V3, DEEPSEEK_V31
from kvrelay.router.output.tool_formats.deepseek_v32 import DEEPSEEK_V32
from kvrelay.router.output.tool_formats.gemma import GEMMA
from kvrelay.router.output.tool_formats.gpt_oss import GPT_OSS
from kvrelay.router.output.tool_formats.granite import GRANITE
from kvrelay.router.output.tool_formats.hermes import HERMES
from kvrelay.router.output.tool_formats.llama import LLAMA
from kvrelay.router.output.tool_formats.mistral import MISTRAL, MISTRAL_LIST
from kvrelay.router.output.tool_formats.qwen3_coder import QWEN3_CODER

# By the name that --tool-call-parser takes, in the order in which the router tries to detect them.
TOOL_FORMATS = {
    "hermes": HERMES,
    "qwen3_coder": QWEN3_CODER,
    "mistral": MISTRAL,
    "mistral_list": MISTRAL_LIST,
    "deepseek_v3": DEEPSEEK_V3,
    "deepseek_v31": DEEPSEEK_V31,
    "deepseek_v32": DEEPSEEK_V32,
    "gemma4": GEMMA,
    "gpt_oss": GPT_OSS,
    "granite": GRANITE,
    "llama3_json": LLAMA,
}
