"""The layers of Granite 4: Mamba-2 or attention, then an MLP, each with its output scaled."""

from functools import partial

from torch import Tensor

from kvrelay.engine.layers.attention import GroupedQueryProjections
from kvrelay.engine.layers.decoder import LayerModules
from kvrelay.engine.layers.mamba import MambaMixer
from kvrelay.engine.layers.mixer import AttentionMixer, LayerIndex, Mixer
from kvrelay.engine.layers.mlp import Mlp, gated_mlp
from kvrelay.engine.models.base import FamilyLayers
from kvrelay.engine.weights.loader import WeightLoader


def load_layer(loader: WeightLoader, index: LayerIndex) -> LayerModules:
    config = loader.config
    factor = config.scales.branch
    scale = None if factor == 1 else partial(Tensor.mul_, other=factor)
    return LayerModules(
        mixer_norm=loader.rms_norm("input_layernorm", config.hidden_size),
        mixer=_load_mixer(loader, index),
        after_mixer=scale,
        mlp_norm=loader.rms_norm("post_attention_layernorm", config.hidden_size),
        mlp=_load_mlp(loader.at("shared_mlp")),
        after_mlp=scale,
    )


def _load_mixer(loader: WeightLoader, index: LayerIndex) -> Mixer:
    config = loader.config
    if config.mamba and index.in_model in config.mamba.layers:
        return MambaMixer(loader.at("mamba"), config.mamba, index)
    return AttentionMixer(GroupedQueryProjections(loader.at("self_attn")), config, index)


def _load_mlp(loader: WeightLoader) -> Mlp:
    """Granite stores the gate and up projections in one matrix, with the gate's rows first."""
    width = loader.config.intermediate_size
    gate_rows, shape = loader.shard.tp_range(width), (2 * width, loader.config.hidden_size)
    up_rows = range(width + gate_rows.start, width + gate_rows.stop)
    halves = [loader.matrix("input_linear", *shape, rows) for rows in (gate_rows, up_rows)]
    down = loader.row_parallel("output_linear", width, gate_rows)
    gate_up = loader.linear_method.linear(halves, None)
    return gated_mlp(gate_up, loader.kernels.silu_mul, down)


LAYERS = FamilyLayers(load_layer)
