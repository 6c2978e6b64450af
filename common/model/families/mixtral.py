"""Reads the `config.json` of Mixtral, which is Mistral with experts in place of each MLP."""

from dataclasses import replace

from kvrelay.common.model.config import ModelConfig
from kvrelay.common.model.config_values import RawConfig
from kvrelay.common.model.families import mistral
from kvrelay.common.model.families.base import read_experts

_DEFAULTS = {
    "sliding_window": None,
    "rope_theta": 1e6,
    "rms_norm_eps": 1e-5,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}


def read_config(raw: RawConfig) -> ModelConfig:
    raw = _DEFAULTS | raw
    experts = read_experts(raw, "num_local_experts", "intermediate_size")
    return replace(mistral.read_config(raw), experts=experts)
