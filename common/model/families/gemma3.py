"""Reads the `config.json` of Gemma 3, which mixes sliding-window and full-attention layers.

Each of the two types of layer has its own RoPE parameters.
"""

import math
from dataclasses import replace

from kvrelay.common.model.config import ModelConfig, ScaleFactors
from kvrelay.common.model.config_values import (
    RawConfig,
    periodic_layer_types,
    read_count,
    read_positive,
    read_rope,
    read_windows,
)
from kvrelay.common.model.families.base import read_decoder_config, require_gelu

_DEFAULTS = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
}
_UNSUPPORTED = "attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention"


def read_config(raw: RawConfig) -> ModelConfig:
    raw = _DEFAULTS | raw
    _refuse_unsupported(raw)
    with_full_rope, with_window_rope = _split_rope_parameters(raw)
    config = read_decoder_config(with_full_rope)
    window_rope, window_positions = read_rope(with_window_rope, config.head_dim)
    # Older checkpoints give no `layer_types`, only the period of the full-attention layers.
    period = read_count(raw, "sliding_window_pattern", 6)
    layer_types = periodic_layer_types(raw, period, "sliding_attention")
    return replace(
        config,
        windows=read_windows(raw | {"layer_types": layer_types}),
        window_rope=window_rope,
        max_positions=min(config.max_positions, window_positions),
        max_positions_is_scaled=True,
        scales=ScaleFactors(
            embedding=math.sqrt(config.hidden_size),
            query=math.sqrt(config.head_dim / read_positive(raw, "query_pre_attn_scalar")),
        ),
    )


def read_multimodal(raw: RawConfig) -> ModelConfig:
    """Read the language model of a checkpoint that also takes images. Only text is served."""
    tied = raw.get("tie_word_embeddings", True)
    overrides = {"model_type": "gemma3_text", "tie_word_embeddings": tied}
    return read_config(raw | (raw.get("text_config") or {}) | overrides)


def _refuse_unsupported(raw: RawConfig) -> None:
    for key in _UNSUPPORTED:
        if raw.get(key):
            raise ValueError(f"{key} is not supported")
    require_gelu(raw)


def _split_rope_parameters(raw: RawConfig) -> tuple[RawConfig, RawConfig]:
    """Return two copies of `raw` with one RoPE each: for full-attention, and for window layers.

    Newer checkpoints nest both under `rope_parameters`. Older ones have `rope_theta`,
    `rope_scaling` and `rope_local_base_freq`.
    """
    nested = raw.get("rope_parameters") or {}
    if nested.keys() - {"full_attention", "sliding_attention"}:
        raise ValueError("rope_parameters must be given for full_attention and sliding_attention")
    full = {
        "rope_theta": raw.get("rope_theta", 1e6),
        **(nested.get("full_attention") or {}),
        **(raw.get("rope_scaling") or {}),
    }
    window = {
        "rope_theta": raw.get("rope_local_base_freq", 1e4),
        **(nested.get("sliding_attention") or {}),
    }
    raw = raw | {"rope_scaling": None}
    return raw | {"rope_parameters": full}, raw | {"rope_parameters": window}
