"""The architectures of Qwen2, Qwen3 and Qwen3.5."""

from kvrelay.common.model.config_values import RawConfig
from kvrelay.common.model.gguf.architectures.base import read_decoder, read_experts, read_mlp
from kvrelay.common.model.gguf.keys import ArchitectureKeys


def read_qwen2(keys: ArchitectureKeys, config: RawConfig) -> RawConfig:
    return read_decoder("qwen2", keys, config) | read_mlp(keys)


def read_qwen3(keys: ArchitectureKeys, config: RawConfig) -> RawConfig:
    return read_decoder("qwen3", keys, config) | read_mlp(keys)


def read_qwen3_moe(keys: ArchitectureKeys, config: RawConfig) -> RawConfig:
    """The file lacks `norm_topk_prob`. As in llama.cpp, the routing weights always sum to 1."""
    found = read_decoder("qwen3_moe", keys, config) | read_mlp(keys) | _read_experts(keys)
    return found | {"norm_topk_prob": True}


def read_qwen3_5(keys: ArchitectureKeys, config: RawConfig) -> RawConfig:
    return _read_hybrid("qwen3_5_text", keys, config) | read_mlp(keys)


def read_qwen3_5_moe(keys: ArchitectureKeys, config: RawConfig) -> RawConfig:
    keys.get("feed_forward_length")  # Only some files have this key, and no layer has a dense MLP.
    shared = {"shared_expert_intermediate_size": keys.count("expert_shared_feed_forward_length")}
    return _read_hybrid("qwen3_5_moe_text", keys, config) | _read_experts(keys) | shared


def _read_experts(keys: ArchitectureKeys) -> RawConfig:
    width = keys.count("expert_feed_forward_length")
    return read_experts(keys, "num_experts") | {"moe_intermediate_size": width}


def _read_hybrid(model_type: str, keys: ArchitectureKeys, config: RawConfig) -> RawConfig:
    """Read Qwen3.5's attention, and its Gated DeltaNet, for which llama.cpp uses Mamba's keys."""
    found = read_decoder(model_type, keys, config, partial_rope=True)
    # Mark the key as read, so that the file is not refused. M-RoPE's sections have no effect on
    # text, whose time, height and width positions are equal.
    keys.get("rope.dimension_sections")
    value_heads = keys.count("ssm.time_step_rank")
    if keys.get("attention.recurrent_layers") is not None:
        recurrent = keys.per_layer("attention.recurrent_layers", config["num_hidden_layers"])
        found["layer_types"] = ["linear_attention" if r else "full_attention" for r in recurrent]
    return found | {
        "partial_rotary_factor": keys.count("rope.dimension_count") / found["head_dim"],
        "full_attention_interval": keys.count("full_attention_interval", 4),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": keys.count("ssm.inner_size") / value_heads,
        "linear_num_key_heads": keys.count("ssm.group_count"),
        "linear_key_head_dim": keys.count("ssm.state_size"),
        "linear_conv_kernel_dim": keys.count("ssm.conv_kernel"),
    }
