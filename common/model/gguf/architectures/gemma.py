"""The architectures of Gemma 3 and Gemma 4."""

from typing import Any

from kvrelay.common.model.config_values import RawConfig
from kvrelay.common.model.gguf.architectures.base import (
    read_decoder,
    read_head_dim,
    read_mlp,
    read_windows,
)
from kvrelay.common.model.gguf.keys import ArchitectureKeys

_GEMMA3_27B_LAYERS = 62
# The converter stops a pair of dimensions from rotating by dividing its frequency by 1e30.
_UNROTATED_FACTOR = 1e29


def read_gemma3(keys: ArchitectureKeys, config: RawConfig) -> RawConfig:
    found = read_decoder("gemma3_text", keys, config) | read_mlp(keys)
    # The file lacks `query_pre_attn_scalar`. As in llama.cpp, the number of layers decides it.
    is_27b = config["num_hidden_layers"] == _GEMMA3_27B_LAYERS
    found["query_pre_attn_scalar"] = (
        config["hidden_size"] // config["num_attention_heads"] if is_27b else found["head_dim"]
    )
    return found | _read_shared(keys, config, found["rope_parameters"])


def read_gemma4(keys: ArchitectureKeys, config: RawConfig) -> RawConfig:
    full_head_dim = read_head_dim(keys, config)
    found = _read_shared(keys, config, _read_proportional_rope(keys, full_head_dim))
    first_full = [*found["layer_types"], "full_attention"].index("full_attention")
    value_tensors = {f"blk.{first_full}.attn_{name}.weight" for name in ("v", "qkv")}
    num_kv_shared = keys.get("attention.shared_kv_layers", 0)
    found |= {
        "model_type": "gemma4_text",
        "attention_k_eq_v": value_tensors.isdisjoint(keys.tensor_names),
        "num_kv_shared_layers": num_kv_shared,
        "final_logit_softcapping": keys.get("final_logit_softcapping") or None,
        "hidden_size_per_layer_input": keys.get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": config["vocab_size"],
        "enable_moe_block": bool(keys.get("expert_count")),
        "num_experts": keys.get("expert_count"),
        "top_k_experts": keys.get("expert_used_count"),
        "moe_intermediate_size": keys.get("expert_feed_forward_length"),
    }
    widths = keys.per_layer("feed_forward_length", config["num_hidden_layers"])
    heads = _read_gemma4_heads(keys, found["layer_types"], full_head_dim)
    return found | heads | _gemma4_mlp(widths, num_kv_shared)


def _read_shared(keys: ArchitectureKeys, config: RawConfig, full_rope: RawConfig) -> RawConfig:
    """Read what both generations have. `full_rope` is the RoPE of the layers without a window."""
    window_rope = {"rope_type": "default", "rope_theta": keys.positive("rope.freq_base_swa", 1e4)}
    return read_windows(keys, config, 6) | {
        "rope_parameters": {"full_attention": full_rope, "sliding_attention": window_rope},
        # Gemma's activations overflow float16.
        "dtype": "bfloat16" if config["dtype"] == "float16" else config["dtype"],
    }


def _read_proportional_rope(keys: ArchitectureKeys, head_dim: int) -> RawConfig:
    factors = keys.rope_factors or []
    rotated = factors.count(1)
    if len(factors) * 2 != head_dim or any(x < _UNROTATED_FACTOR for x in factors[rotated:]):
        raise ValueError("rope_freqs is missing, or does not describe Gemma 4's proportional RoPE")
    return {
        "rope_type": "proportional",
        "partial_rotary_factor": rotated / len(factors),
        "rope_theta": keys.positive("rope.freq_base", 1e4),
    }


def _read_gemma4_heads(keys: ArchitectureKeys, types: list[str], full_head_dim: int) -> RawConfig:
    window_head_dim = keys.count("attention.key_length_swa")
    keys.require("attention.value_length_swa", window_head_dim)
    keys.require("rope.dimension_count_swa", window_head_dim)
    kv_heads = keys.per_layer("attention.head_count_kv", len(types))
    head_dims = [full_head_dim if name == "full_attention" else window_head_dim for name in types]
    return {
        "per_layer_config": {
            layer: {"head_dim": head_dim, "num_key_value_heads": kv_heads[layer]}
            for layer, head_dim in enumerate(head_dims)
        }
    }


def _gemma4_mlp(widths: list[Any], num_kv_shared: int) -> RawConfig:
    """The layers that share KV may have an MLP of twice the width."""
    width = widths[0]
    doubled = [width * (1 + (n >= len(widths) - num_kv_shared)) for n in range(len(widths))]
    if widths not in (doubled, [width] * len(widths)):
        raise ValueError(f"layers with the MLP widths {widths!r:.80} are not supported")
    return {"intermediate_size": width, "use_double_wide_mlp": widths[-1] != width}
