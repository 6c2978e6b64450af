"""The architecture and the metadata that llama.cpp's converter gives a model's configuration."""

_ARCHITECTURES = {
    "deepseek_v3": "deepseek2",
    "deepseek_v32": "deepseek32",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "gpt_oss": "gpt-oss",
    "granitemoehybrid": "granitehybrid",
    "granitemoeshared": "granitemoe",
    "mistral": "llama",
    "mixtral": "llama",
    "qwen3_5_moe_text": "qwen35moe",
    "qwen3_5_text": "qwen35",
    "qwen3_moe": "qwen3moe",
}
# From config.json's keys to GGUF's, for the values that are copied as they are.
_COPIED = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "vocab_size": "vocab_size",
    "final_logit_softcapping": "final_logit_softcapping",
    # Experts.
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), "expert_count"),
    **dict.fromkeys(("num_experts_per_tok", "top_k_experts"), "expert_used_count"),
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_intermediate_size": "expert_shared_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    # Granite.
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    # Mamba-2 and Gated DeltaNet.
    **dict.fromkeys(("mamba_d_conv", "linear_conv_kernel_dim"), "ssm.conv_kernel"),
    **dict.fromkeys(("mamba_d_state", "linear_key_head_dim"), "ssm.state_size"),
    **dict.fromkeys(("mamba_n_groups", "linear_num_key_heads"), "ssm.group_count"),
    **dict.fromkeys(("mamba_n_heads", "linear_num_value_heads"), "ssm.time_step_rank"),
    # Gemma 4.
    "num_kv_shared_layers": "attention.shared_kv_layers",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
    # DeepSeek.
    "first_k_dense_replace": "leading_dense_block_count",
    "q_lora_rank": "attention.q_lora_rank",
    "kv_lora_rank": "attention.kv_lora_rank",
    "v_head_dim": "attention.value_length_mla",
    "n_group": "expert_group_count",
    "topk_group": "expert_group_used_count",
    "n_shared_experts": "expert_shared_count",
    "routed_scaling_factor": "expert_weights_scale",
    "index_n_heads": "attention.indexer.head_count",
    "index_head_dim": "attention.indexer.key_length",
    "index_topk": "attention.indexer.top_k",
}
_HEAD_SIZES = "attention.key_length", "attention.value_length", "rope.dimension_count"


def architecture_of(config):
    if config.model_type == "granitemoehybrid" and "linear_attention" not in config.layer_types:
        return "granitemoe" if config.num_local_experts else "granite"
    return _ARCHITECTURES.get(config.model_type, config.model_type)


def config_keys(config):
    """The keys, without the architecture's name before them."""
    raw = config.to_dict()
    keys = {key: raw[name] for name, key in _COPIED.items() if raw.get(name) is not None}
    keys |= dict.fromkeys(_HEAD_SIZES, raw.get("head_dim")) | _rope_keys(config.rope_parameters)
    for prefix, family_keys in _FAMILY_KEYS.items():
        if config.model_type.startswith(prefix):
            keys |= family_keys(config)
    return keys


def _rope_keys(parameters):
    rope = parameters.get("full_attention", parameters)
    keys = {
        "rope.freq_base": float(rope["rope_theta"]),
        "rope.freq_base_swa": parameters.get("sliding_attention", {}).get("rope_theta"),
    }
    if rope["rope_type"] in ("linear", "yarn"):
        keys["rope.scaling.type"] = rope["rope_type"]
        keys["rope.scaling.factor"] = float(rope["factor"])
        keys["rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings")
        keys["rope.scaling.yarn_beta_fast"] = rope.get("beta_fast")
        keys["rope.scaling.yarn_log_multiplier"] = rope.get("mscale_all_dim", 0) / 10 or None
    return keys


def _window_keys(config):
    return {"attention.sliding_window": config.sliding_window}


def _gpt_oss_keys(config):
    return _window_keys(config) | {"expert_feed_forward_length": config.intermediate_size}


def _granite_hybrid_keys(config):
    return {
        "rope.scaling.finetuned": config.position_embedding_type == "rope",
        "attention.head_count_kv": [
            config.num_key_value_heads * (kind == "full_attention") for kind in config.layer_types
        ],
        "ssm.inner_size": config.mamba_expand * config.hidden_size,
    }


def _qwen3_5_keys(config):
    rope = config.rope_parameters
    return {
        "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
        "attention.recurrent_layers": [kind == "linear_attention" for kind in config.layer_types],
        "full_attention_interval": 4,
        "rope.dimension_count": int(config.head_dim * rope["partial_rotary_factor"]),
        "rope.dimension_sections": [*rope["mrope_section"], 0],
    }


def _gemma4_keys(config):
    layers = [config.per_layer_config[n] for n in range(config.num_hidden_layers)]
    has_window = [kind == "sliding_attention" for kind in config.layer_types]
    num_with_kv = len(layers) - config.num_kv_shared_layers
    return _window_keys(config) | {
        **dict.fromkeys(_HEAD_SIZES, layers[-1].head_dim),
        **{f"{key}_swa": layers[0].head_dim for key in _HEAD_SIZES},
        "attention.sliding_window_pattern": has_window,
        "attention.head_count_kv": [layer.num_key_value_heads for layer in layers],
        "feed_forward_length": [
            config.intermediate_size * (2 if config.use_double_wide_mlp and n >= num_with_kv else 1)
            for n in range(len(layers))
        ],
    }


def _deepseek_keys(config):
    return {
        "attention.head_count_kv": 1,
        "attention.key_length": config.kv_lora_rank + config.qk_rope_head_dim,
        "attention.value_length": config.kv_lora_rank,
        "attention.key_length_mla": config.qk_nope_head_dim + config.qk_rope_head_dim,
        "rope.dimension_count": config.qk_rope_head_dim,
        "expert_weights_norm": config.norm_topk_prob or None,
        "expert_gating_func": 2,  # Sigmoid.
    }


# By the start of the `model_type`.
_FAMILY_KEYS = {
    "deepseek": _deepseek_keys,
    "gemma3": _window_keys,
    "gemma4": _gemma4_keys,
    "gpt_oss": _gpt_oss_keys,
    "granitemoehybrid": _granite_hybrid_keys,
    "mistral": _window_keys,
    "qwen3_5": _qwen3_5_keys,
}
