"""`Mixer`, the half of a decoder layer that looks at earlier tokens, and its attention variant."""

from typing import NamedTuple, Protocol

from torch import Tensor

from kvrelay.common.model.config import ModelConfig
from kvrelay.engine.kernels.base import Attention, Recurrence


class LayerIndex(NamedTuple):
    """The two numbers that identify a layer."""

    in_model: int
    in_pool: int  # The index among this rank's layers that share one KV pool.


class StepCaches(NamedTuple):
    """The kernels through which the mixers read and write the KV pools during one step."""

    attention: dict[str, Attention]  # By kind of layer, as in `ModelConfig.layer_kinds`.
    recurrence: Recurrence | None  # None on a rank that has no recurrent layer.


class Mixer(Protocol):
    """Attention, or a recurrent module in its place. `DecoderLayer` calls `store`, then `finish`.

    There are two calls so that a prefill can skip `finish` in the model's last layer, where it
    needs the KV but no logits.
    """

    def store(self, x: Tensor, caches: StepCaches) -> Tensor:
        """Write the tokens' KV or Mamba state to the cache.

        Return the activations that `finish` continues from: Q, K and V for attention, or the output
        of the scan for Mamba-2.
        """

    def finish(self, intermediate: Tensor, caches: StepCaches, residual: Tensor | None) -> Tensor:
        """Continue from the `intermediate` activations that `store` returned.

        Return this tensor-parallel rank's partial output, plus `residual` if one is given.
        """


class AttentionProjections(Protocol):
    """The weights on both sides of attention: grouped-query or latent."""

    def project_input(self, x: Tensor) -> Tensor:
        """Return the `qkv` that the layer's `Attention` takes."""

    def project_output(self, attended: Tensor, residual: Tensor | None) -> Tensor:
        """Project attention's result to the hidden size, and add `residual` if one is given."""


class AttentionMixer:
    """The `Mixer` of an attention layer."""

    def __init__(
        self, projections: AttentionProjections, config: ModelConfig, index: LayerIndex
    ) -> None:
        self._projections = projections
        self._kind = config.layer_kinds[index.in_model]
        self._window = config.windows[index.in_model]
        self._pool_layer = index.in_pool

    def store(self, x: Tensor, caches: StepCaches) -> Tensor:
        qkv = self._projections.project_input(x)
        caches.attention[self._kind].store(self._pool_layer, qkv)
        return qkv

    def finish(self, intermediate: Tensor, caches: StepCaches, residual: Tensor | None) -> Tensor:
        attended = caches.attention[self._kind].attend(self._pool_layer, intermediate, self._window)
        return self._projections.project_output(attended, residual)
