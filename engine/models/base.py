"""`FamilyLayers`, which each module in this folder defines as its `LAYERS`."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass

from kvrelay.common.model.config import ModelConfig
from kvrelay.common.model.registry import FAMILIES
from kvrelay.engine.layers.decoder import LayerModules
from kvrelay.engine.layers.mixer import LayerIndex, Mixer
from kvrelay.engine.layers.mlp import Mlp
from kvrelay.engine.weights.loader import WeightLoader


@dataclass(frozen=True)
class FamilyLayers:
    """How one family's layers are built. `load_rank` uses it for each layer that a rank holds."""

    # Reads one layer's weights. The loader's prefix is the layer's, such as "model.layers.3".
    load_layer: Callable[[WeightLoader, LayerIndex], LayerModules]
    # Whether the checkpoint stores each RMSNorm's weight minus 1.
    zero_centered_norms: bool = False
    # The message with which to refuse float16, if the family's activations would overflow it.
    float16_error: str | None = None


def pre_norm_layer(loader: WeightLoader, mixer: Mixer, mlp: Mlp) -> LayerModules:
    """The layer of most families, with an RMSNorm before the mixer and another before the MLP."""
    return LayerModules(
        mixer_norm=loader.rms_norm("input_layernorm", loader.config.hidden_size),
        mixer=mixer,
        mlp_norm=loader.rms_norm("post_attention_layernorm", loader.config.hidden_size),
        mlp=mlp,
    )


def family_layers(config: ModelConfig) -> FamilyLayers:
    """Import the module of this folder that the registry names for the model's family."""
    name = FAMILIES[config.family].layers_module
    layers: FamilyLayers = importlib.import_module(f"kvrelay.engine.models.{name}").LAYERS
    return layers
