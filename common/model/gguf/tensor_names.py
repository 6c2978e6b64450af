"""Maps the names of a GGUF file's tensors to the names that transformers gives them."""

import re
from collections.abc import Iterable

from kvrelay.common.model.config import ModelConfig

ROPE_FACTORS = "rope_freqs.weight"  # `config.py` turns this tensor into RoPE parameters.
LAYER_TENSOR = re.compile(r"blk\.(0|[1-9][0-9]{0,5})\.(.+)")  # The layer, and the name inside it.

_OUTSIDE_LAYERS = {
    "token_embd.weight": "model.embed_tokens.weight",
    "output_norm.weight": "model.norm.weight",
    "output.weight": "lm_head.weight",
}
_PER_LAYER_EMBEDDING = {
    "per_layer_token_embd.weight": "model.embed_tokens_per_layer.weight",
    "per_layer_model_proj.weight": "model.per_layer_model_projection.weight",
    "per_layer_proj_norm.weight": "model.per_layer_projection_norm.weight",
}


def _weights(modules: dict[str, str]) -> dict[str, str]:
    return {f"{own}.weight": f"{name}.weight" for own, name in modules.items()}


def _with_bias(modules: dict[str, str]) -> dict[str, str]:
    return _weights(modules) | {f"{own}.bias": f"{name}.bias" for own, name in modules.items()}


def _mlp(module: str, suffix: str = "") -> dict[str, str]:
    return {f"ffn_{name}{suffix}": f"{module}.{name}_proj" for name in ("gate", "up", "down")}


def _stacks(
    module: str, names: Iterable[str] = ("gate", "up", "gate_up", "down")
) -> dict[str, str]:
    """The stacks of routed experts, under the names that `ExpertReader` looks for."""
    return {f"ffn_{name}_exps.weight": f"{module}.{name}_proj" for name in names}


_NORMS = _weights({"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"})
# Qwen3.5 and gpt-oss have another name for the norm before the MLP.
_POST_ATTENTION_NORMS = _weights(
    {"attn_norm": "input_layernorm", "post_attention_norm": "post_attention_layernorm"}
)
_ATTENTION = _with_bias(
    {
        "attn_q": "self_attn.q_proj",
        "attn_k": "self_attn.k_proj",
        "attn_v": "self_attn.v_proj",
        "attn_output": "self_attn.o_proj",
    }
)
_QK_NORMS = _weights({"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"})
_MLP = _with_bias(_mlp("mlp"))
_EXPERTS = _weights({"ffn_gate_inp": "mlp.gate"}) | _stacks("mlp.experts")

