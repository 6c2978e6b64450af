"""Reads the `config.json` of gpt-oss: attention sinks, sliding windows, and experts."""

from dataclasses import replace

from kvrelay.common.model.config import ModelConfig
from kvrelay.common.model.config_values import (
    RawConfig,
    periodic_layer_types,
    read_positive,
    read_windows,
)
from kvrelay.common.model.families.base import read_decoder_config, read_experts

_DEFAULTS = {
    "torch_dtype": "bfloat16",  # The published checkpoints name no dtype.
    "num_key_value_heads": 8,
    "head_dim": 64,
    "sliding_window": 128,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000.0,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
}
_DEFAULT_ROPE = {
    "rope_type": "yarn",
    "factor": 32.0,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


def read_config(raw: RawConfig) -> ModelConfig:
    raw = _DEFAULTS | raw
    raw |= {
        "rope_parameters": raw.get("rope_parameters") or _DEFAULT_ROPE,
        "layer_types": periodic_layer_types(raw, 2, "sliding_attention"),
    }
    experts = replace(
        read_experts(raw, "num_local_experts", "intermediate_size"),
        activation="clamped_swiglu",
        swiglu_alpha=read_positive(raw, "swiglu_alpha", 1.702),
        swiglu_limit=read_positive(raw, "swiglu_limit", 7.0),
    )
    config = read_decoder_config(raw)
    return replace(config, windows=read_windows(raw), experts=experts, has_attention_sinks=True)
