"""`QuantizedMatrix`: a matrix as a quantized checkpoint stores it, before a device repacks it."""

from collections.abc import Iterator
from typing import Protocol

import torch
from torch import Tensor

from kvrelay.engine.kernels.blocks import Blocks

# How many weights are converted at once, which bounds the temporary memory that loading takes.
_WEIGHTS_AT_ONCE = 1 << 21


class QuantizedMatrix(Protocol):
    """A matrix [outputs][inputs] in host memory. Each checkpoint format has an implementation."""

    @property
    def format_name(self) -> str:
        """The name that messages give the format, such as "Q4_K" or "awq"."""

    @property
    def shape(self) -> tuple[int, int]: ...

    def take_rows(self, rows: range) -> "QuantizedMatrix":
        """Return the matrix of only the outputs `rows`, without copying the weights."""

    def dequantize(self) -> Tensor:
        """Return the exact float32 weights. Callers go through `row_chunks`, to save memory."""

    def blocks(self) -> Blocks | None:
        """Return the same weights in a format that the CPU kernels multiply by.

        Return None if no such format holds the weights exactly.
        """


Matrix = Tensor | QuantizedMatrix


def take_rows(matrix: Matrix, rows: range) -> Matrix:
    if isinstance(matrix, Tensor):
        return matrix[rows.start : rows.stop : rows.step]
    return matrix.take_rows(rows)


def row_chunks(matrix: Matrix) -> Iterator[range]:
    """Divide the rows of `matrix` into chunks that are small enough to convert to float32."""
    outputs, inputs = matrix.shape
    step = max(_WEIGHTS_AT_ONCE // inputs, 1)
    return (range(first, min(first + step, outputs)) for first in range(0, outputs, step))


def to_dense(matrix: Matrix, dtype: torch.dtype, device: torch.device) -> Tensor:
    if isinstance(matrix, Tensor):
        return matrix.to(device, dtype)
    dense = torch.empty(matrix.shape, dtype=dtype, device=device)
    for rows in row_chunks(matrix):
        dense[rows.start : rows.stop] = matrix.take_rows(rows).dequantize()
    return dense


def equal_matrices(first: Matrix, second: Matrix) -> bool:
    """Whether two matrices of one shape have the same weights, in whichever formats."""
    cpu = torch.device("cpu")
    return all(
        torch.equal(*(to_dense(take_rows(m, rows), torch.float32, cpu) for m in (first, second)))
        for rows in row_chunks(first)
    )
