"""What `config.json` says, checked, in one shape for every supported family.

transformers' own reader would cost each worker seconds of start-up, and bring torch into the
router. The tests hold this one to its results.
"""

import hashlib
import json
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from kvrelay.common.checkpoint import find_model, read_json
from kvrelay.common.errors import ConfigError
from kvrelay.common.settings import ModelSettings

_QWEN = {"num_key_value_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096}
# For each family, what a missing key means.
_FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
    },
    "qwen2": _QWEN,
    "qwen3": {**_QWEN, "head_dim": 128},
    "deepseek_v32": {
        "max_position_embeddings": 163840,
        "first_k_dense_replace": 3,
        "n_shared_experts": 1,
        "norm_topk_prob": True,
    },
}
# For each RoPE type, the parameters that have no default.
_ROPE_TYPES = {
    "default": (),
    "dynamic": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "longrope": ("short_factor",),
    "yarn": (),
}


@dataclass(frozen=True)
class LatentConfig:
    """Multi-head latent attention and its indexer, under the names of `config.json`."""

    q_lora_rank: int
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int
    index_n_heads: int
    index_head_dim: int
    index_topk: int

    @property
    def key_width(self) -> int:
        """What attention reads of a token. The indexer's key follows it in the cache."""
        return self.kv_lora_rank + self.qk_rope_head_dim

    @property
    def token_width(self) -> int:
        return self.key_width + self.index_head_dim


@dataclass(frozen=True)
class ExpertsConfig:
    layers: tuple[int, ...]  # Those that have experts.
    count: int
    per_token: int
    shared: int
    width: int
    groups: int
    groups_per_token: int
    normalize: bool
    scale: float


@dataclass(frozen=True)
class ModelConfig:
    family: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int  # With latent attention, the part that RoPE turns.
    windows: tuple[int, ...]  # For each layer, the tokens that a query sees; 0 for all.
    norm_eps: float
    tied_embeddings: bool
    rope: dict[str, Any]
    max_positions: int
    dtype: str
    latent: LatentConfig | None = None
    experts: ExpertsConfig | None = None

    @property
    def num_layers(self) -> int:
        return len(self.windows)

    @property
    def kinds(self) -> tuple[str, ...]:
        """For each layer, what it keeps of a sequence."""
        return tuple("latent" if self.latent else "window" if w else "full" for w in self.windows)

    @property
    def fingerprint(self) -> str:
        """Equal for two configurations that describe the same computation."""
        described = json.dumps({**asdict(self), "dtype": None}, sort_keys=True)
        return f"{self.family}-{hashlib.sha256(described.encode()).hexdigest()[:12]}"


@dataclass(frozen=True)
class ModelSource:
    """A model that has been found and can be served."""

    name: str
    folder: Path
    config: ModelConfig
    context_length: int


def open_model(settings: ModelSettings) -> ModelSource:
    folder = find_model(settings.model, settings.revision)
    config = read_config(folder / "config.json")
    context_length = settings.context_length or config.max_positions
    if context_length > config.max_positions:
        raise ConfigError(
            f"--context-length {context_length} is more than the {config.max_positions} positions "
            f"that {settings.model} supports"
        )
    return ModelSource(settings.model, folder, config, context_length)


def read_config(path: Path) -> ModelConfig:
    raw = read_json(path)
    try:
        _refuse_unsupported(raw)
        return _parse({**_FAMILIES[raw["model_type"]], **raw})
    except (AttributeError, TypeError, ValueError) as error:
        raise ConfigError(f"{path}: {error}") from error


def _refuse_unsupported(raw: dict[str, Any]) -> None:
    if raw.get("model_type") not in _FAMILIES:
        raise ValueError(
            f"the model type {raw.get('model_type')!r} is not supported. "
            f"Supported types: {', '.join(_FAMILIES)}."
        )
    for architecture in raw.get("architectures") or []:
        if not architecture.endswith("ForCausalLM"):
            raise ValueError(f"{architecture} is not supported: it does not generate text")
    if raw.get("quantization_config"):
        raise ValueError("quantized weights are not supported. Use the unquantized checkpoint.")
    if raw.get("hidden_act", "silu") not in ("silu", "swish"):
        raise ValueError(f"the activation {raw['hidden_act']!r} is not supported, only silu")


