"""The architectures of Granite: "granite", "granitemoe" and "granitehybrid"."""

from kvrelay.common.model.config_values import RawConfig
from kvrelay.common.model.gguf.architectures.base import (
    read_experts,
    read_head_dim,
    read_mlp,
    read_rope,
)
from kvrelay.common.model.gguf.keys import ArchitectureKeys


def read_granite(keys: ArchitectureKeys, config: RawConfig) -> RawConfig:
    """Granite without Mamba-2 layers. The number of KV heads may be given for each layer."""
    num_layers, num_heads = config["num_hidden_layers"], config["num_attention_heads"]
    kv_heads = keys.per_layer("attention.head_count_kv", num_layers, num_heads)
    if len(counts := set(kv_heads) - {0}) != 1:
        raise ValueError("the attention layers must all have the same number of KV heads")
    head_dim = read_head_dim(keys, config)
    return _read_mlps(keys) | {
        "model_type": "granitemoehybrid",
        "num_key_value_heads": counts.pop(),
        "head_dim": head_dim,
        "layer_types": ["full_attention" if each else "linear_attention" for each in kv_heads],
        "rope_parameters": read_rope(keys),
        # llama.cpp uses this key to say whether Granite has RoPE at all.
        "position_embedding_type": "rope" if keys.get("rope.scaling.finetuned", True) else "nope",
        "embedding_multiplier": keys.positive("embedding_scale", 1),
        "attention_multiplier": keys.positive("attention.scale", head_dim**-0.5),
        "residual_multiplier": keys.positive("residual_scale", 1),
        "logits_scaling": keys.positive("logit_scale", 1),
        "mamba_n_heads": 1,  # Unused, but must divide the model's width, which the default may not.
    }


def read_granite_hybrid(keys: ArchitectureKeys, config: RawConfig) -> RawConfig:
    return read_granite(keys, config) | {
        # For Mamba-2, llama.cpp stores the number of heads under this key.
        "mamba_n_heads": keys.count("ssm.time_step_rank"),
        "mamba_n_groups": keys.count("ssm.group_count"),
        "mamba_d_state": keys.count("ssm.state_size"),
        "mamba_d_conv": keys.count("ssm.conv_kernel"),
        "mamba_expand": keys.count("ssm.inner_size") // config["hidden_size"],
    }


def _read_mlps(keys: ArchitectureKeys) -> RawConfig:
    """Without routed experts, a layer's only MLP is the one that transformers calls shared."""
    found, shared_width = read_mlp(keys), keys.get("expert_shared_feed_forward_length", 0)
    if keys.get("expert_count"):
        return found | read_experts(keys) | {"shared_intermediate_size": shared_width}
    width = shared_width or found["intermediate_size"]
    return found | {"num_local_experts": 0, "shared_intermediate_size": width}
