"""Reads the `config.json` of Qwen3.5, a hybrid of Gated DeltaNet and attention layers."""

from dataclasses import replace

from kvrelay.common.model.config import ModelConfig, RecurrentConfig
from kvrelay.common.model.config_values import (
    RawConfig,
    periodic_layer_types,
    read_count,
    read_layer_types,
)
from kvrelay.common.model.families.base import read_decoder_config, read_experts, require_silu

_DEFAULTS = {
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_MOE_DEFAULTS = {"num_key_value_heads": 2, "num_experts_per_tok": 8}


def read_config(raw: RawConfig) -> ModelConfig:
    """RoPE's `mrope_section` is ignored, since its three positions are all equal for text."""
    require_silu(raw)
    raw = _DEFAULTS | raw
    config = read_decoder_config(raw, allows_partial_rope=True)
    return replace(config, recurrent=_read_delta_net(raw))


def read_moe_config(raw: RawConfig) -> ModelConfig:
    """Read the variant that has routed experts and one shared expert in place of each MLP."""
    raw = _MOE_DEFAULTS | raw
    shared_width = read_count(raw, "shared_expert_intermediate_size")
    experts = read_experts(raw, "num_experts", "moe_intermediate_size")
    config = read_config(raw | {"intermediate_size": shared_width})
    return replace(config, experts=replace(experts, shared_width=shared_width))


def _read_delta_net(raw: RawConfig) -> RecurrentConfig:
    period = read_count(raw, "full_attention_interval", 4)
    listed = {"layer_types": periodic_layer_types(raw, period, "linear_attention")}
    types = read_layer_types(raw | listed, "linear_attention", "full_attention")
    if "full_attention" not in types:
        raise ValueError("a model with no attention among its layer_types is not supported")
    shape = RecurrentConfig(
        layers=tuple(layer for layer, name in enumerate(types) if name == "linear_attention"),
        heads=read_count(raw, "linear_num_value_heads"),
        head_dim=read_count(raw, "linear_value_head_dim"),
        groups=read_count(raw, "linear_num_key_heads"),
        state_size=read_count(raw, "linear_key_head_dim"),
        taps=read_count(raw, "linear_conv_kernel_dim"),
        kind="delta_net",
    )
    if shape.heads % shape.groups:
        raise ValueError("linear_num_key_heads must divide linear_num_value_heads")
    return shape
