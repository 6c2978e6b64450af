"""Reads the keys of `config.json` that several families have."""

from collections.abc import Iterable

from kvrelay.common.model.config import ExpertsConfig, ModelConfig
from kvrelay.common.model.config_values import RawConfig, read_count, read_positive, read_rope

_MTP_LAYER_KEYS = "num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers"


def read_decoder_config(raw: RawConfig, *, allows_partial_rope: bool = False) -> ModelConfig:
    """Read a plain decoder such as Llama: full attention and a dense MLP in every layer."""
    hidden_size, num_heads = read_count(raw, "hidden_size"), read_count(raw, "num_attention_heads")
    num_kv_heads = read_count(raw, "num_key_value_heads", num_heads)
    head_dim = read_count(raw, "head_dim", hidden_size // num_heads)
    if num_heads % num_kv_heads or head_dim % 2:
        raise ValueError("num_key_value_heads must divide the heads, and head_dim must be even")
    tied = raw.get("tie_word_embeddings") or False
    if not isinstance(tied, bool):
        raise ValueError(f"tie_word_embeddings must be true or false, not {tied!r}")
    rope, max_positions = read_rope(raw, head_dim, allows_partial=allows_partial_rope)
    return ModelConfig(
        family=raw["model_type"],
        vocab_size=read_count(raw, "vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=read_count(raw, "intermediate_size"),
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        windows=(0,) * read_count(raw, "num_hidden_layers"),
        norm_eps=read_positive(raw, "rms_norm_eps", 1e-6),
        tied_embeddings=tied,
        rope=rope,
        max_positions=max_positions,
        dtype=raw.get("dtype") or raw.get("torch_dtype") or "float32",
        num_mtp_layers=next((read_count(raw, key) for key in _MTP_LAYER_KEYS if raw.get(key)), 0),
    )


def read_experts(
    raw: RawConfig,
    count_key: str,
    width_key: str,
    per_token_key: str = "num_experts_per_tok",
    layers: Iterable[int] | None = None,
) -> ExpertsConfig:
    """Read routed experts with softmax scoring. Without `layers`, every layer has experts."""
    count, per_token = read_count(raw, count_key), read_count(raw, per_token_key)
    if per_token > count:
        raise ValueError(f"{per_token_key} is {per_token}, but {count_key} is only {count}")
    layers = range(read_count(raw, "num_hidden_layers")) if layers is None else layers
    return ExpertsConfig(tuple(layers), count, per_token, read_count(raw, width_key))


def require_gelu(raw: RawConfig) -> None:
    """Refuse a model whose MLP has an activation other than Gemma's."""
    if (name := raw.get("hidden_activation", "gelu_pytorch_tanh")) != "gelu_pytorch_tanh":
        raise ValueError(f"the activation {name!r} is not supported, only gelu_pytorch_tanh")


def require_silu(raw: RawConfig) -> None:
    """Refuse a model whose MLP has an activation other than SiLU."""
    if raw.get("hidden_act", "silu") not in ("silu", "swish"):
        raise ValueError(f"the activation {raw['hidden_act']!r} is not supported, only silu")
