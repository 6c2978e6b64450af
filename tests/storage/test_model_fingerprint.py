"""The model fingerprint is in the key of every stored page, so it must never change."""

import dataclasses
import json

import pytest

from kvrelay.common.model.registry import FAMILIES
from kvrelay.common.model.source import read_config
from kvrelay.storage.model_fingerprint import model_fingerprint

LLAMA = {
    "model_type": "llama",
    "vocab_size": 100,
    "hidden_size": 128,
    "intermediate_size": 8,
    "num_hidden_layers": 2,
    "num_attention_heads": 32,
}
GEMMA = LLAMA | {"model_type": "gemma3_text", "num_hidden_layers": 7}
GRANITE = LLAMA | {
    "model_type": "granitemoehybrid",
    "num_local_experts": 0,
    "layer_types": ["mamba", "attention"],
}
DEEPSEEK = LLAMA | {
    "model_type": "deepseek_v32",
    "q_lora_rank": 40,
    "kv_lora_rank": 24,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 10,
    "index_n_heads": 20,
    "index_head_dim": 14,
    "index_topk": 26,
    "first_k_dense_replace": 1,
    "n_routed_experts": 16,
    "n_group": 4,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 22,
    "routed_scaling_factor": 2.5,
    "rope_scaling": {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096},
}
LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
LINEAR_ROPE = {"rope_type": "linear", "factor": 8.0}
QWEN_WINDOW = {"use_sliding_window": True, "max_window_layers": 1}
GRANITE_EXTRAS = {
    "position_embedding_type": "rope",
    "embedding_multiplier": 12,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.6,
    "logits_scaling": 8,
    "time_step_limit": [0.001, 5],
}
MOE = LLAMA | {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 6}
QWEN3_5 = MOE | {"num_hidden_layers": 4, "shared_expert_intermediate_size": 9}

# Configs by their fingerprints in storage format 1. Add a line for a new family. Change none.
PINNED = {
    "llama-5ceddab33584": LLAMA,
    "llama-72ad8e51657e": LLAMA | {"rope_scaling": LLAMA3_ROPE, "tie_word_embeddings": True},
    "mistral-a52753a00796": LLAMA | {"model_type": "mistral"},
    "qwen2-7f655682893e": LLAMA | {"model_type": "qwen2"},
    "qwen2-92f360c016d4": LLAMA | {"model_type": "qwen2"} | QWEN_WINDOW,
    "qwen3-228254f44202": LLAMA | {"model_type": "qwen3"},
    "deepseek_v32-a417fd7ec9c4": DEEPSEEK,
    "gemma3_text-76cd2806340c": GEMMA,
    "gemma3_text-3b3d9c5eb11c": {
        "model_type": "gemma3",
        "text_config": GEMMA | {"rope_scaling": LINEAR_ROPE},
    },
    "granitemoehybrid-71dab4032ad5": GRANITE,
    "granitemoehybrid-22211b32410e": GRANITE | GRANITE_EXTRAS,
    "granitemoehybrid-f2cd10645d95": GRANITE | {"num_local_experts": 4},
    "granitemoe-40c63d643114": LLAMA | {"model_type": "granitemoe"},
    "granitemoeshared-a0582a80abf9": LLAMA
    | {"model_type": "granitemoeshared", "shared_intermediate_size": 12},
    "mixtral-885cfe968511": LLAMA | {"model_type": "mixtral"},
    "gpt_oss-3128659758df": LLAMA | {"model_type": "gpt_oss"},
    "deepseek_v3-fb7cd14e8bbc": DEEPSEEK | {"model_type": "deepseek_v3"},
    "qwen3_moe-cb5b4322edb8": MOE | {"model_type": "qwen3_moe"},
    "qwen3_5_text-5b742aa2c012": QWEN3_5 | {"model_type": "qwen3_5_text"},
    "qwen3_5_moe_text-cf0230840ff0": QWEN3_5 | {"model_type": "qwen3_5_moe_text"},
    "gemma4_text-dfa404af221d": GEMMA
    | {"model_type": "gemma4_text", "vocab_size": 262144, "num_kv_shared_layers": 1},
    "gemma4_unified_text-f47d7379535c": GEMMA
    | {"model_type": "gemma4_unified_text", "final_logit_softcapping": 30},
}
# These fields of `ModelConfig` do not change the KV of a page, or are in its key by another route.
NOT_HASHED = {
    "dtype",
    "num_mtp_layers",
    "max_positions_is_scaled",
    "quantization",
    "suppressed_tokens",
}


@pytest.fixture
def config_of(tmp_path):
    def read(raw):
        (tmp_path / "config.json").write_text(json.dumps(raw))
        return read_config(tmp_path / "config.json")

    return read


@pytest.mark.parametrize("fingerprint", PINNED)
def test_a_fingerprint_outlives_releases(config_of, fingerprint):
    assert model_fingerprint(config_of(PINNED[fingerprint])) == fingerprint


def test_every_family_has_a_pinned_fingerprint():
    assert {raw["model_type"] for raw in PINNED.values()} == {*FAMILIES, "gemma3"}


def test_the_dtype_and_layers_that_never_run_leave_the_fingerprint_alone(config_of):
    changed = config_of(LLAMA | {"num_nextn_predict_layers": 1, "dtype": "bfloat16"})
    assert model_fingerprint(changed) == model_fingerprint(config_of(LLAMA))


def test_a_fingerprint_tells_every_factor_apart(config_of):
    models = [
        GEMMA,
        GEMMA | {"rope_local_base_freq": 5},
        GEMMA | {"query_pre_attn_scalar": 5},
        GRANITE,
        GRANITE | {"residual_multiplier": 0.5},
        GRANITE | {"time_step_limit": [0, 1]},
    ]
    assert len({model_fingerprint(config_of(raw)) for raw in models}) == len(models)


def with_each_field_changed(config):
    """Yields each field's name, nested ones too, with a copy in which only that field differs."""
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        if dataclasses.is_dataclass(value):
            for name, nested in with_each_field_changed(value):
                yield f"{field.name}.{name}", dataclasses.replace(config, **{field.name: nested})
        else:
            changed = value + 1 if isinstance(value, int) else "changed"
            yield field.name, dataclasses.replace(config, **{field.name: changed})


def test_a_new_field_of_the_config_must_be_hashed_or_listed_as_not_hashed(config_of):
    deepseek = config_of(DEEPSEEK)
    config = dataclasses.replace(
        config_of(GRANITE), latent=deepseek.latent, experts=deepseek.experts
    )
    ignored = {
        name
        for name, changed in with_each_field_changed(config)
        if model_fingerprint(changed) == model_fingerprint(config)
    }
    assert ignored == NOT_HASHED
