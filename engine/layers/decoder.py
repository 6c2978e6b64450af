"""One decoder layer of any family: a mixer and then an MLP, each added to the residual.

The *mixer* is the module that looks at earlier tokens: attention, Mamba-2 or Gated DeltaNet.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from kvrelay.engine.layers.mixer import Branch, Mixer, StepCaches
from kvrelay.engine.layers.mlp import Mlp
from kvrelay.engine.parallel.communicator import Communicator

_Transform = Callable[[Tensor], Tensor]


@dataclass(frozen=True, kw_only=True)
class LayerModules:
    """The loaded modules of one layer, as a family in `engine/models/` chooses them."""

    mixer_norm: _Transform
    mixer: Mixer
    mlp_norm: _Transform
    mlp: Mlp
    # Applied to the mixer's and the MLP's output before it joins the residual: a norm or a scale.
    after_mixer: _Transform | None = None
    after_mlp: _Transform | None = None
    after_layer: Callable[[Tensor, StepCaches], Tensor] | None = None  # Maps the layer's output.


class DecoderLayer:
    """Runs a layer's modules, and sums their partial outputs over the tensor-parallel ranks.

    `PipelineStage` calls `store` and then `finish`. It skips `finish` in the last layer that has KV
    when no token needs logits.
    """

    def __init__(self, modules: LayerModules, communicator: Communicator, tp_rank: int) -> None:
        self._modules = modules
        self._all_reduce = communicator.all_reduce
        self._adds_residual = tp_rank == 0  # The sum over the ranks must hold the residual once.

    def store(self, x: Tensor, caches: StepCaches) -> Branch:
        """Run the mixer until its KV or state is in the cache. Return the rest of the mixer."""
        return self._modules.mixer.store(self._modules.mixer_norm(x), caches)

    def finish(self, x: Tensor, rest_of_mixer: Branch, caches: StepCaches) -> Tensor:
        """Run the rest of the mixer and then the MLP, and return the layer's output.

        `x` is the layer's input, and may be overwritten.
        """
        modules = self._modules
        x = self._add_branch(x, rest_of_mixer, modules.after_mixer)
        x = self._add_branch(x, partial(modules.mlp, modules.mlp_norm(x)), modules.after_mlp)
        return modules.after_layer(x, caches) if modules.after_layer else x

    def _add_branch(self, x: Tensor, branch: Branch, after: _Transform | None) -> Tensor:
        if after is None:  # The branch's last matrix product adds the residual, saving a kernel.
            return self._all_reduce(branch(x if self._adds_residual else None))
        return after(self._all_reduce(branch(None))).add_(x)
