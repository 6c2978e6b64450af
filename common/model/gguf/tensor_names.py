"""Maps the names of a GGUF file's tensors to the names that transformers gives them."""

import re
from collections.abc import Iterable

ROPE_FACTORS = "rope_freqs.weight"  # `config.py` turns this tensor into RoPE parameters.

_OUTSIDE_LAYERS = {
    "token_embd.weight": "model.embed_tokens.weight",
    "output_norm.weight": "model.norm.weight",
    "output.weight": "lm_head.weight",
}


def _with_bias(modules: dict[str, str]) -> dict[str, str]:
    kinds = "weight", "bias"
    return {f"{own}.{kind}": f"{name}.{kind}" for own, name in modules.items() for kind in kinds}


_ATTENTION = {
    "attn_norm.weight": "input_layernorm.weight",
    "ffn_norm.weight": "post_attention_layernorm.weight",
} | _with_bias(
    {
        "attn_q": "self_attn.q_proj",
        "attn_k": "self_attn.k_proj",
        "attn_v": "self_attn.v_proj",
        "attn_output": "self_attn.o_proj",
    }
)
_LLAMA = _ATTENTION | _with_bias(
    {"ffn_gate": "mlp.gate_proj", "ffn_up": "mlp.up_proj", "ffn_down": "mlp.down_proj"}
)
_QWEN3 = _LLAMA | {
    "attn_q_norm.weight": "self_attn.q_norm.weight",
    "attn_k_norm.weight": "self_attn.k_norm.weight",
}
_GEMMA3 = _QWEN3 | {
    "post_attention_norm.weight": "post_attention_layernorm.weight",
    "ffn_norm.weight": "pre_feedforward_layernorm.weight",
    "post_ffw_norm.weight": "post_feedforward_layernorm.weight",
}
_GRANITE = _ATTENTION | {
    "ffn_gate.weight": "shared_mlp.input_linear.weight",
    "ffn_up.weight": "shared_mlp.input_linear.weight",
    "ffn_down.weight": "shared_mlp.output_linear.weight",
}
_MAMBA = {
    "ssm_dt.bias": "mamba.dt_bias",
    "ssm_a": "mamba.A_log",
    "ssm_d": "mamba.D",
    "ssm_norm.weight": "mamba.norm.weight",
} | _with_bias(
    {"ssm_in": "mamba.in_proj", "ssm_conv1d": "mamba.conv1d", "ssm_out": "mamba.out_proj"}
)
# The tensors of one layer, by `general.architecture`.
LAYER_TENSORS = {
    "llama": _LLAMA,
    "qwen2": _LLAMA,
    "qwen3": _QWEN3,
    "gemma3": _GEMMA3,
    "granite": _GRANITE,
    "granitehybrid": _GRANITE | _MAMBA,
}


def map_tensor_names(
    architecture: str, num_layers: int, stored_names: Iterable[str]
) -> dict[str, list[str]]:
    """Map each tensor's name in transformers to the GGUF tensors whose rows make it up.

    Only Granite's fused gate and up projection consists of two. Raise `ValueError` for a tensor
    that no layer would read, since the model would give wrong output without that tensor.
    """
    in_layer, mapped = LAYER_TENSORS[architecture], dict[str, list[str]]()
    for stored in sorted(set(stored_names) - {ROPE_FACTORS}):  # "ffn_gate" sorts before "ffn_up".
        match = re.fullmatch(r"blk\.(0|[1-9][0-9]{0,5})\.(.+)", stored)
        if stored in _OUTSIDE_LAYERS:
            name = _OUTSIDE_LAYERS[stored]
        elif match and match[2] in in_layer and int(match[1]) < num_layers:
            name = f"model.layers.{match[1]}.{in_layer[match[2]]}"
        else:
            raise ValueError(
                f"the tensor {stored!r:.80} is not supported in a {architecture} model "
                f"of {num_layers} layers"
            )
        mapped.setdefault(name, []).append(stored)
    return mapped
