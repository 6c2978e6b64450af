"""Reads the `config.json` of DeepSeek-V3.2: latent attention with an indexer, and experts."""

from dataclasses import fields, replace

from kvrelay.common.model.config import ExpertsConfig, LatentConfig, ModelConfig
from kvrelay.common.model.config_values import RawConfig, read_count, read_positive
from kvrelay.common.model.families.base import read_decoder_config, require_silu

_DEFAULTS = {
    "max_position_embeddings": 163840,
    "first_k_dense_replace": 3,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
}


def read_config(raw: RawConfig) -> ModelConfig:
    require_silu(raw)
    raw = _DEFAULTS | raw
    latent = _read_latent(raw)
    # All heads read one latent vector for each token, so the cache has a single KV head.
    heads = {"num_key_value_heads": 1, "head_dim": latent.qk_rope_head_dim}
    return replace(read_decoder_config(raw | heads), latent=latent, experts=_read_experts(raw))


def _read_latent(raw: RawConfig) -> LatentConfig:
    latent = LatentConfig(*(read_count(raw, field.name) for field in fields(LatentConfig)))
    if latent.index_head_dim < latent.qk_rope_head_dim:
        raise ValueError("index_head_dim must be at least qk_rope_head_dim")
    return latent


def _read_experts(raw: RawConfig) -> ExpertsConfig:
    if mlp_types := raw.get("mlp_layer_types"):
        layers = tuple(layer for layer, name in enumerate(mlp_types) if name == "sparse")
    else:
        layers = tuple(range(raw["first_k_dense_replace"], read_count(raw, "num_hidden_layers")))
    experts = ExpertsConfig(
        layers=layers,
        count=read_count(raw, "n_routed_experts"),
        per_token=read_count(raw, "num_experts_per_tok"),
        shared=read_count(raw, "n_shared_experts"),
        width=read_count(raw, "moe_intermediate_size"),
        groups=read_count(raw, "n_group"),
        groups_per_token=read_count(raw, "topk_group"),
        normalize=bool(raw["norm_topk_prob"]),
        scale=read_positive(raw, "routed_scaling_factor"),
    )
    group_size, remainder = divmod(experts.count, experts.groups)
    if remainder or group_size < 2 or experts.groups_per_token > experts.groups:
        raise ValueError("n_group must divide the experts into topk_group groups of 2, or more")
    if experts.per_token > group_size * experts.groups_per_token:
        raise ValueError("num_experts_per_tok is more than topk_group groups hold")
    return experts
