"""Reads the `config.json` of Mistral, which is Llama with a sliding window."""

from dataclasses import replace

from kvrelay.common.model.config import ModelConfig
from kvrelay.common.model.config_values import RawConfig, read_windows
from kvrelay.common.model.families.base import read_decoder_config, require_silu

_DEFAULTS = {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096}


def read_config(raw: RawConfig) -> ModelConfig:
    require_silu(raw)
    raw = _DEFAULTS | raw
    return replace(read_decoder_config(raw), windows=read_windows(raw))
