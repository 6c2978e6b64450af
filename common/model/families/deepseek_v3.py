"""Reads the `config.json` of DeepSeek-V3 and R1: latent attention, and experts."""

from dataclasses import replace

from kvrelay.common.model.config import ExpertsConfig, LatentConfig, ModelConfig
from kvrelay.common.model.config_values import (
    RawConfig,
    read_count,
    read_optional_count,
    read_positive,
)
from kvrelay.common.model.families.base import read_decoder_config, read_experts, require_silu

_DEFAULTS = {
    "max_position_embeddings": 4096,
    "q_lora_rank": 1536,
    "first_k_dense_replace": 3,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
}
# Keys of the published checkpoints, each with the only value that is supported.
_FIXED = {
    "rope_interleave": True,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "moe_layer_freq": 1,
}


def read_config(raw: RawConfig) -> ModelConfig:
    require_silu(raw)
    raw = _DEFAULTS | raw
    for key, value in _FIXED.items():
        if raw.get(key, value) != value:
            raise ValueError(f"a {key} of {raw[key]!r} is not supported, only {value!r}")
    latent = LatentConfig(
        q_lora_rank=read_optional_count(raw, "q_lora_rank"),
        kv_lora_rank=read_count(raw, "kv_lora_rank"),
        qk_nope_head_dim=read_count(raw, "qk_nope_head_dim"),
        qk_rope_head_dim=read_count(raw, "qk_rope_head_dim"),
        v_head_dim=read_count(raw, "v_head_dim"),
    )
    # All heads read one latent vector for each token, so the cache has a single KV head.
    heads = {"num_key_value_heads": 1, "head_dim": latent.qk_rope_head_dim}
    return replace(read_decoder_config(raw | heads), latent=latent, experts=_read_experts(raw))


def _read_experts(raw: RawConfig) -> ExpertsConfig:
    if mlp_types := raw.get("mlp_layer_types"):
        layers = [layer for layer, name in enumerate(mlp_types) if name == "sparse"]
    else:
        layers = list(range(raw["first_k_dense_replace"], read_count(raw, "num_hidden_layers")))
    experts = read_experts(raw, "n_routed_experts", "moe_intermediate_size", layers=layers)
    experts = replace(
        experts,
        shared_width=read_count(raw, "n_shared_experts") * experts.width,
        scoring="sigmoid",
        normalize=bool(raw["norm_topk_prob"]),
        scale=read_positive(raw, "routed_scaling_factor"),
        groups=read_count(raw, "n_group"),
        groups_per_token=read_count(raw, "topk_group"),
    )
    group_size, remainder = divmod(experts.count, experts.groups)
    if remainder or group_size < 2 or experts.groups_per_token > experts.groups:
        raise ValueError(
            "n_group must divide n_routed_experts, leave at least 2 experts in each group, and be "
            "at least topk_group"
        )
    if experts.per_token > group_size * experts.groups_per_token:
        raise ValueError("num_experts_per_tok is more than topk_group groups hold")
    return experts
