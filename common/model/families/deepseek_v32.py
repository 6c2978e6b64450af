"""Reads the `config.json` of DeepSeek-V3.2, which is DeepSeek-V3 with an indexer."""

from dataclasses import replace

from kvrelay.common.model.config import ModelConfig
from kvrelay.common.model.config_values import RawConfig, read_count
from kvrelay.common.model.families import deepseek_v3

_DEFAULTS = {"max_position_embeddings": 163840}


def read_config(raw: RawConfig) -> ModelConfig:
    config = deepseek_v3.read_config(_DEFAULTS | raw)
    assert config.latent is not None
    latent = replace(
        config.latent,
        q_lora_rank=read_count(raw, "q_lora_rank"),  # The indexer's queries need this projection.
        index_n_heads=read_count(raw, "index_n_heads"),
        index_head_dim=read_count(raw, "index_head_dim"),
        index_topk=read_count(raw, "index_topk"),
    )
    if latent.index_head_dim < latent.qk_rope_head_dim:
        raise ValueError("index_head_dim must be at least qk_rope_head_dim")
    return replace(config, latent=latent)
