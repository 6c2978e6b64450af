"""Reads the `config.json` of Llama, and of models that share its architecture, such as SmolLM2."""

from kvrelay.common.model.config import ModelConfig
from kvrelay.common.model.config_values import RawConfig
from kvrelay.common.model.families.base import read_decoder_config, require_silu

_DEFAULTS = {"max_position_embeddings": 2048}


def read_config(raw: RawConfig) -> ModelConfig:
    require_silu(raw)
    return read_decoder_config(_DEFAULTS | raw)
