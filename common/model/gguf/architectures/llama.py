"""The architecture "llama", which the files of Mistral and Mixtral have too."""

from kvrelay.common.model.config_values import RawConfig
from kvrelay.common.model.gguf.architectures.base import read_decoder, read_experts, read_mlp
from kvrelay.common.model.gguf.keys import ArchitectureKeys


def read_llama(keys: ArchitectureKeys, config: RawConfig) -> RawConfig:
    """Mistral is Llama with a sliding window, and Mixtral is Mistral with experts."""
    found = read_decoder("llama", keys, config) | read_mlp(keys)
    if window := keys.get("attention.sliding_window"):
        found |= {"model_type": "mistral", "sliding_window": window}
    if "blk.0.ffn_gate.0.weight" in keys.tensor_names:
        raise ValueError(
            "the file has separate tensors for each expert, as llama.cpp wrote before April 2024. "
            "Convert the model again with a current llama.cpp."
        )
    if keys.get("expert_count"):
        found |= {"model_type": "mixtral"} | read_experts(keys)
    return found
