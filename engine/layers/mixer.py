"""`Mixer`, the half of a decoder layer that looks at earlier tokens."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from torch import Tensor

from kvrelay.engine.kernels.base import Attention, Recurrence

# The rest of a mixer or an MLP. `branch(residual)` returns this tensor-parallel rank's partial
# output, plus the residual if one is given.
Branch = Callable[[Tensor | None], Tensor]


class LayerIndex(NamedTuple):
    """The two numbers that identify a layer."""

    in_model: int
    in_pool: int  # Where the layer's KV or state is, among this rank's layers in one pool.


class StepCaches(NamedTuple):
    """What the layers need in one step, beside the hidden states: above all, the KV pools."""

    attention: dict[str, Attention]  # By kind of layer, as in `ModelConfig.layer_kinds`.
    recurrence: Recurrence | None  # None on a rank that has no recurrent layer.
    per_layer_inputs: Tensor | None = None  # [rows][layers * size], from `PerLayerEmbedding`.


class Mixer(Protocol):
    """Attention, or a recurrent module in its place. `DecoderLayer` calls it."""

    def store(self, x: Tensor, caches: StepCaches) -> Branch:
        """Write the tokens' KV or recurrent state to the cache, and return the rest of the work.

        A prefill that needs the KV but no logits skips that rest in the model's last layer.
        """