_LLAMA = _NORMS | _ATTENTION | _MLP
_MIXTRAL = (
    _NORMS
    | _ATTENTION
    | _weights({"ffn_gate_inp": "block_sparse_moe.gate"})
    | _stacks("block_sparse_moe.experts")
)
_QWEN3_5_MIXERS = (
    _POST_ATTENTION_NORMS
    | _ATTENTION
    | _QK_NORMS
    | {"ssm_dt.bias": "linear_attn.dt_bias", "ssm_a": "linear_attn.A_log"}
    | _weights(
        {
            "attn_qkv": "linear_attn.in_proj_qkv",
            "attn_gate": "linear_attn.in_proj_z",
            "ssm_beta": "linear_attn.in_proj_b",
            "ssm_alpha": "linear_attn.in_proj_a",
            "ssm_conv1d": "linear_attn.conv1d",
            "ssm_norm": "linear_attn.norm",
            "ssm_out": "linear_attn.out_proj",
        }
    )
)
_QWEN3_5_SHARED_EXPERT = _weights(
    _mlp("mlp.shared_expert", "_shexp") | {"ffn_gate_inp_shexp": "mlp.shared_expert_gate"}
)
_GPT_OSS = (
    _POST_ATTENTION_NORMS
    | _ATTENTION
    | {"attn_sinks.weight": "self_attn.sinks"}
    | _with_bias({"ffn_gate_inp": "mlp.router"})
    # GGUF's fused stack is left out, since its rows do not alternate as those of gpt-oss's do.
    | _stacks("mlp.experts", ("gate", "up", "down"))
    | {f"ffn_{name}_exps.bias": f"mlp.experts.{name}_proj_bias" for name in ("gate", "up", "down")}
)
_GEMMA3 = (
    _POST_ATTENTION_NORMS
    | _ATTENTION
    | _QK_NORMS
    | _MLP
    | _weights(
        {"ffn_norm": "pre_feedforward_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}
    )
)
_GEMMA4 = (
    _GEMMA3
    | _stacks("experts")
    | {
        "layer_output_scale.weight": "layer_scalar",
        "ffn_gate_inp.scale": "router.scale",
        "ffn_down_exps.scale": "router.per_expert_scale",
    }
    | _weights(
        {
            "ffn_gate_inp": "router.proj",
            "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
            "post_ffw_norm_1": "post_feedforward_layernorm_1",
            "post_ffw_norm_2": "post_feedforward_layernorm_2",
            "inp_gate": "per_layer_input_gate",
            "proj": "per_layer_projection",
            "post_norm": "post_per_layer_input_norm",
        }
    )
)
_GRANITE_MLPS = (
    _weights(
        {
            f"ffn_{name}{suffix}": f"shared_mlp.{module}_linear"
            for name, module in {"gate": "input", "up": "input", "down": "output"}.items()
            for suffix in ("", "_shexp")  # The MLP has the suffix if the layer also has experts.
        }
    )
    | _stacks("block_sparse_moe.experts", ("gate", "up"))
    | _weights(
        {
            "ffn_gate_inp": "block_sparse_moe.router.layer",
            "ffn_down_exps": "block_sparse_moe.output_linear",
        }
    )
)
_MAMBA = {
    "ssm_dt.bias": "mamba.dt_bias",
    "ssm_a": "mamba.A_log",
    "ssm_d": "mamba.D",
    "ssm_norm.weight": "mamba.norm.weight",
} | _with_bias(
    {"ssm_in": "mamba.in_proj", "ssm_conv1d": "mamba.conv1d", "ssm_out": "mamba.out_proj"}
)
_DEEPSEEK_V3 = (
    _NORMS
    | _MLP
    | _EXPERTS
    | {"exp_probs_b.bias": "mlp.gate.e_score_correction_bias"}
    | _weights(
        _mlp("mlp.shared_experts", "_shexp")
        | {
            "attn_q": "self_attn.q_proj",
            "attn_q_a": "self_attn.q_a_proj",
            "attn_q_a_norm": "self_attn.q_a_layernorm",
            "attn_q_b": "self_attn.q_b_proj",
            "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
            "attn_kv_a_norm": "self_attn.kv_a_layernorm",
            # Older files have this matrix whole, and newer ones have its two halves.
            **dict.fromkeys(("attn_kv_b", "attn_k_b", "attn_v_b"), "self_attn.kv_b_proj"),
            "attn_output": "self_attn.o_proj",
        }
    )
)
_INDEXER = _with_bias({"indexer.k_norm": "self_attn.indexer.k_norm"}) | _weights(
    {
        "indexer.attn_q_b": "self_attn.indexer.wq_b",
        "indexer.attn_k": "self_attn.indexer.wk",
        "indexer.proj": "self_attn.indexer.weights_proj",
    }
)
# The tensors of one layer, by `ModelConfig.family`.
_LAYER_TENSORS = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "mixtral": _MIXTRAL,
    "qwen2": _LLAMA,
    "qwen3": _LLAMA | _QK_NORMS,
    "qwen3_moe": _NORMS | _ATTENTION | _QK_NORMS | _EXPERTS,
    "qwen3_5_text": _QWEN3_5_MIXERS | _MLP,
    "qwen3_5_moe_text": _QWEN3_5_MIXERS | _EXPERTS | _QWEN3_5_SHARED_EXPERT,
    "gpt_oss": _GPT_OSS,
    "gemma3_text": _GEMMA3,
    "gemma4_text": _GEMMA4,
    "granitemoehybrid": _NORMS | _ATTENTION | _MAMBA | _GRANITE_MLPS,
    "deepseek_v3": _DEEPSEEK_V3,
    "deepseek_v32": _DEEPSEEK_V3 | _INDEXER,
}


def map_tensor_names(config: ModelConfig, stored_names: Iterable[str]) -> dict[str, list[str]]:
    """Map each tensor's name in transformers to the GGUF tensors that make it up.

    Only Granite's fused gate and up projection and DeepSeek's `kv_b_proj` consist of two. Raise
    `ValueError` for a tensor that no layer would read, since the model would give wrong output
    without that tensor. The layers for multi-token prediction are left out, as they are not run.
    """
    in_layer, mapped = _LAYER_TENSORS[config.family], dict[str, list[str]]()
    outside = _OUTSIDE_LAYERS | (_PER_LAYER_EMBEDDING if config.per_layer_input_size else {})
    mtp_layers = range(config.num_layers, config.num_layers + config.num_mtp_layers)
    # "ffn_gate" sorts before "ffn_up", and "attn_k_b" before "attn_v_b".
    for stored in sorted(set(stored_names) - {ROPE_FACTORS}):
        if (match := LAYER_TENSOR.fullmatch(stored)) and int(match[1]) in mtp_layers:
            continue
        if stored in outside:
            name = outside[stored]
        elif match and match[2] in in_layer and _has_place(config, int(match[1]), match[2]):
            name = f"model.layers.{match[1]}.{in_layer[match[2]]}"
        else:
            raise ValueError(
                f"the tensor {stored!r:.80} is not supported in a {config.family} model "
                f"of {config.num_layers} layers"
            )
        mapped.setdefault(name, []).append(stored)
    return mapped


def _has_place(config: ModelConfig, layer: int, name_in_layer: str) -> bool:
    """Whether the model has this layer, and for a stack, whether the layer has experts."""
    if "_exps." in name_in_layer:
        return config.experts is not None and layer in config.experts.layers
    return layer < config.num_layers
