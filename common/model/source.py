"""What `config.json` says, checked, in one shape for every supported family.

transformers' own reader would cost each worker seconds of start-up, and bring torch into the
router. The tests hold this one to its results.
"""

import hashlib
import json
import math
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from kvrelay.common.config.settings import ModelSettings
from kvrelay.common.errors import ConfigError
from kvrelay.common.model.config import (
    ExpertsConfig,
    LatentConfig,
    ModelConfig,
    ScaleFactors,
    read_mamba,
)
from kvrelay.common.model.config_values import count, positive, read_rope
from kvrelay.common.model.files import find_model, read_json, read_text
from kvrelay.common.model.registry import GEMMA, GRANITE, completed, layer_types

_MTP_LAYER_KEYS = "num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers"


@dataclass(frozen=True)
class ModelSource:
    """A model that has been found and can be served."""

    name: str
    folder: Path
    config: ModelConfig
    context_length: int
    # The text of tokenizer.json, or "" if there is none. The folder may hold another one by now.
    tokenizer: str = field(default="", repr=False)

    @property
    def vocabulary_digest(self) -> str:
        """Equal for two tokenizers that give each token the same id. Empty without a tokenizer."""
        if not self.tokenizer:
            return ""
        try:
            definition = json.loads(self.tokenizer)
            added = {token["content"]: token["id"] for token in definition.get("added_tokens", [])}
            tokens = json.dumps([definition["model"]["vocab"], added], sort_keys=True)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            path = self.folder / "tokenizer.json"
            raise ConfigError(f"{path} is not a tokenizer: {error!r}") from error
        return hashlib.sha256(tokens.encode()).hexdigest()[:16]


def open_model(settings: ModelSettings) -> ModelSource:
    folder = find_model(settings.model, settings.revision)
    config = read_config(folder / "config.json")
    context_length = settings.context_length or config.max_context
    if context_length > config.max_context:
        raise ConfigError(
            f"--context-length {context_length} is more than the {config.max_context} positions "
            f"that {settings.model} supports"
        )
    tokenizer = read_text(path) if (path := folder / "tokenizer.json").exists() else ""
    return ModelSource(settings.model, folder, config, context_length, tokenizer)


def read_config(path: Path) -> ModelConfig:
    raw = read_json(path)
    try:
        return _parse(completed(raw))
    except (AttributeError, TypeError, ValueError) as error:
        raise ConfigError(f"{path}: {error}") from error


