"""Gemma 4's per-layer embeddings: a second, small input that each layer gets for each token.

The first rank computes the inputs of all layers. They travel beside the hidden states, to the other
ranks and through the pipeline stages.
"""

import math

import torch
from torch import Tensor

from kvrelay.engine.weights.loader import Projection, WeightLoader


class PerLayerEmbedding:
    """Computes each token's inputs for all layers, from its id and its ordinary embedding."""

    def __init__(self, loader: WeightLoader) -> None:
        config = loader.config
        self._size, self._hidden_size = config.per_layer_input_size, config.hidden_size
        width = config.num_layers * self._size
        table = loader.matrix("embed_tokens_per_layer", config.vocab_size, width)
        self._look_up = loader.linear_method.vocabulary_linear(table).rows
        self._projection = loader.column_parallel(
            config.hidden_size, Projection("per_layer_model_projection", width)
        )
        self._norm = loader.rms_norm("per_layer_projection_norm", self._size)

    def __call__(self, token_ids: Tensor, embedded: Tensor) -> Tensor:
        """Return [rows][layers * size]."""
        looked_up = self._look_up(token_ids) * math.sqrt(self._size)
        projected = self._projection(embedded) * self._hidden_size**-0.5
        normed = self._norm(projected.view(-1, self._size)).view_as(looked_up)
        return (normed + looked_up) * math.sqrt(0.5)


class PerLayerInput:
    """Adds one layer's input to the layer's output, through a gate. Every rank computes it all."""

    def __init__(self, loader: WeightLoader, layer: int) -> None:
        hidden, size = loader.config.hidden_size, loader.config.per_layer_input_size
        self._columns = slice(layer * size, (layer + 1) * size)
        self._gate = loader.column_parallel(hidden, Projection("per_layer_input_gate", size))
        self._gelu_mul = loader.kernels.gelu_mul
        self._projection = loader.column_parallel(size, Projection("per_layer_projection", hidden))
        self._norm = loader.rms_norm("post_per_layer_input_norm", hidden)

    def __call__(self, x: Tensor, per_layer_inputs: Tensor) -> Tensor:
        gated = self._gelu_mul(torch.cat([self._gate(x), per_layer_inputs[:, self._columns]], 1))
        return self._norm(self._projection(gated)).add_(x)
