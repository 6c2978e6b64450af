"""The layers of Qwen3: Llama's, with an RMSNorm on each query and key head."""

from kvrelay.engine.layers.attention import GroupedQueryProjections
from kvrelay.engine.layers.decoder import LayerModules
from kvrelay.engine.layers.mixer import AttentionMixer, LayerIndex
from kvrelay.engine.layers.mlp import load_gated_mlp
from kvrelay.engine.models.base import FamilyLayers
from kvrelay.engine.weights.loader import WeightLoader


def load_layer(loader: WeightLoader, index: LayerIndex) -> LayerModules:
    config = loader.config
    projections = GroupedQueryProjections(loader.at("self_attn"), qk_norm=True)
    return LayerModules(
        mixer_norm=loader.rms_norm("input_layernorm", config.hidden_size),
        mixer=AttentionMixer(projections, config, index),
        mlp_norm=loader.rms_norm("post_attention_layernorm", config.hidden_size),
        mlp=load_gated_mlp(loader.at("mlp"), config.intermediate_size, loader.kernels.silu_mul),
    )


LAYERS = FamilyLayers(load_layer)
