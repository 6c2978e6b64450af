"""The layers of Qwen3.5: Gated DeltaNet or gated attention, then an MLP or experts."""

from torch import Tensor

from kvrelay.engine.layers.attention.gated import GatedProjections
from kvrelay.engine.layers.attention.mixer import AttentionMixer
from kvrelay.engine.layers.decoder import LayerModules
from kvrelay.engine.layers.delta_net import DeltaNetMixer
from kvrelay.engine.layers.mixer import LayerIndex, Mixer
from kvrelay.engine.layers.mlp import Mlp, load_gated_mlp, load_mlp_matrices
from kvrelay.engine.layers.moe import MixtureOfExperts, load_experts, load_router
from kvrelay.engine.models.base import FamilyLayers, pre_norm_layer
from kvrelay.engine.weights.loader import WeightLoader


def load_layer(loader: WeightLoader, index: LayerIndex) -> LayerModules:
    return pre_norm_layer(loader, _load_mixer(loader, index), _load_mlp(loader.at("mlp")))


def _load_mixer(loader: WeightLoader, index: LayerIndex) -> Mixer:
    config = loader.config
    if config.recurrent and index.in_model in config.recurrent.layers:
        return DeltaNetMixer(loader.at("linear_attn"), config.recurrent, index)
    return AttentionMixer(GatedProjections(loader.at("self_attn")), config, index)


def _load_mlp(loader: WeightLoader) -> Mlp:
    config, kernels = loader.config, loader.kernels
    if not config.experts:
        return load_gated_mlp(loader, config.intermediate_size, kernels.silu_mul)
    gate_up, down = load_mlp_matrices(loader.at("shared_expert"), config.experts.shared_width)
    gate = load_router(loader, "shared_expert_gate", outputs=1)

    def shared(x: Tensor, residual: Tensor | None) -> Tensor:
        """The gate scales the shared expert's output, or equally the input of `down`."""
        return down(kernels.sigmoid_mul(kernels.silu_mul(gate_up(x)), gate(x)), residual)

    return MixtureOfExperts(load_router(loader, "gate"), load_experts(loader), shared)


LAYERS = FamilyLayers(load_layer, zero_centered_norms=True)