def _parse(raw: dict[str, Any]) -> ModelConfig:
    hidden_size, num_heads = _count(raw, "hidden_size"), _count(raw, "num_attention_heads")
    latent = _latent(raw) if raw["model_type"] == "deepseek_v32" else None
    if latent:
        num_kv_heads, head_dim = 1, latent.qk_rope_head_dim
    else:
        num_kv_heads = _count(raw, "num_key_value_heads", num_heads)
        head_dim = _count(raw, "head_dim", hidden_size // num_heads)
    if num_heads % num_kv_heads or head_dim % 2:
        raise ValueError("num_key_value_heads must divide the heads, and head_dim must be even")
    tied = raw.get("tie_word_embeddings") or False
    if not isinstance(tied, bool):
        raise ValueError(f"tie_word_embeddings must be true or false, not {tied!r}")
    rope, max_positions = _rope(raw)
    if rope["rope_type"] == "longrope" and len(rope["short_factor"]) != head_dim // 2:
        raise ValueError(f"short_factor must have {head_dim // 2} entries")
    return ModelConfig(
        family=raw["model_type"],
        vocab_size=_count(raw, "vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=_count(raw, "intermediate_size"),
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        windows=_windows(raw),
        norm_eps=_positive(raw, "rms_norm_eps", 1e-6),
        tied_embeddings=tied,
        rope=rope,
        max_positions=max_positions,
        dtype=raw.get("dtype") or raw.get("torch_dtype") or "float32",
        latent=latent,
        experts=_experts(raw) if latent else None,
    )


def _latent(raw: dict[str, Any]) -> LatentConfig:
    latent = LatentConfig(*(_count(raw, field.name) for field in fields(LatentConfig)))
    if latent.index_head_dim < latent.qk_rope_head_dim:
        raise ValueError("index_head_dim must be at least qk_rope_head_dim")
    return latent


def _experts(raw: dict[str, Any]) -> ExpertsConfig:
    layers = range(raw["first_k_dense_replace"], _count(raw, "num_hidden_layers"))
    listed = [i for i, kind in enumerate(raw.get("mlp_layer_types") or []) if kind == "sparse"]
    experts = ExpertsConfig(
        layers=tuple(listed if raw.get("mlp_layer_types") else layers),
        count=_count(raw, "n_routed_experts"),
        per_token=_count(raw, "num_experts_per_tok"),
        shared=_count(raw, "n_shared_experts"),
        width=_count(raw, "moe_intermediate_size"),
        groups=_count(raw, "n_group"),
        groups_per_token=_count(raw, "topk_group"),
        normalize=bool(raw["norm_topk_prob"]),
        scale=_positive(raw, "routed_scaling_factor", None),
    )
    in_group, rest = divmod(experts.count, experts.groups)
    if rest or in_group < 2 or experts.groups_per_token > experts.groups:
        raise ValueError("n_group must divide the experts into topk_group groups of 2, or more")
    if experts.per_token > in_group * experts.groups_per_token:
        raise ValueError("num_experts_per_tok is more than topk_group groups hold")
    return experts


def _windows(raw: dict[str, Any]) -> tuple[int, ...]:
    num_layers = _count(raw, "num_hidden_layers")
    slides = raw["model_type"] == "mistral" or (
        raw["model_type"].startswith("qwen") and raw.get("use_sliding_window")
    )
    if not slides or raw["sliding_window"] is None:
        return (0,) * num_layers
    window = _count(raw, "sliding_window")
    if kinds := raw.get("layer_types"):
        if len(kinds) != num_layers:
            raise ValueError(f"layer_types lists {len(kinds)} layers, not {num_layers}")
        return tuple(window if kind == "sliding_attention" else 0 for kind in kinds)
    first = 0 if raw["model_type"] == "mistral" else raw.get("max_window_layers", 28)
    return tuple(window if layer >= first else 0 for layer in range(num_layers))


def _rope(raw: dict[str, Any]) -> tuple[dict[str, Any], int]:
    """The RoPE parameters, and the positions over which they do not change."""
    given = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    rope = {key: value for key, value in given.items() if value is not None}
    kind = rope.setdefault("rope_type", rope.pop("type", "default"))
    if kind not in _ROPE_TYPES:
        raise ValueError(f"the RoPE type {kind!r} is not one of {', '.join(_ROPE_TYPES)}")
    if missing := [key for key in _ROPE_TYPES[kind] if key not in rope]:
        raise ValueError(f"the RoPE type {kind!r} needs {', '.join(missing)}")
    if rope.get("partial_rotary_factor", raw.get("partial_rotary_factor") or 1) != 1:
        raise ValueError("a partial_rotary_factor is not supported")
    rope["rope_theta"] = _positive(rope, "rope_theta", _positive(raw, "rope_theta", 10000.0))
    for name in rope.keys() & {"low_freq_factor", "high_freq_factor", "attention_factor"}:
        _positive(rope, name, None)
    positions = _count(raw, "max_position_embeddings")
    key = "original_max_position_embeddings"
    trained = rope[key] = _count(raw, key, _count(rope, key, positions))
    rope["factor"] = _positive(rope, "factor", positions / trained)
    if kind == "yarn":
        return rope, max(positions, int(trained * rope["factor"]))
    # Past these lengths `longrope` and `dynamic` change the frequencies of earlier tokens too,
    # which would make cached KV depend on the prompt that first computed it.
    return rope, trained if kind == "longrope" else positions


def _count(raw: dict[str, Any], key: str, default: int | None = None) -> int:
    value = _positive(raw, key, default)
    if value != int(value):
        raise ValueError(f"{key} must be a whole number, not {value}")
    return int(value)


def _positive(raw: dict[str, Any], key: str, default: float | None) -> float:
    value = default if raw.get(key) is None else raw[key]
    if value is None:
        raise ValueError(f"{key} is missing")
    if type(value) not in (int, float) or not 0 < value < float("inf"):
        raise ValueError(f"{key} must be a positive number, not {value!r}")
    return float(value)
