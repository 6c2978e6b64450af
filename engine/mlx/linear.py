"""A model's matrices in MLX: dense, or packed as MLX's quantized checkpoints store them."""

from typing import Protocol

import mlx.core as mx
import torch
from torch import Tensor

from kvrelay.engine.mlx.arrays import to_mlx
from kvrelay.engine.quantization.checkpoints.mlx_affine import AffineMatrix
from kvrelay.engine.quantization.matrix import Matrix


class MlxMatrix(Protocol):
    """A matrix [outputs][inputs]. Its results have the model's dtype."""

    def __call__(self, x: mx.array) -> mx.array:
        """Multiply `x`, which is [rows][inputs], by the matrix. Return [rows][outputs]."""

    def rows(self, indices: mx.array) -> mx.array:
        """Look up rows of the matrix, as an embedding does."""


def to_mlx_matrix(matrix: Matrix, dtype: torch.dtype) -> MlxMatrix:
    if isinstance(matrix, Tensor):
        return _Dense(matrix)
    assert isinstance(matrix, AffineMatrix), "`uses_mlx` lets no other quantization through"
    return _Quantized(matrix, dtype)


class _Dense:
    def __init__(self, weight: Tensor) -> None:
        self._weight = to_mlx(weight)

    def __call__(self, x: mx.array) -> mx.array:
        return x @ self._weight.T

    def rows(self, indices: mx.array) -> mx.array:
        return self._weight[indices]


class _Quantized:
    def __init__(self, matrix: AffineMatrix, dtype: torch.dtype) -> None:
        # Rounding float16 scales to bfloat16, or the reverse, would change the weights.
        exact = torch.promote_types(matrix.scales.dtype, dtype)
        self._words = to_mlx(matrix.words)
        self._scales, self._biases = (
            to_mlx(matrix.scales.to(exact)),
            to_mlx(matrix.biases.to(exact)),
        )
        self._group_size, self._bits = matrix.group_size, matrix.bits
        self._dtype: mx.Dtype = getattr(mx, str(dtype).removeprefix("torch."))

    def __call__(self, x: mx.array) -> mx.array:
        product = mx.quantized_matmul(
            x, self._words, self._scales, self._biases, group_size=self._group_size, bits=self._bits
        )
        return product.astype(self._dtype)

    def rows(self, indices: mx.array) -> mx.array:
        words, scales, biases = self._words[indices], self._scales[indices], self._biases[indices]
        rows = mx.dequantize(words, scales, biases, group_size=self._group_size, bits=self._bits)
        return rows.astype(self._dtype)
