"""`LinearMethod`, which decides how a device stores a model's matrices and multiplies by them."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from kvrelay.engine.kernels.base import ExpertRouting, Experts, Linear
from kvrelay.engine.quantization.matrix import Matrix


class LinearMethod(Protocol):
    """Turns a checkpoint's matrices into `Linear` layers. `WeightLoader` calls it for each layer.

    A matrix is [outputs][inputs], and may be dense (an unquantized tensor) or quantized.
    """

    def linear(self, weights: Sequence[Matrix], bias: Tensor | None) -> Linear:
        """Fuse `weights`, such as Q, K and V, into one `Linear` that concatenates their outputs."""

    def row_parallel_linear(self, weight: Matrix, own: range, bias: Tensor | None) -> Linear:
        """Return a `Linear` for the input columns `own`, which are one TP rank's shard of `weight`.

        The method gets the whole matrix, since a format may need whole rows to find its scales.
        """

    def experts(
        self, routing: ExpertRouting, gate_ups: Sequence[Linear], downs: Sequence[Linear]
    ) -> Experts:
        """Fuse the matrices of the experts `routing.own`, which the two methods above made."""

    def vocabulary_linear(self, weight: Matrix) -> Linear:
        """Return a `Linear` for the token embedding or the output head."""
