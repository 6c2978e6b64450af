"""The supported families: what each leaves unsaid in `config.json`, and what is refused."""

from typing import Any

from kvrelay.common.model.config_values import count

GEMMA = "gemma3_text"
GRANITE = "granitemoehybrid"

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
    GEMMA: {
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131072,
        "tie_word_embeddings": True,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
    },
    GRANITE: {
        "max_position_embeddings": 2048,
        "shared_intermediate_size": 1024,
        "num_local_experts": 8,
        "mamba_n_heads": 128,
        "mamba_n_groups": 1,
        "mamba_d_state": 256,
        "mamba_d_conv": 4,
        "mamba_expand": 2,
    },
}
_GEMMA_REFUSES = "attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention"


def completed(raw: dict[str, Any]) -> dict[str, Any]:
    """With its family's defaults, and one spelling where there are several."""
    for architecture in raw.get("architectures") or []:
        if not architecture.endswith(("ForCausalLM", "Gemma3ForConditionalGeneration")):
            raise ValueError(f"{architecture} is not supported: it does not generate text")
    if raw.get("model_type") == "gemma3":  # Of which we serve the language model.
        outer = {"model_type": GEMMA, "tie_word_embeddings": raw.get("tie_word_embeddings", True)}
        raw = raw | (raw.get("text_config") or {}) | outer
    if (family := raw.get("model_type")) not in _FAMILIES:
        raise ValueError(
            f"the model type {family!r} is not supported. "
            f"Supported types: {', '.join(_FAMILIES)}, gemma3."
        )
    if raw.get("quantization_config"):
        raise ValueError("quantized weights are not supported. Use the unquantized checkpoint.")
    raw = {**_FAMILIES[family], **raw}
    if family == GEMMA:
        return _gemma(raw)
    if raw.get("hidden_act", "silu") not in ("silu", "swish"):
        raise ValueError(f"the activation {raw['hidden_act']!r} is not supported, only silu")
    return _granite(raw) if family == GRANITE else raw


def layer_types(raw: dict[str, Any], *known: str) -> list[str]:
    kinds, num_layers = list(raw["layer_types"]), count(raw, "num_hidden_layers")
    if len(kinds) != num_layers:
        raise ValueError(f"layer_types lists {len(kinds)} layers, not {num_layers}")
    if unknown := [kind for kind in kinds if kind not in known]:
        raise ValueError(f"the layer type {unknown[0]!r} is not one of {', '.join(known)}")
    return kinds


def _gemma(raw: dict[str, Any]) -> dict[str, Any]:
    """Its window layers' RoPE becomes `window_rope_parameters`."""
    for key in _GEMMA_REFUSES:
        if raw.get(key):
            raise ValueError(f"{key} is not supported")
    if (name := raw.get("hidden_activation", "gelu_pytorch_tanh")) != "gelu_pytorch_tanh":
        raise ValueError(f"the activation {name!r} is not supported, only gelu_pytorch_tanh")
    every, ropes = count(raw, "sliding_window_pattern", 6), raw.get("rope_parameters") or {}
    if ropes.keys() - {"full_attention", "sliding_attention"}:
        raise ValueError("rope_parameters must be given for full_attention and sliding_attention")
    numbers = range(1, count(raw, "num_hidden_layers") + 1)
    pattern = ["sliding_attention" if number % every else "full_attention" for number in numbers]
    return raw | {
        "layer_types": raw.get("layer_types") or pattern,
        "rope_scaling": None,
        "rope_parameters": {
            "rope_theta": raw.get("rope_theta", 1e6),
            **(ropes.get("full_attention") or {}),
            **(raw.get("rope_scaling") or {}),
        },
        "window_rope_parameters": {
            "rope_theta": raw.get("rope_local_base_freq", 1e4),
            **(ropes.get("sliding_attention") or {}),
        },
    }


def _granite(raw: dict[str, Any]) -> dict[str, Any]:
    if raw["num_local_experts"]:
        raise ValueError(
            f"the routed experts of {GRANITE} are not supported (num_local_experts must be 0)"
        )
    older = {"mamba": "linear_attention", "attention": "full_attention"}
    listed = raw.get("layer_types") or raw.get("layers_block_type") or []
    kinds = [older.get(kind, kind) for kind in listed]
    if "full_attention" not in kinds:
        raise ValueError("a model with no attention among its layer_types is not supported")
    return raw | {"layer_types": kinds, "intermediate_size": raw["shared_intermediate_size"]}
