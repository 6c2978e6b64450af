"""Translates a GGUF file's metadata into the `config.json` that transformers would have.

A file is refused if it sets a key of its architecture ("llama.*") that no function here reads,
because the key may change what the model computes. *The converter* is llama.cpp's
convert_hf_to_gguf.py.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

from kvrelay.common.model.config_values import RawConfig, read_count, read_positive
from kvrelay.common.model.gguf.header import Metadata, TensorInfo

FLOAT_TYPES = ("F32", "F16", "BF16")
_MAX_LAYERS = 4096
# Keys that may go unread. They repeat what the tensors' shapes say, or describe experts or Mamba-2
# layers, and the converter writes them even for a model that has no such tensors.
_HARMLESS_KEYS = (
    *("vocab_size", "tensor_data_layout", "rope.scaling.finetuned", "expert_used_count"),
    *("ssm.conv_kernel", "ssm.state_size", "ssm.group_count", "ssm.inner_size"),
    "ssm.time_step_rank",
)
_GEMMA3_27B_LAYERS = 62
_YARN_KEYS = {"yarn_beta_fast": "beta_fast", "yarn_beta_slow": "beta_slow"}


class _Keys:
    """The metadata keys of one architecture, such as "llama.block_count", without the prefix."""

    def __init__(self, metadata: Metadata, architecture: str) -> None:
        self._metadata, self._prefix = metadata, f"{architecture}."
        self._read = {self._prefix + key for key in _HARMLESS_KEYS}

    def get(self, key: str, default: Any = None) -> Any:
        return self._metadata.get(self._full_name(key), default)

    def count(self, key: str, default: int | None = None) -> int:
        return read_count(self._metadata, self._full_name(key), default)

    def positive(self, key: str, default: float | None = None) -> float:
        return read_positive(self._metadata, self._full_name(key), default)

    def require(self, key: str, value: object) -> None:
        """Refuse the file if it has `key` with another value."""
        if (found := self.get(key, value)) != value:
            raise ValueError(f"{self._prefix}{key} = {found!r:.80} is not supported, only {value}")

    def refuse_unread(self) -> None:
        for key, value in self._metadata.items():
            if key.startswith(self._prefix) and key not in self._read and value:
                raise ValueError(f"the setting {key:.80} = {value!r:.80} is not supported")

    def _full_name(self, key: str) -> str:
        self._read.add(name := self._prefix + key)
        return name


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
    if not isinstance(architecture, str) or architecture not in _FAMILY_KEYS:
        raise ValueError(
            f"the architecture {architecture!r:.80} is not supported. "
            f"Supported GGUF architectures: {', '.join(_FAMILY_KEYS)}."
        )
    return architecture


def translate_config(
    metadata: Metadata, tensors: dict[str, TensorInfo], rope_factors: list[float] | None
) -> RawConfig:
    """`rope_factors` holds the tensor "rope_freqs", if any. Raise `ValueError` to refuse a file."""
    keys = _Keys(metadata, architecture := find_architecture(metadata))
    if keys.get("expert_count"):
        raise ValueError("GGUF models with experts are not supported")
    if "token_embd.weight" not in tensors:
        raise ValueError("the file has no weights: the tensor token_embd.weight is missing")
    if (num_layers := keys.count("block_count")) > min(len(tensors), _MAX_LAYERS):
        raise ValueError(f"{len(tensors)} tensors cannot make {num_layers} layers")
    hidden_size, num_heads = keys.count("embedding_length"), keys.count("attention.head_count")
    head_dim = keys.count("attention.key_length", hidden_size // num_heads)
    keys.require("attention.value_length", head_dim)
    keys.require("rope.dimension_count", head_dim)
    keys.require("attention.causal", True)
    config = {
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "hidden_size": hidden_size,
        "intermediate_size": keys.count("feed_forward_length"),
        "num_hidden_layers": num_layers,
        "num_attention_heads": num_heads,
        "head_dim": head_dim,
        "rms_norm_eps": keys.positive("attention.layer_norm_rms_epsilon"),
        "max_position_embeddings": keys.count("context_length"),
        "rope_parameters": _rope_parameters(keys, rope_factors),
        "tie_word_embeddings": "output.weight" not in tensors,
        "dtype": _dtype(tensors),
    }
    config |= _FAMILY_KEYS[architecture](keys, config)
    keys.refuse_unread()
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


def _rope_parameters(keys: _Keys, factors: list[float] | None) -> RawConfig:
    rope: RawConfig = {"rope_type": "default", "rope_theta": keys.positive("rope.freq_base", 1e4)}
    kind = keys.get("rope.scaling.type", "linear")
    factor = keys.get("rope.scaling.factor") or keys.get("rope.scale_linear") or 1.0
    positions = keys.count("context_length")
    trained_positions = keys.get("rope.scaling.original_context_length") or positions
    keys.require("rope.scaling.attn_factor", 1)
    if kind not in ("none", "linear", "yarn"):
        raise ValueError(f"the RoPE scaling {kind!r:.80} is not supported in a GGUF file")
    is_scaled = kind != "none" and factor != 1
    if factors is not None:
        if is_scaled:
            raise ValueError(f"rope_freqs together with {kind} RoPE scaling is not supported")
        # The converter stores Llama 3's scaling as one divisor for each frequency. LongRoPE with
        # equal short and long factors computes exactly that.
        return rope | {
            "rope_type": "longrope",
            "short_factor": factors,
            "long_factor": factors,
            "factor": 1.0,
            "attention_factor": 1.0,
            "original_max_position_embeddings": positions,
        }
    if is_scaled:
        rope |= {"rope_type": kind, "factor": factor}
    if is_scaled and kind == "yarn":
        keys.require("rope.scaling.yarn_ext_factor", 1)
        rope["original_max_position_embeddings"] = trained_positions
        rope["truncate"] = bool(keys.get("rope.scaling.yarn_truncate", True))
        for stored, name in _YARN_KEYS.items():
            if keys.get(f"rope.scaling.{stored}"):
                rope[name] = keys.positive(f"rope.scaling.{stored}")
    return rope


def _decoder(model_type: str, keys: _Keys, config: RawConfig) -> RawConfig:
    num_kv_heads = keys.count("attention.head_count_kv", config["num_attention_heads"])
    return {"model_type": model_type, "num_key_value_heads": num_kv_heads}


def _llama(keys: _Keys, config: RawConfig) -> RawConfig:
    """Mistral's files have the architecture "llama" too. Mistral is Llama with a sliding window."""
    if window := keys.get("attention.sliding_window"):
        return _decoder("mistral", keys, config) | {"sliding_window": window}
    return _decoder("llama", keys, config)


