"""Reads the `config.json` of Qwen3-MoE, which is Qwen3 with experts in place of most MLPs."""

from dataclasses import replace

from kvrelay.common.model.config import ModelConfig
from kvrelay.common.model.config_values import RawConfig, read_count, read_windows
from kvrelay.common.model.families.base import read_decoder_config, read_experts, require_silu

_DEFAULTS = {
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "num_experts_per_tok": 8,
}


def read_config(raw: RawConfig) -> ModelConfig:
    require_silu(raw)
    raw = _DEFAULTS | raw
    config = read_decoder_config(raw)
    period, dense_layers = read_count(raw, "decoder_sparse_step", 1), raw.get("mlp_only_layers")
    layers = [
        n for n in range(period - 1, config.num_layers, period) if n not in (dense_layers or ())
    ]
    # The published checkpoints have `num_experts`, which transformers saves under another name.
    count_key = "num_local_experts" if "num_local_experts" in raw else "num_experts"
    experts = read_experts(raw, count_key, "moe_intermediate_size", layers=layers)
    return replace(
        config,
        windows=read_windows(raw) if raw.get("use_sliding_window") else config.windows,
        experts=replace(experts, normalize=bool(raw.get("norm_topk_prob"))),
    )
