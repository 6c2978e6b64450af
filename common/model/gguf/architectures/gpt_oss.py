"""The architecture "gpt-oss"."""

from kvrelay.common.model.config_values import RawConfig
from kvrelay.common.model.gguf.architectures.base import (
    read_decoder,
    read_experts,
    read_mlp,
    read_rope,
    read_windows,
)
from kvrelay.common.model.gguf.keys import ArchitectureKeys


def read_gpt_oss(keys: ArchitectureKeys, config: RawConfig) -> RawConfig:
    """The file lacks `swiglu_limit`. As in llama.cpp, the limit is that of the published models."""
    found = read_decoder("gpt_oss", keys, config) | read_mlp(keys) | read_experts(keys)
    keys.require("expert_feed_forward_length", found["intermediate_size"])
    # gpt-oss does not round YaRN's range, so that is the default for a file that does not say.
    found["rope_parameters"] = read_rope(keys, truncates_yarn=False)
    return found | read_windows(keys, config, 2)
