"""Reads the `config.json` of Qwen2 and Qwen2.5, whose later layers may have a sliding window."""

from dataclasses import replace

from kvrelay.common.model.config import ModelConfig
from kvrelay.common.model.config_values import RawConfig, read_windows
from kvrelay.common.model.families.base import read_decoder_config, require_silu

_DEFAULTS = {
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,  # Despite its name, this is the first layer that has the window.
}


def read_config(raw: RawConfig) -> ModelConfig:
    require_silu(raw)
    raw = _DEFAULTS | raw
    config = read_decoder_config(raw)
    if not raw.get("use_sliding_window"):
        return config
    return replace(config, windows=read_windows(raw, raw["max_window_layers"]))
