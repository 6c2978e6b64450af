"""`LinearMethod` and `WeightFormat`, the contracts of this folder. They do not need Triton."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from kvrelay.engine.kernels.base import Kernels, Linear

# Reads the given columns of a matrix [outputs][inputs] from the checkpoint.
ColumnReader = Callable[[range], Tensor]


class LinearMethod(Protocol):
    """Decides how projection matrices are stored. `WeightLoader` calls it for each matrix."""

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        """Return a `Linear` for all of `weight`, which is [outputs][inputs]."""

    def row_parallel_linear(
        self, read: ColumnReader, inputs: int, own: range, bias: Tensor | None
    ) -> Linear:
        """Return a `Linear` for a tensor-parallel rank's `own` columns, of `inputs` in all.

        It takes `read` and not a tensor, since a format may need whole rows to find its scales.
        """


@dataclass(frozen=True)
class UnquantizedMethod:
    """The `LinearMethod` that keeps each matrix in the model's dtype."""

    kernels: Kernels

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        return self.kernels.linear(weight, bias)

    def row_parallel_linear(
        self, read: ColumnReader, inputs: int, own: range, bias: Tensor | None
    ) -> Linear:
        return self.kernels.linear(read(own), bias)


@dataclass(frozen=True)
class WeightFormat:
    """A quantized format: each weight is stored as a small *code*.

    The weight is the code's value times a scale. A *block* is a run of adjacent inputs of one
    output that share a scale.
    """

    name: str
    bits: int  # The size of one code.
    # How many adjacent inputs share a scale: `packing.BLOCK`, or None for a whole output row.
    block: int | None
    # Maps float32 weights to uint8 codes [outputs][inputs] and scales [outputs][blocks or 1].
    quantize: Callable[[Tensor], tuple[Tensor, Tensor]]
    # Maps codes to their float32 values, before scaling.
    values: Callable[[Tensor], Tensor]
    # The Triton function that decodes two codes inside the kernel. `matmul.py` has its contract.
    decode_pair: object

    def fits(self, inputs: int) -> bool:
        """Whether `inputs` columns are a whole number of blocks."""
        return inputs % (self.block or 1) == 0

    def dequantize(self, codes: Tensor, scales: Tensor) -> Tensor:
        """Return the float32 weights that the codes and scales stand for."""
        return (self.values(codes).view(*scales.shape, -1) * scales.float()[..., None]).flatten(1)
