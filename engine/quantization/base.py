"""The contracts of this package. Importing them does not need Triton."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from kvrelay.engine.kernels.base import Kernels, Linear

# Reads the given columns of a matrix [outputs][inputs] from the checkpoint.
ColumnReader = Callable[[range], Tensor]


class LinearMethod(Protocol):
    """Turns a checkpoint's projection matrices into products, for `WeightLoader`."""

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        """The product with all of `weight`, which is [outputs][inputs]."""

    def input_shard(
        self, read: ColumnReader, inputs: int, own: range, bias: Tensor | None
    ) -> Linear:
        """The product with a tensor-parallel rank's `own` columns, of `inputs` columns in all."""


@dataclass(frozen=True)
class UnquantizedMethod:
    """Keeps each matrix in the model's dtype."""

    kernels: Kernels

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        return self.kernels.linear(weight, bias)

    def input_shard(
        self, read: ColumnReader, inputs: int, own: range, bias: Tensor | None
    ) -> Linear:
        return self.kernels.linear(read(own), bias)


@dataclass(frozen=True)
class WeightFormat:
    """A weight is stored as a code of `bits` bits. It equals the code's value times a scale."""

    name: str
    bits: int
    # Adjacent inputs that share a scale: `packing.BLOCK`, or None for one scale per output row.
    block: int | None
    # From float32 weights to uint8 codes [outputs][inputs] and scales [outputs][blocks or 1].
    quantize: Callable[[Tensor], tuple[Tensor, Tensor]]
    # From codes to their float32 values, before scaling.
    values: Callable[[Tensor], Tensor]
    # The Triton function that decodes two codes inside the kernel. `matmul.py` has its contract.
    decode_pair: object

    def fits(self, inputs: int) -> bool:
        """Whether `inputs` columns are a whole number of blocks."""
        return inputs % (self.block or 1) == 0

    def dequantize(self, codes: Tensor, scales: Tensor) -> Tensor:
        """The exact float32 weights."""
        return (self.values(codes).view(*scales.shape, -1) * scales.float()[..., None]).flatten(1)
