"""Translates a GGUF file's metadata into the `ModelConfig` that its `config.json` would give."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from kvrelay.common.model.config import ModelConfig
from kvrelay.common.model.config_values import RawConfig
from kvrelay.common.model.gguf.architectures import deepseek, gemma, gpt_oss, granite, llama, qwen
from kvrelay.common.model.gguf.header import Metadata, TensorInfo
from kvrelay.common.model.gguf.keys import ArchitectureKeys
from kvrelay.common.model.registry import read_model_config

FLOAT_TYPES = ("F32", "F16", "BF16")
_MAX_LAYERS = 4096
# By `general.architecture`: reads the keys of config.json that the architecture adds or replaces.
_ARCHITECTURES: dict[str, Callable[[ArchitectureKeys, RawConfig], RawConfig]] = {
    "llama": llama.read_llama,
    "qwen2": qwen.read_qwen2,
    "qwen3": qwen.read_qwen3,
    "qwen3moe": qwen.read_qwen3_moe,
    "qwen35": qwen.read_qwen3_5,
    "qwen35moe": qwen.read_qwen3_5_moe,
    "gpt-oss": gpt_oss.read_gpt_oss,
    "gemma3": gemma.read_gemma3,
    "gemma4": gemma.read_gemma4,
    "granite": granite.read_granite,
    "granitemoe": granite.read_granite,
    "granitehybrid": granite.read_granite_hybrid,
    "deepseek2": deepseek.read_deepseek_v3,
    "deepseek32": deepseek.read_deepseek_v32,
}


def find_architecture(metadata: Metadata) -> str:
    """Return `general.architecture`. Raise `ValueError` unless it is a supported language model."""
    architecture = metadata.get("general.architecture")
    if metadata.get("general.type") == "adapter":
        raise ValueError(
            "this is a LoRA adapter, not a model. Merge it into its base model with "
            "llama-export-lora, and serve the result."
        )
    if architecture == "clip":
        raise ValueError("this is an image or audio encoder (mmproj). Name the model's own file.")
    if not isinstance(architecture, str) or architecture not in _ARCHITECTURES:
        raise ValueError(
            f"the architecture {architecture!r:.80} is not supported. "
            f"Supported GGUF architectures: {', '.join(_ARCHITECTURES)}."
        )
    if any(key.startswith("prism.hadamard.") for key in metadata):
        raise ValueError("weights with a Hadamard transform (prism.hadamard) are not supported")
    return architecture


def translate_config(
    metadata: Metadata, tensors: dict[str, TensorInfo], rope_factors: list[float] | None
) -> ModelConfig:
    """`rope_factors` holds the tensor "rope_freqs", if any. Raise `ValueError` to refuse a file."""
    architecture = find_architecture(metadata)
    keys = ArchitectureKeys(metadata, architecture, tensors, rope_factors)
    if "token_embd.weight" not in tensors:
        raise ValueError("the file has no weights: the tensor token_embd.weight is missing")
    if (num_blocks := keys.count("block_count")) > min(len(tensors), _MAX_LAYERS):
        raise ValueError(f"{len(tensors)} tensors cannot make {num_blocks} layers")
    num_mtp_layers = keys.count("nextn_predict_layers") if keys.get("nextn_predict_layers") else 0
    if num_mtp_layers >= num_blocks:
        raise ValueError("the file has only layers for multi-token prediction")
    keys.require("attention.causal", True)
    raw = {
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "hidden_size": keys.count("embedding_length"),
        "num_hidden_layers": num_blocks - num_mtp_layers,
        "num_nextn_predict_layers": num_mtp_layers,
        "num_attention_heads": keys.count("attention.head_count"),
        "rms_norm_eps": keys.positive("attention.layer_norm_rms_epsilon"),
        "max_position_embeddings": keys.count("context_length"),
        "tie_word_embeddings": "output.weight" not in tensors,
        "dtype": _dtype(tensors),
    }
    raw |= _ARCHITECTURES[architecture](keys, raw)
    keys.refuse_unread()
    config = read_model_config(raw)
    if config.recurrent and config.recurrent.kind == "delta_net":
        # The converter reorders the value heads, and with them the columns of the output
        # projection. Columns cannot be put back inside quantized blocks, so the order is kept.
        return replace(config, recurrent=replace(config.recurrent, has_interleaved_groups=True))
    return config


def commonest_type(tensors: dict[str, TensorInfo]) -> str:
    """The block type that holds the most bytes."""
    sizes = Counter[str]()
    for info in tensors.values():
        sizes[info.type_name] += info.num_bytes
    return sizes.most_common(1)[0][0]


def _dtype(tensors: dict[str, TensorInfo]) -> str:
    """The dtype for `--dtype auto`. A quantized model gets bfloat16, as float16 may overflow."""
    if any(info.type_name not in FLOAT_TYPES for info in tensors.values()):
        return "bfloat16"
    return {"F32": "float32", "F16": "float16"}.get(commonest_type(tensors), "bfloat16")
