"""The layers of DeepSeek-V3 and V3.2: latent attention, and experts in all but a few layers."""

from kvrelay.engine.layers.attention.latent_projections import LatentProjections
from kvrelay.engine.layers.attention.mixer import AttentionMixer
from kvrelay.engine.layers.decoder import LayerModules
from kvrelay.engine.layers.mixer import LayerIndex
from kvrelay.engine.layers.mlp import Mlp, load_gated_mlp
from kvrelay.engine.layers.moe import MixtureOfExperts, load_experts, load_router
from kvrelay.engine.models.base import FamilyLayers, pre_norm_layer
from kvrelay.engine.weights.loader import WeightLoader


def load_layer(loader: WeightLoader, index: LayerIndex) -> LayerModules:
    config = loader.config
    assert config.latent is not None
    mixer = AttentionMixer(LatentProjections(loader.at("self_attn"), config.latent), config, index)
    return pre_norm_layer(loader, mixer, _load_mlp(loader.at("mlp"), index))


def _load_mlp(loader: WeightLoader, index: LayerIndex) -> Mlp:
    config, silu_mul = loader.config, loader.kernels.silu_mul
    if not (config.experts and index.in_model in config.experts.layers):
        return load_gated_mlp(loader, config.intermediate_size, silu_mul)
    return MixtureOfExperts(
        load_router(loader, "gate"),
        load_experts(loader, choice_bias="gate.e_score_correction_bias"),
        load_gated_mlp(loader.at("shared_experts"), config.experts.shared_width, silu_mul),
    )


LAYERS = FamilyLayers(load_layer)
