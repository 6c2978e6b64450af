"""The layers of Gemma 3: an RMSNorm both before and after attention and the GELU-gated MLP."""

from kvrelay.engine.layers.attention.grouped_query import GroupedQueryProjections
from kvrelay.engine.layers.attention.mixer import AttentionMixer
from kvrelay.engine.layers.decoder import LayerModules
from kvrelay.engine.layers.mixer import LayerIndex
from kvrelay.engine.layers.mlp import load_gated_mlp
from kvrelay.engine.models.base import FamilyLayers
from kvrelay.engine.weights.loader import WeightLoader


def load_layer(loader: WeightLoader, index: LayerIndex) -> LayerModules:
    config = loader.config
    projections = GroupedQueryProjections(loader.at("self_attn"), qk_norm=True)
    return LayerModules(
        mixer_norm=loader.rms_norm("input_layernorm", config.hidden_size),
        mixer=AttentionMixer(projections, config, index),
        after_mixer=loader.rms_norm("post_attention_layernorm", config.hidden_size),
        mlp_norm=loader.rms_norm("pre_feedforward_layernorm", config.hidden_size),
        mlp=load_gated_mlp(loader.at("mlp"), config.intermediate_size, loader.kernels.gelu_mul),
        after_mlp=loader.rms_norm("post_feedforward_layernorm", config.hidden_size),
    )


LAYERS = FamilyLayers(
    load_layer,
    zero_centered_norms=True,
    float16_error="Gemma's activations overflow float16. Pass --dtype bfloat16.",
)
