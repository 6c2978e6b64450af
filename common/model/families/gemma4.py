"""Reads the `config.json` of Gemma 4's language model.

Its sliding-window and full-attention layers differ in their RoPE and in the shape of their heads.
The small models have per-layer embeddings and layers that share KV. One large model has experts.
"""

import math
from dataclasses import replace

from kvrelay.common.model.config import ExpertsConfig, HeadShape, ModelConfig, ScaleFactors
from kvrelay.common.model.config_values import (
    RawConfig,
    periodic_layer_types,
    read_count,
    read_layer_types,
    read_optional_count,
    read_positive,
    read_windows,
)
from kvrelay.common.model.families.base import read_decoder_config, read_experts, require_gelu

_DEFAULTS = {
    "vocab_size": 262144,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
    "sliding_window": 512,
    "vocab_size_per_layer_input": 262144,
    "hidden_size_per_layer_input": 256,
}
_HEAD_KEYS = {"head_dim", "num_key_value_heads"}
_DEFAULT_ROPE = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    "full_attention": {
        "rope_type": "proportional",
        "partial_rotary_factor": 0.25,
        "rope_theta": 1e6,
    },
}


def read_config(raw: RawConfig) -> ModelConfig:
    raw = _DEFAULTS | raw
    require_gelu(raw)
    if raw.get("use_bidirectional_attention") == "all":  # "vision" affects only images.
        raise ValueError("a use_bidirectional_attention of 'all' is not supported")
    # transformers gives the last layer full attention, whatever `layer_types` says.
    raw["layer_types"] = [*periodic_layer_types(raw, 6, "sliding_attention")[:-1], "full_attention"]
    types = read_layer_types(raw, "sliding_attention", "full_attention")
    full, window = (_read_for(raw, name) for name in ("full_attention", "sliding_attention"))
    per_layer_input_size = read_optional_count(raw, "hidden_size_per_layer_input")
    if per_layer_input_size and raw["vocab_size_per_layer_input"] != full.vocab_size:
        raise ValueError("a vocab_size_per_layer_input other than vocab_size is not supported")
    num_kv_shared_layers = read_optional_count(raw, "num_kv_shared_layers")
    if set(types[: max(len(types) - num_kv_shared_layers, 0)]) != set(types):
        raise ValueError("num_kv_shared_layers leaves a type of layer with no KV to share")
    has_cap = raw.get("final_logit_softcapping") is not None
    return replace(
        full,
        windows=read_windows(raw),
        window_rope=window.rope,
        window_heads=HeadShape(window.num_kv_heads, window.head_dim),
        max_positions=min(full.max_positions, window.max_positions),
        max_positions_is_scaled=True,
        experts=_read_experts(raw) if raw.get("enable_moe_block") else None,
        keys_are_values=bool(raw.get("attention_k_eq_v")),
        num_kv_shared_layers=num_kv_shared_layers,
        kv_shared_mlp_factor=2 if raw.get("use_double_wide_mlp") else 1,
        per_layer_input_size=per_layer_input_size,
        scales=ScaleFactors(
            embedding=math.sqrt(full.hidden_size),
            logit_cap=read_positive(raw, "final_logit_softcapping") if has_cap else 0.0,
        ),
    )


def read_unified_config(raw: RawConfig) -> ModelConfig:
    """Read the variant of Gemma 4 12B, which has neither per-layer embeddings nor experts."""
    defaults = {"max_position_embeddings": 262144, "sliding_window": 1024}
    return read_config(
        defaults | raw | {"hidden_size_per_layer_input": 0, "enable_moe_block": False}
    )


def _read_for(raw: RawConfig, layer_type: str) -> ModelConfig:
    """Read the model as if all its layers were of `layer_type`."""
    rope = (raw.get("rope_parameters") or _DEFAULT_ROPE).get(layer_type)
    rope_keys = {"rope_scaling": None, "rope_parameters": rope or _DEFAULT_ROPE[layer_type]}
    return read_decoder_config(raw | _head_keys(raw, layer_type) | rope_keys)


def _head_keys(raw: RawConfig, layer_type: str) -> RawConfig:
    """The keys in which layers of `layer_type` differ from the rest of `raw`.

    The published checkpoints have `global_` keys, which transformers saves as `per_layer_config`.
    """
    if "per_layer_config" in raw:
        by_layer = {int(layer): keys for layer, keys in (raw["per_layer_config"] or {}).items()}
        types = raw["layer_types"]
        found = [by_layer.get(n, {}) for n, name in enumerate(types) if name == layer_type] or [{}]
        if any(keys != found[0] for keys in found) or found[0].keys() - _HEAD_KEYS:
            raise ValueError(
                f"per_layer_config may only give all {layer_type} layers one head_dim and one "
                "num_key_value_heads"
            )
        return dict(found[0])
    if layer_type == "sliding_attention":
        return {}
    keys = {"head_dim": read_count(raw, "global_head_dim")}
    if raw.get("attention_k_eq_v") and raw.get("num_global_key_value_heads"):
        keys["num_key_value_heads"] = read_count(raw, "num_global_key_value_heads")
    return keys


def _read_experts(raw: RawConfig) -> ExpertsConfig:
    """A layer keeps its dense MLP beside the experts, so that MLP counts as the shared one."""
    experts = read_experts(raw, "num_experts", "moe_intermediate_size", "top_k_experts")
    return replace(experts, shared_width=read_count(raw, "intermediate_size"), activation="gelu")
