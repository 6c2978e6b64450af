"""The layers of Granite: attention or Mamba-2, then experts, a shared MLP or both.

The output of each half of a layer is scaled.
"""

from dataclasses import replace
from functools import partial

from torch import Tensor

from kvrelay.engine.layers.attention.grouped_query import GroupedQueryProjections
from kvrelay.engine.layers.attention.mixer import AttentionMixer
from kvrelay.engine.layers.decoder import LayerModules
from kvrelay.engine.layers.expert_weights import ExpertLayout
from kvrelay.engine.layers.mamba import MambaMixer
from kvrelay.engine.layers.mixer import LayerIndex, Mixer
from kvrelay.engine.layers.mlp import Mlp, gated_mlp
from kvrelay.engine.layers.moe import MixtureOfExperts, load_experts, load_router
from kvrelay.engine.models.base import FamilyLayers, pre_norm_layer
from kvrelay.engine.weights.loader import WeightLoader

_EXPERTS = ExpertLayout(gate_up_stack="input_linear.weight", down_stack="output_linear.weight")


def load_layer(loader: WeightLoader, index: LayerIndex) -> LayerModules:
    factor = loader.config.scales.branch
    scale = None if factor == 1 else partial(Tensor.mul_, other=factor)
    layer = pre_norm_layer(loader, _load_mixer(loader, index), _load_mlp(loader))
    return replace(layer, after_mixer=scale, after_mlp=scale)


def _load_mixer(loader: WeightLoader, index: LayerIndex) -> Mixer:
    config = loader.config
    if config.recurrent and index.in_model in config.recurrent.layers:
        return MambaMixer(loader.at("mamba"), config.recurrent, index)
    return AttentionMixer(GroupedQueryProjections(loader.at("self_attn")), config, index)


def _load_mlp(loader: WeightLoader) -> Mlp:
    if not (experts := loader.config.experts):
        return _load_shared_mlp(loader.at("shared_mlp"), loader.config.intermediate_size)
    moe, width = loader.at("block_sparse_moe"), experts.shared_width
    shared = _load_shared_mlp(loader.at("shared_mlp"), width) if width else None
    return MixtureOfExperts(load_router(moe, "router.layer"), load_experts(moe, _EXPERTS), shared)


def _load_shared_mlp(loader: WeightLoader, width: int) -> Mlp:
    """Granite stores the gate and up projections in one matrix, with the gate's rows first."""
    gate_rows, shape = loader.shard.tp_range(width), (2 * width, loader.config.hidden_size)
    up_rows = range(width + gate_rows.start, width + gate_rows.stop)
    halves = [loader.matrix("input_linear", *shape, rows) for rows in (gate_rows, up_rows)]
    down = loader.row_parallel("output_linear", width, gate_rows)
    gate_up = loader.linear_method.linear(halves, None)
    return gated_mlp(gate_up, loader.kernels.silu_mul, down)


LAYERS = FamilyLayers(load_layer)
