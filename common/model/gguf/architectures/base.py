"""Reads the keys that several architectures have."""

from kvrelay.common.model.config_values import RawConfig
from kvrelay.common.model.gguf.keys import ArchitectureKeys

_YARN_KEYS = {"yarn_beta_fast": "beta_fast", "yarn_beta_slow": "beta_slow"}


def read_head_dim(keys: ArchitectureKeys, config: RawConfig, *, partial_rope: bool = False) -> int:
    """Read the size of a head. Values must have that size too, and RoPE must rotate all of it."""
    default = config["hidden_size"] // config["num_attention_heads"]
    keys.require("attention.value_length", head_dim := keys.count("attention.key_length", default))
    if not partial_rope:
        keys.require("rope.dimension_count", head_dim)
    return head_dim


def read_decoder(
    model_type: str, keys: ArchitectureKeys, config: RawConfig, *, partial_rope: bool = False
) -> RawConfig:
    """Read attention that has one shape and one RoPE in all layers."""
    return {
        "model_type": model_type,
        "num_key_value_heads": keys.count("attention.head_count_kv", config["num_attention_heads"]),
        "head_dim": read_head_dim(keys, config, partial_rope=partial_rope),
        "rope_parameters": read_rope(keys),
    }


def read_mlp(keys: ArchitectureKeys) -> RawConfig:
    return {"intermediate_size": keys.count("feed_forward_length")}


def read_experts(keys: ArchitectureKeys, count_key: str = "num_local_experts") -> RawConfig:
    return {
        count_key: keys.count("expert_count"),
        "num_experts_per_tok": keys.count("expert_used_count"),
    }


def read_windows(keys: ArchitectureKeys, config: RawConfig, default_period: int) -> RawConfig:
    """Read which layers have the window. By default the last one of each period has none."""
    num_layers, window = config["num_hidden_layers"], keys.get("attention.sliding_window")
    has_window = keys.get("attention.sliding_window_pattern")
    if not isinstance(has_window, list):
        period = keys.count("attention.sliding_window_pattern", default_period)
        has_window = [number % period for number in range(1, num_layers + 1)]
    return {
        "sliding_window": window or None,
        "layer_types": [
            "sliding_attention" if window and each else "full_attention" for each in has_window
        ],
    }


def read_rope(keys: ArchitectureKeys, *, truncates_yarn: bool = True) -> RawConfig:
    """`truncates_yarn` applies to a file that does not say whether YaRN's range is rounded."""
    rope: RawConfig = {"rope_type": "default", "rope_theta": keys.positive("rope.freq_base", 1e4)}
    kind = keys.get("rope.scaling.type", "linear")
    factor = keys.get("rope.scaling.factor") or keys.get("rope.scale_linear") or 1.0
    positions = keys.count("context_length")
    trained_positions = keys.get("rope.scaling.original_context_length") or positions
    keys.require("rope.scaling.attn_factor", 1)
    if kind not in ("none", "linear", "yarn"):
        raise ValueError(f"the RoPE scaling {kind!r:.80} is not supported in a GGUF file")
    is_scaled = kind != "none" and factor != 1
    if (factors := keys.rope_factors) is not None:
        if is_scaled:
            raise ValueError(f"rope_freqs together with {kind} RoPE scaling is not supported")
        # The converter stores Llama 3's scaling as one divisor for each frequency. LongRoPE with
        # equal short and long factors computes exactly that.
        return rope | {
            "rope_type": "longrope",
            "short_factor": factors,
            "long_factor": factors,
            "factor": 1.0,
            "attention_factor": 1.0,
            "original_max_position_embeddings": positions,
        }
    if is_scaled:
        rope |= {"rope_type": kind, "factor": factor}
    if is_scaled and kind == "yarn":
        keys.require("rope.scaling.yarn_ext_factor", 1)
        rope["original_max_position_embeddings"] = trained_positions
        rope["truncate"] = bool(keys.get("rope.scaling.yarn_truncate", truncates_yarn))
        for stored, name in _YARN_KEYS.items():
            if keys.get(f"rope.scaling.{stored}"):
                rope[name] = keys.positive(f"rope.scaling.{stored}")
    return rope
