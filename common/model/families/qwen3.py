"""Reads the `config.json` of Qwen3, which is Qwen2's with another default for `head_dim`."""

from kvrelay.common.model.config import ModelConfig
from kvrelay.common.model.config_values import RawConfig
from kvrelay.common.model.families import qwen2

_DEFAULTS = {"head_dim": 128}


def read_config(raw: RawConfig) -> ModelConfig:
    return qwen2.read_config(_DEFAULTS | raw)
