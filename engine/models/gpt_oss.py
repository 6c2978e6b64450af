"""The layers of gpt-oss: attention with sinks, and routed experts that have biases."""

from kvrelay.engine.layers.attention.grouped_query import GroupedQueryProjections
from kvrelay.engine.layers.attention.mixer import AttentionMixer
from kvrelay.engine.layers.decoder import LayerModules
from kvrelay.engine.layers.expert_weights import ExpertLayout
from kvrelay.engine.layers.mixer import LayerIndex
from kvrelay.engine.layers.moe import MixtureOfExperts, load_experts, load_router
from kvrelay.engine.models.base import FamilyLayers, pre_norm_layer
from kvrelay.engine.weights.loader import WeightLoader

_EXPERTS = ExpertLayout(is_interleaved=True, is_transposed=True)


def load_layer(loader: WeightLoader, index: LayerIndex) -> LayerModules:
    config, attention, moe = loader.config, loader.at("self_attn"), loader.at("mlp")
    sinks = attention.read("sinks", config.num_heads, rows=loader.shard.heads, as_float32=True)
    mixer = AttentionMixer(GroupedQueryProjections(attention), config, index, sinks)
    mlp = MixtureOfExperts(load_router(moe, "router"), load_experts(moe, _EXPERTS))
    return pre_norm_layer(loader, mixer, mlp)


LAYERS = FamilyLayers(load_layer)
