"""The ways in which model families mark their thoughts. Start at `base.py`.

To add a format, list it in `REASONING_FORMATS`, and its name in `REASONING_PARSER_NAMES` of
common/config/settings.py.
"""

from kvrelay.router.output.reasoning_formats.gpt_oss import GPT_OSS_CHANNELS
from kvrelay.router.output.reasoning_formats.tags import GEMMA_THOUGHT, MISTRAL_THINK, THINK

# By the name that --reasoning-parser takes, in the order in which the router tries to detect them.
REASONING_FORMATS = {
    "gpt_oss": GPT_OSS_CHANNELS,
    "gemma4": GEMMA_THOUGHT,
    "think": THINK,
    "mistral": MISTRAL_THINK,
}
