"""Reads the `config.json` of Granite: optional experts, and in Granite 4 also Mamba-2 layers."""

import math
from dataclasses import replace

from kvrelay.common.model.config import ModelConfig, RecurrentConfig, ScaleFactors
from kvrelay.common.model.config_values import (
    RawConfig,
    read_count,
    read_layer_types,
    read_optional_count,
    read_positive,
)
from kvrelay.common.model.families.base import read_decoder_config, read_experts, require_silu

_MOE_DEFAULTS = {"max_position_embeddings": 2048, "num_local_experts": 8, "num_experts_per_tok": 2}
_DEFAULTS = {
    "shared_intermediate_size": 1024,
    "mamba_n_heads": 128,
    "mamba_n_groups": 1,
    "mamba_d_state": 256,
    "mamba_d_conv": 4,
    "mamba_expand": 2,
}
# From the layer types of older checkpoints to those that transformers writes now.
_RENAMED_LAYER_TYPES = {"mamba": "linear_attention", "attention": "full_attention"}


def read_config(raw: RawConfig) -> ModelConfig:
    """Read Granite 4."""
    raw = _DEFAULTS | raw
    raw |= {"layer_types": _layer_types(raw)}
    config = read_moe_config(raw)
    has_rope = raw.get("position_embedding_type") == "rope"
    return replace(
        config,
        rope=config.rope if has_rope else config.rope | {"rope_type": "none"},
        recurrent=_read_mamba(raw),
    )


def read_moe_config(raw: RawConfig) -> ModelConfig:
    """Read a Granite whose layers all have attention, such as Granite 3's MoE models."""
    require_silu(raw)
    raw = _MOE_DEFAULTS | raw
    experts = None
    if raw["num_local_experts"]:
        experts = read_experts(raw, "num_local_experts", "intermediate_size")
        shared_width = read_optional_count(raw, "shared_intermediate_size")
        experts = replace(experts, shared_width=shared_width)
    else:  # Without routed experts, a layer's only MLP is the shared one.
        raw |= {"intermediate_size": read_count(raw, "shared_intermediate_size")}
    config = read_decoder_config(raw)
    return replace(
        config,
        experts=experts,
        scales=ScaleFactors(
            embedding=read_positive(raw, "embedding_multiplier", 1),
            query=read_positive(raw, "attention_multiplier", 1) * math.sqrt(config.head_dim),
            branch=read_positive(raw, "residual_multiplier", 1),
            logits=1 / read_positive(raw, "logits_scaling", 1),
        ),
    )


def _layer_types(raw: RawConfig) -> list[str]:
    listed = raw.get("layer_types") or raw.get("layers_block_type") or []
    types = [_RENAMED_LAYER_TYPES.get(name, name) for name in listed]
    if "full_attention" not in types:
        raise ValueError("a model with no attention among its layer_types is not supported")
    return types


def _read_mamba(raw: RawConfig) -> RecurrentConfig:
    types = read_layer_types(raw, "linear_attention", "full_attention")
    heads, groups = read_count(raw, "mamba_n_heads"), read_count(raw, "mamba_n_groups")
    width = read_count(raw, "mamba_expand") * read_count(raw, "hidden_size")
    head_dim, remainder = divmod(width, heads)
    if remainder or raw.get("mamba_d_head", "auto") not in ("auto", head_dim):
        raise ValueError("mamba_n_heads * mamba_d_head must be mamba_expand * hidden_size")
    if heads % groups:
        raise ValueError("mamba_n_groups must divide mamba_n_heads")
    # JSON has no infinity, so transformers writes {"__float__": "Infinity"}.
    limits = [
        float(limit.get("__float__", "nan") if isinstance(limit, dict) else limit)
        for limit in raw.get("time_step_limit") or (0, math.inf)
    ]
    if len(limits) != 2 or not 0 <= limits[0] <= limits[1]:
        raise ValueError(f"time_step_limit must be a least and a greatest step, not {limits}")
    return RecurrentConfig(
        layers=tuple(layer for layer, name in enumerate(types) if name == "linear_attention"),
        heads=heads,
        head_dim=head_dim,
        groups=groups,
        state_size=read_count(raw, "mamba_d_state"),
        taps=read_count(raw, "mamba_d_conv"),
        time_step_limit=(limits[0], limits[1]),
    )
