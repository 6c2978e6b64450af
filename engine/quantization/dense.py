"""The `LinearMethod` that keeps every matrix unquantized."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from kvrelay.engine.kernels.base import ExpertRouting, Experts, Kernels, Linear
from kvrelay.engine.quantization.matrix import Matrix, to_dense


@dataclass(frozen=True)
class DenseMethod:
    """Stores each matrix in `dtype`. A quantized matrix is dequantized first."""

    kernels: Kernels
    dtype: torch.dtype
    device: torch.device

    @property
    def is_exact(self) -> bool:
        """Whether `dtype` holds dequantized weights exactly, as `--dtype float32` asks for."""
        return self.dtype == torch.float32

    def linear(self, weights: Sequence[Matrix], bias: Tensor | None) -> Linear:
        dense = [self.dense(weight) for weight in weights]
        return self.kernels.linear(torch.cat(dense) if len(dense) > 1 else dense[0], bias)

    def row_parallel_linear(self, weight: Matrix, own: range, bias: Tensor | None) -> Linear:
        return self.kernels.linear(self.dense(weight)[:, own.start : own.stop].contiguous(), bias)

    def experts(
        self, routing: ExpertRouting, gate_ups: Sequence[Linear], downs: Sequence[Linear]
    ) -> Experts:
        return self.kernels.experts(routing, gate_ups, downs)

    def vocabulary_linear(self, weight: Matrix) -> Linear:
        return self.linear([weight], None)

    def dense(self, weight: Matrix) -> Tensor:
        return to_dense(weight, self.dtype, self.device)
