"""The layers of Qwen3 and Qwen3-MoE: Llama's, with an RMSNorm on each query and key head."""

from kvrelay.engine.layers.attention.grouped_query import GroupedQueryProjections
from kvrelay.engine.layers.attention.mixer import AttentionMixer
from kvrelay.engine.layers.decoder import LayerModules
from kvrelay.engine.layers.mixer import LayerIndex
from kvrelay.engine.layers.mlp import Mlp, load_gated_mlp
from kvrelay.engine.layers.moe import MixtureOfExperts, load_experts, load_router
from kvrelay.engine.models.base import FamilyLayers, pre_norm_layer
from kvrelay.engine.weights.loader import WeightLoader


def load_layer(loader: WeightLoader, index: LayerIndex) -> LayerModules:
    projections = GroupedQueryProjections(loader.at("self_attn"), qk_norm=True)
    mixer = AttentionMixer(projections, loader.config, index)
    return pre_norm_layer(loader, mixer, _load_mlp(loader.at("mlp"), index))


def _load_mlp(loader: WeightLoader, index: LayerIndex) -> Mlp:
    config = loader.config
    if config.experts and index.in_model in config.experts.layers:
        return MixtureOfExperts(load_router(loader, "gate"), load_experts(loader))
    return load_gated_mlp(loader, config.intermediate_size, loader.kernels.silu_mul)


LAYERS = FamilyLayers(load_layer)
