"""The architectures "deepseek2", which DeepSeek-V3 and R1 have, and "deepseek32"."""

from gguf import ExpertGatingFuncType

from kvrelay.common.model.config_values import RawConfig
from kvrelay.common.model.gguf.architectures.base import read_experts, read_mlp, read_rope
from kvrelay.common.model.gguf.keys import ArchitectureKeys

# The hidden size and the number of experts of DeepSeek-V3 and R1. Their older files lack the keys
# for groups of experts, which are then those of the published models.
_V3_SHAPE = 7168, 256
_V3_GROUPS = 8, 4


def read_deepseek_v3(keys: ArchitectureKeys, config: RawConfig) -> RawConfig:
    found = _read_attention(keys) | read_mlp(keys) | _read_experts(keys, config)
    return found | {"model_type": "deepseek_v3", "rope_parameters": _read_rope(keys)}


def read_deepseek_v32(keys: ArchitectureKeys, config: RawConfig) -> RawConfig:
    return read_deepseek_v3(keys, config) | {
        "model_type": "deepseek_v32",
        "index_n_heads": keys.count("attention.indexer.head_count"),
        "index_head_dim": keys.count("attention.indexer.key_length"),
        "index_topk": keys.count("attention.indexer.top_k"),
    }


def _read_attention(keys: ArchitectureKeys) -> RawConfig:
    """Read a head's sizes from `key_length_mla` and `value_length_mla`.

    A file without those keys has the sizes in `key_length` and `value_length`, which otherwise
    describe the latent cache.
    """
    keys.get("attention.head_count_kv")  # Either 1 or the number of heads, with the same meaning.
    key_dim, value_dim = (
        keys.count(f"attention.{name}_length_mla", keys.count(f"attention.{name}_length"))
        for name in ("key", "value")
    )
    rope_dim = keys.count("rope.dimension_count")
    return {
        "q_lora_rank": keys.get("attention.q_lora_rank"),
        "kv_lora_rank": keys.count("attention.kv_lora_rank"),
        "qk_nope_head_dim": key_dim - rope_dim,
        "qk_rope_head_dim": rope_dim,
        "v_head_dim": value_dim,
    }


def _read_rope(keys: ArchitectureKeys) -> RawConfig:
    """`yarn_log_multiplier` is `mscale_all_dim` / 10. As in llama.cpp, both mscales are equal."""
    if not keys.get("rope.scaling.yarn_log_multiplier"):
        return read_rope(keys)
    mscale = round(keys.positive("rope.scaling.yarn_log_multiplier") * 10, 6)
    return read_rope(keys) | {"mscale": mscale, "mscale_all_dim": mscale}


def _read_experts(keys: ArchitectureKeys, config: RawConfig) -> RawConfig:
    # A file lacks `expert_gating_func` if its config.json lacked `scoring_func`. So recognize V3's
    # sigmoid routing by its bias tensor, which V2 does not have.
    has_bias = any(name.endswith(".exp_probs_b.bias") for name in keys.tensor_names)
    sigmoid = ExpertGatingFuncType.SIGMOID
    if not has_bias or keys.get("expert_gating_func", sigmoid) != sigmoid:
        raise ValueError(
            "only experts that are routed as in DeepSeek-V3, by sigmoid scores with a bias, are "
            "supported. DeepSeek-V2 is not."
        )
    found = read_experts(keys, "n_routed_experts")
    is_v3 = (config["hidden_size"], found["n_routed_experts"]) == _V3_SHAPE
    groups, groups_per_token = _V3_GROUPS if is_v3 else (1, 1)
    return found | {
        "first_k_dense_replace": keys.get("leading_dense_block_count", 0),
        "moe_intermediate_size": keys.count("expert_feed_forward_length"),
        "n_shared_experts": keys.count("expert_shared_count"),
        "routed_scaling_factor": keys.positive("expert_weights_scale", 1),
        "norm_topk_prob": bool(keys.get("expert_weights_norm")),
        "n_group": keys.count("expert_group_count", groups),
        "topk_group": keys.count("expert_group_used_count", groups_per_token),
    }