def _gemma3(keys: _Keys, config: RawConfig) -> RawConfig:
    num_layers, window = config["num_hidden_layers"], keys.get("attention.sliding_window")
    has_window = keys.get("attention.sliding_window_pattern")
    if not isinstance(has_window, list):
        period = keys.count("attention.sliding_window_pattern", 6)
        has_window = [number % period for number in range(1, num_layers + 1)]
    # The file lacks `query_pre_attn_scalar`. As in llama.cpp, the number of layers decides it.
    is_27b = num_layers == _GEMMA3_27B_LAYERS
    scalar = (
        config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
    )
    window_theta = keys.positive("rope.freq_base_swa", 1e4)
    return _decoder("gemma3_text", keys, config) | {
        "sliding_window": window or None,
        "layer_types": [
            "sliding_attention" if window and each else "full_attention" for each in has_window
        ],
        "query_pre_attn_scalar": scalar,
        "rope_parameters": {
            "full_attention": config["rope_parameters"],
            "sliding_attention": {"rope_type": "default", "rope_theta": window_theta},
        },
        # Gemma's activations overflow float16.
        "dtype": "bfloat16" if config["dtype"] == "float16" else config["dtype"],
    }


def _granite(keys: _Keys, config: RawConfig) -> RawConfig:
    """Granite without Mamba-2 layers. The number of KV heads may be given for each layer."""
    kv_heads = keys.get("attention.head_count_kv", config["num_attention_heads"])
    if not isinstance(kv_heads, list):
        kv_heads = [kv_heads] * config["num_hidden_layers"]
    if len(counts := set(kv_heads) - {0}) != 1:
        raise ValueError("the attention layers must all have the same number of KV heads")
    width = keys.get("expert_shared_feed_forward_length") or config["intermediate_size"]
    return {
        "model_type": "granitemoehybrid",
        "num_key_value_heads": counts.pop(),
        "layer_types": ["full_attention" if each else "linear_attention" for each in kv_heads],
        "num_local_experts": 0,
        "shared_intermediate_size": width,
        # llama.cpp uses this key to say whether Granite has RoPE at all.
        "position_embedding_type": "rope" if keys.get("rope.scaling.finetuned", True) else "nope",
        "embedding_multiplier": keys.positive("embedding_scale", 1),
        "attention_multiplier": keys.positive("attention.scale", config["head_dim"] ** -0.5),
        "residual_multiplier": keys.positive("residual_scale", 1),
        "logits_scaling": keys.positive("logit_scale", 1),
        "mamba_n_heads": 1,  # Unused, but must divide the model's width, which the default may not.
    }


def _granite_hybrid(keys: _Keys, config: RawConfig) -> RawConfig:
    return _granite(keys, config) | {
        # For Mamba-2, llama.cpp stores the number of heads under this key.
        "mamba_n_heads": keys.count("ssm.time_step_rank"),
        "mamba_n_groups": keys.count("ssm.group_count"),
        "mamba_d_state": keys.count("ssm.state_size"),
        "mamba_d_conv": keys.count("ssm.conv_kernel"),
        "mamba_expand": keys.count("ssm.inner_size") // config["hidden_size"],
    }


# By `general.architecture`: the keys of config.json that the family adds or replaces.
_FAMILY_KEYS: dict[str, Callable[[_Keys, RawConfig], RawConfig]] = {
    "llama": _llama,
    "qwen2": lambda keys, config: _decoder("qwen2", keys, config),
    "qwen3": lambda keys, config: _decoder("qwen3", keys, config),
    "gemma3": _gemma3,
    "granite": _granite,
    "granitehybrid": _granite_hybrid,
}