def _parse(raw: dict[str, Any]) -> ModelConfig:
    hidden_size, num_heads = count(raw, "hidden_size"), count(raw, "num_attention_heads")
    latent = _latent(raw) if raw["model_type"] == "deepseek_v32" else None
    if latent:
        num_kv_heads, head_dim = 1, latent.qk_rope_head_dim
    else:
        num_kv_heads = count(raw, "num_key_value_heads", num_heads)
        head_dim = count(raw, "head_dim", hidden_size // num_heads)
    if num_heads % num_kv_heads or head_dim % 2:
        raise ValueError("num_key_value_heads must divide the heads, and head_dim must be even")
    tied = raw.get("tie_word_embeddings") or False
    if not isinstance(tied, bool):
        raise ValueError(f"tie_word_embeddings must be true or false, not {tied!r}")
    rope, max_positions = _rope(raw, head_dim)
    window_rope = None
    if raw["model_type"] == GEMMA:
        own = raw | {"rope_parameters": raw["window_rope_parameters"]}
        window_rope, window_positions = _rope(own, head_dim)
        max_positions = min(max_positions, window_positions)
    return ModelConfig(
        family=raw["model_type"],
        vocab_size=count(raw, "vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=count(raw, "intermediate_size"),
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        windows=_windows(raw),
        norm_eps=positive(raw, "rms_norm_eps", 1e-6),
        tied_embeddings=tied,
        rope=rope,
        max_positions=max_positions,
        dtype=raw.get("dtype") or raw.get("torch_dtype") or "float32",
        latent=latent,
        experts=_experts(raw) if latent else None,
        window_rope=window_rope,
        mamba=read_mamba(raw) if raw["model_type"] == GRANITE else None,
        scales=_scales(raw, head_dim),
        num_mtp_layers=next((count(raw, key) for key in _MTP_LAYER_KEYS if raw.get(key)), 0),
    )


def _latent(raw: dict[str, Any]) -> LatentConfig:
    latent = LatentConfig(*(count(raw, each.name) for each in fields(LatentConfig)))
    if latent.index_head_dim < latent.qk_rope_head_dim:
        raise ValueError("index_head_dim must be at least qk_rope_head_dim")
    return latent


def _experts(raw: dict[str, Any]) -> ExpertsConfig:
    layers = range(raw["first_k_dense_replace"], count(raw, "num_hidden_layers"))
    listed = [i for i, kind in enumerate(raw.get("mlp_layer_types") or []) if kind == "sparse"]
    experts = ExpertsConfig(
        layers=tuple(listed if raw.get("mlp_layer_types") else layers),
        count=count(raw, "n_routed_experts"),
        per_token=count(raw, "num_experts_per_tok"),
        shared=count(raw, "n_shared_experts"),
        width=count(raw, "moe_intermediate_size"),
        groups=count(raw, "n_group"),
        groups_per_token=count(raw, "topk_group"),
        normalize=bool(raw["norm_topk_prob"]),
        scale=positive(raw, "routed_scaling_factor", None),
    )
    in_group, rest = divmod(experts.count, experts.groups)
    if rest or in_group < 2 or experts.groups_per_token > experts.groups:
        raise ValueError("n_group must divide the experts into topk_group groups of 2, or more")
    if experts.per_token > in_group * experts.groups_per_token:
        raise ValueError("num_experts_per_tok is more than topk_group groups hold")
    return experts


def _windows(raw: dict[str, Any]) -> tuple[int, ...]:
    num_layers = count(raw, "num_hidden_layers")
    slides = raw["model_type"] in ("mistral", GEMMA) or (
        raw["model_type"].startswith("qwen") and raw.get("use_sliding_window")
    )
    if not slides or raw["sliding_window"] is None:
        return (0,) * num_layers
    window = count(raw, "sliding_window")
    if raw.get("layer_types"):
        kinds = layer_types(raw, "sliding_attention", "full_attention")
        return tuple(window if kind == "sliding_attention" else 0 for kind in kinds)
    first = 0 if raw["model_type"] == "mistral" else raw.get("max_window_layers", 28)
    return tuple(window if layer >= first else 0 for layer in range(num_layers))


def _rope(raw: dict[str, Any], head_dim: int) -> tuple[dict[str, Any], int]:
    rope, max_positions = read_rope(raw)
    if rope["rope_type"] == "longrope" and len(rope["short_factor"]) != head_dim // 2:
        raise ValueError(f"short_factor must have {head_dim // 2} entries")
    if raw["model_type"] == GRANITE and raw.get("position_embedding_type") != "rope":
        rope["rope_type"] = "none"
    return rope, max_positions


def _scales(raw: dict[str, Any], head_dim: int) -> ScaleFactors:
    if raw["model_type"] == GEMMA:
        query = math.sqrt(head_dim / positive(raw, "query_pre_attn_scalar", None))
        return ScaleFactors(embedding=math.sqrt(raw["hidden_size"]), query=query)
    if raw["model_type"] == GRANITE:
        return ScaleFactors(
            embedding=positive(raw, "embedding_multiplier", 1),
            query=positive(raw, "attention_multiplier", 1) * math.sqrt(head_dim),
            branch=positive(raw, "residual_multiplier", 1),
            logits=1 / positive(raw, "logits_scaling", 1),
        )
    return ScaleFactors()
