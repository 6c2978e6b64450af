"""The `Mixer` of an attention layer, for any variant of its projections."""

from collections.abc import Callable

from torch import Tensor

from kvrelay.common.model.config import ModelConfig
from kvrelay.engine.layers.mixer import Branch, LayerIndex, StepCaches

# `project(attended, residual)` takes attention's result to the hidden size, and adds any residual.
OutputProjection = Callable[[Tensor, Tensor | None], Tensor]
# A layer's input and output projections. Called on the layer's input, this returns the `qkv` that
# `Attention` takes, and the function that applies the output projection to attention's result.
AttentionProjections = Callable[[Tensor], tuple[Tensor, OutputProjection]]


class AttentionMixer:
    """Connects a layer's projections to the step's attention kernel."""

    def __init__(
        self,
        projections: AttentionProjections,
        config: ModelConfig,
        index: LayerIndex,
        sinks: Tensor | None = None,
    ) -> None:
        """`sinks` is float32, with a value for each of this rank's heads."""
        self._projections, self._sinks = projections, sinks
        self._kind = config.layer_kinds[index.in_model]
        self._window = config.windows[index.in_model]
        self._has_kv = config.kv_source(index.in_model) == index.in_model
        self._pool_layer = index.in_pool

    def store(self, x: Tensor, caches: StepCaches) -> Branch:
        attention, layer = caches.attention[self._kind], self._pool_layer
        qkv, project_output = self._projections(x)
        if self._has_kv:
            attention.store(layer, qkv)
        return lambda residual: project_output(
            attention.attend(layer, qkv, self._window, self._sinks), residual
        )
