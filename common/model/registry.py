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
    deepseek_v32,
    gemma3,
    granite,
    llama,
    mistral,
    qwen2,
    qwen3,
)


@dataclass(frozen=True)
class ModelFamily:
    """The two halves of one model family."""

    read_config: Callable[[RawConfig], ModelConfig]
    # The name of a module in `engine/models/`. It is only a name here, as the module imports torch.
    layers_module: str
    # The end of the class name that `config.json` gives under "architectures".
    architecture_suffix: str = "ForCausalLM"


# By the `model_type` in `config.json`.
FAMILIES = {
    "llama": ModelFamily(llama.read_config, "llama"),
    "mistral": ModelFamily(mistral.read_config, "llama"),
    "qwen2": ModelFamily(qwen2.read_config, "llama"),
    "qwen3": ModelFamily(qwen3.read_config, "qwen3"),
    "deepseek_v32": ModelFamily(deepseek_v32.read_config, "deepseek_v32"),
    "gemma3_text": ModelFamily(gemma3.read_config, "gemma3"),
    "granitemoehybrid": ModelFamily(granite.read_config, "granite"),
    "gemma3": ModelFamily(gemma3.read_multimodal, "gemma3", "Gemma3ForConditionalGeneration"),
}


def find_family(raw: RawConfig) -> ModelFamily:
    """Return the family of a `config.json`. Raise `ValueError` if the model cannot be served."""
    text_generators = tuple(family.architecture_suffix for family in FAMILIES.values())
    for architecture in raw.get("architectures") or []:
        if not architecture.endswith(text_generators):
            raise ValueError(f"{architecture} is not supported: it does not generate text")
    if (model_type := raw.get("model_type")) not in FAMILIES:
        raise ValueError(
            f"the model type {model_type!r} is not supported. "
            f"Supported types: {', '.join(FAMILIES)}."
        )
    return FAMILIES[model_type]
