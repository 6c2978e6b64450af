"""The layers of DeepSeek-V3.2: sparse latent attention, and experts in all but a few layers."""

from kvrelay.engine.layers.decoder import LayerModules
from kvrelay.engine.layers.latent_attention import LatentProjections
from kvrelay.engine.layers.mixer import AttentionMixer, LayerIndex
from kvrelay.engine.layers.mlp import Mlp, load_gated_mlp
from kvrelay.engine.layers.moe import MixtureOfExperts
from kvrelay.engine.models.base import FamilyLayers
from kvrelay.engine.weights.loader import WeightLoader


def load_layer(loader: WeightLoader, index: LayerIndex) -> LayerModules:
    config = loader.config
    assert config.latent is not None
    projections = LatentProjections(loader.at("self_attn"), config.latent)
    return LayerModules(
        mixer_norm=loader.rms_norm("input_layernorm", config.hidden_size),
        mixer=AttentionMixer(projections, config, index),
        mlp_norm=loader.rms_norm("post_attention_layernorm", config.hidden_size),
        mlp=_load_mlp(loader.at("mlp"), index),
    )


def _load_mlp(loader: WeightLoader, index: LayerIndex) -> Mlp:
    config = loader.config
    if config.experts and index.in_model in config.experts.layers:
        return MixtureOfExperts(loader, config.experts)
    return load_gated_mlp(loader, config.intermediate_size, loader.kernels.silu_mul)


LAYERS = FamilyLayers(load_layer)
