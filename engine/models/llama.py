"""The layers of Llama, Mistral and Qwen2: grouped-query attention and a SiLU-gated MLP.

Sliding windows come from the `ModelConfig`, and a projection has a bias if the checkpoint has one.
"""

from kvrelay.engine.layers.attention.grouped_query import GroupedQueryProjections
from kvrelay.engine.layers.attention.mixer import AttentionMixer
from kvrelay.engine.layers.decoder import LayerModules
from kvrelay.engine.layers.mixer import LayerIndex
from kvrelay.engine.layers.mlp import load_gated_mlp
from kvrelay.engine.models.base import FamilyLayers, pre_norm_layer
from kvrelay.engine.weights.loader import WeightLoader


def load_layer(loader: WeightLoader, index: LayerIndex) -> LayerModules:
    config = loader.config
    mixer = AttentionMixer(GroupedQueryProjections(loader.at("self_attn")), config, index)
    mlp = load_gated_mlp(loader.at("mlp"), config.intermediate_size, loader.kernels.silu_mul)
    return pre_norm_layer(loader, mixer, mlp)


LAYERS = FamilyLayers(load_layer)
