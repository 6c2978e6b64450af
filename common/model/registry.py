"""The list of supported model families.

A family has two halves. Its *config half*, in `families/`, reads `config.json`, and needs no torch,
so the router uses it too. Its *layers half*, in `engine/models/`, builds the layers from the
weights. To add a family, write the two halves and add one line to `FAMILIES`.
"""

from collections.abc import Callable
from dataclasses import dataclass

from kvrelay.common.model.config import ModelConfig
from kvrelay.common.model.config_values import RawConfig
from kvrelay.common.model.families import (
    deepseek_v3,
    deepseek_v32,
    gemma3,
    gemma4,
    gpt_oss,
    granite,
    llama,
    mistral,
    mixtral,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_moe,
)


@dataclass(frozen=True)
class ModelFamily:
    """The two halves of one model family."""

    read_config: Callable[[RawConfig], ModelConfig]
    # The name of a module in `engine/models/`. It is only a name here, as the module imports torch.
    layers_module: str


# By the `model_type` in `config.json`.
FAMILIES = {
    "llama": ModelFamily(llama.read_config, "llama"),
    "mistral": ModelFamily(mistral.read_config, "llama"),
    "qwen2": ModelFamily(qwen2.read_config, "llama"),
    "qwen3": ModelFamily(qwen3.read_config, "qwen3"),
    "qwen3_moe": ModelFamily(qwen3_moe.read_config, "qwen3"),
    "qwen3_5_text": ModelFamily(qwen3_5.read_config, "qwen3_5"),
    "qwen3_5_moe_text": ModelFamily(qwen3_5.read_moe_config, "qwen3_5"),
    "mixtral": ModelFamily(mixtral.read_config, "mixtral"),
    "gpt_oss": ModelFamily(gpt_oss.read_config, "gpt_oss"),
    "deepseek_v3": ModelFamily(deepseek_v3.read_config, "deepseek"),
    "deepseek_v32": ModelFamily(deepseek_v32.read_config, "deepseek"),
    "gemma3_text": ModelFamily(gemma3.read_config, "gemma3"),
    "gemma4_text": ModelFamily(gemma4.read_config, "gemma4"),
    "gemma4_unified_text": ModelFamily(gemma4.read_unified_config, "gemma4"),
    "granitemoe": ModelFamily(granite.read_moe_config, "granite"),
    "granitemoeshared": ModelFamily(granite.read_moe_config, "granite"),
    "granitemoehybrid": ModelFamily(granite.read_config, "granite"),
}


def read_model_config(raw: RawConfig) -> ModelConfig:
    """Read a `config.json` with its family's reader. Raise `ValueError` if it cannot be served."""
    for architecture in raw.get("architectures") or []:
        if not architecture.endswith(("ForCausalLM", "ForConditionalGeneration")):
            raise ValueError(f"{architecture} is not supported: it does not generate text")
    if raw.get("model_type") == "gemma3":
        return gemma3.read_multimodal(raw)
    if {"text_config", "vision_config"} <= raw.keys() and raw.get("model_type") not in FAMILIES:
        raw = _language_model(raw)
    if (model_type := raw.get("model_type")) not in FAMILIES:
        raise ValueError(
            f"the model type {model_type!r} is not supported. "
            f"Supported types: {', '.join(FAMILIES)}."
        )
    return FAMILIES[model_type].read_config(raw)


def _language_model(raw: RawConfig) -> RawConfig:
    """The configuration of the language model inside a vision model. Only its text is served."""
    outer = {key: raw[key] for key in ("dtype", "torch_dtype") if raw.get(key)}
    inner = {key: value for key, value in raw["text_config"].items() if value or key not in outer}
    # The wrapper owns the output head, and so may tie the head where the language model does not.
    tied = {"tie_word_embeddings": True} if raw.get("tie_word_embeddings") else {}
    return outer | inner | tied
