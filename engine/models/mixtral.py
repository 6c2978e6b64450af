"""The layers of Mixtral: Llama's attention, and routed experts."""

from kvrelay.engine.layers.attention.grouped_query import GroupedQueryProjections
from kvrelay.engine.layers.attention.mixer import AttentionMixer
from kvrelay.engine.layers.decoder import LayerModules
from kvrelay.engine.layers.expert_weights import ExpertLayout
from kvrelay.engine.layers.mixer import LayerIndex
from kvrelay.engine.layers.moe import MixtureOfExperts, load_experts, load_router
from kvrelay.engine.models.base import FamilyLayers, pre_norm_layer
from kvrelay.engine.weights.loader import WeightLoader

_EXPERTS = ExpertLayout(gate="w1", up="w3", down="w2")


def load_layer(loader: WeightLoader, index: LayerIndex) -> LayerModules:
    mixer = AttentionMixer(GroupedQueryProjections(loader.at("self_attn")), loader.config, index)
    moe = loader.at("block_sparse_moe")
    mlp = MixtureOfExperts(load_router(moe, "gate"), load_experts(moe, _EXPERTS))
    return pre_norm_layer(loader, mixer, mlp)


LAYERS = FamilyLayers(load_layer)
