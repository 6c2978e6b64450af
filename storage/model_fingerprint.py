"""The model fingerprint in the keys of stored pages. This recipe is part of storage format 1.

Workers and routers also compare fingerprints, to check that they serve the same model.

A change to any name or value below orphans every stored page, so the recipe lists each field itself
and does not follow the classes in `common/model/config.py`. To cover a new field of those classes,
list it among the later fields below. Existing fingerprints then stay the same.
"""

import hashlib
import json
from typing import Any

from kvrelay.common.model.config import (
    ExpertsConfig,
    LatentConfig,
    ModelConfig,
    RecurrentConfig,
    ScaleFactors,
)

# Format 1 leaves "window_rope", "mamba" and "scales" out for these families, which never set them.
# The set is closed: a new family does not belong here.
_FAMILIES_WITH_SHORT_RECIPE = frozenset({"llama", "mistral", "qwen2", "qwen3", "deepseek_v32"})
# Fields that the recipe has only where they differ from these values, which the first models had.
_LATER_MODEL_FIELDS = {
    "window_heads": None,
    "has_attention_sinks": False,
    "keys_are_values": False,
    "num_kv_shared_layers": 0,
    "kv_shared_mlp_factor": 1,
    "per_layer_input_size": 0,
}
_LATER_EXPERTS_FIELDS = {
    "scoring": "sigmoid",
    "activation": "silu",
    "swiglu_alpha": 0,
    "swiglu_limit": 0,
}
_LATER_RECURRENT_FIELDS = {"kind": "mamba2", "has_interleaved_groups": False}


def model_fingerprint(config: ModelConfig) -> str:
    """Return a name such as "llama-5ceddab33584", equal for configs that compute the same KV."""
    values: dict[str, Any] = {
        "family": config.family,
        "vocab_size": config.vocab_size,
        "hidden_size": config.hidden_size,
        "intermediate_size": config.intermediate_size,
        "num_heads": config.num_heads,
        "num_kv_heads": config.num_kv_heads,
        "head_dim": config.head_dim,
        "windows": config.windows,
        "norm_eps": config.norm_eps,
        "tied_embeddings": config.tied_embeddings,
        "rope": config.rope,
        "max_positions": config.max_positions,
        "dtype": None,  # A page's key has the dtype that the worker runs in, not the checkpoint's.
        "latent": _latent_values(config.latent) if config.latent else None,
        "experts": _experts_values(config.experts) if config.experts else None,
    }
    if config.family not in _FAMILIES_WITH_SHORT_RECIPE:
        values["window_rope"] = config.window_rope
        values["mamba"] = _recurrent_values(config.recurrent) if config.recurrent else None
        values["scales"] = _scale_values(config.scales)
    values |= _changed_fields(config, _LATER_MODEL_FIELDS)
    digest = hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()
    return f"{config.family}-{digest[:12]}"


def _latent_values(latent: LatentConfig) -> dict[str, Any]:
    return {
        "q_lora_rank": latent.q_lora_rank,
        "kv_lora_rank": latent.kv_lora_rank,
        "qk_nope_head_dim": latent.qk_nope_head_dim,
        "qk_rope_head_dim": latent.qk_rope_head_dim,
        "v_head_dim": latent.v_head_dim,
        "index_n_heads": latent.index_n_heads,
        "index_head_dim": latent.index_head_dim,
        "index_topk": latent.index_topk,
    }


def _experts_values(experts: ExpertsConfig) -> dict[str, Any]:
    num_shared = experts.shared_width / experts.width
    values = {
        "layers": experts.layers,
        "count": experts.count,
        "per_token": experts.per_token,
        "shared": int(num_shared) if num_shared.is_integer() else num_shared,
        "width": experts.width,
        "groups": experts.groups,
        "groups_per_token": experts.groups_per_token,
        "normalize": experts.normalize,
        "scale": experts.scale,
    }
    return values | _changed_fields(experts, _LATER_EXPERTS_FIELDS)


def _recurrent_values(recurrent: RecurrentConfig) -> dict[str, Any]:
    values = {
        "layers": recurrent.layers,
        "heads": recurrent.heads,
        "head_dim": recurrent.head_dim,
        "groups": recurrent.groups,
        "state_size": recurrent.state_size,
        "taps": recurrent.taps,
        "time_step_limit": recurrent.time_step_limit,
    }
    return values | _changed_fields(recurrent, _LATER_RECURRENT_FIELDS)


def _scale_values(scales: ScaleFactors) -> dict[str, Any]:
    return {
        "embedding": scales.embedding,
        "query": scales.query,
        "branch": scales.branch,
        "logits": scales.logits,
    } | _changed_fields(scales, {"logit_cap": 0})


def _changed_fields(config: object, usual: dict[str, Any]) -> dict[str, Any]:
    """The fields of `config` that `usual` names, and that have another value than there."""
    values = {name: getattr(config, name) for name in usual}
    return {name: value for name, value in values.items() if value != usual[name]}
