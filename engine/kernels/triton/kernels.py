"""`Kernels` on CUDA: matrix products from cuBLAS, and the rest of a layer from Triton."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
import triton
from torch import Tensor

from kvrelay.engine.kernels.base import (
    AttentionInputs,
    ExpertRouting,
    Linear,
    RecurrenceInputs,
)
from kvrelay.engine.kernels.reference.kernels import TorchKernels
from kvrelay.engine.kernels.triton import row_kernels
from kvrelay.engine.kernels.triton.attention import TritonAttention
from kvrelay.engine.kernels.triton.expert_matmul import ExpertMatrix, dense_expert
from kvrelay.engine.kernels.triton.experts import TritonExperts
from kvrelay.engine.kernels.triton.recurrence import TritonRecurrence
from kvrelay.engine.kernels.triton.sparse import TritonSparseKernels

_ACTIVATION_COLUMNS = 1024  # The columns that one program of an activation takes.
_NORMED_HEADS = 8  # The heads that one program of `norm_heads` takes.


class CublasLinear:
    """A `Linear` on cuBLAS. One `addmm_` computes the product and adds it to the residual."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight, self._transposed, self._bias = weight, weight.T, bias

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        x = x.to(self._weight.dtype)
        if residual is None:
            return F.linear(x, self._weight, self._bias)
        residual.addmm_(x, self._transposed)
        return residual if self._bias is None else residual.add_(self._bias)

    def rows(self, indices: Tensor) -> Tensor:
        return self._weight.index_select(0, indices)

    def as_expert(self) -> ExpertMatrix:
        return dense_expert(self._weight, self._bias)


class TritonKernels:
    """The `Kernels` for CUDA. Mamba-2 and the per-head products run in plain torch."""

    name = "triton"

    def __init__(self, activation_dtype: torch.dtype) -> None:
        self.activation_dtype = activation_dtype
        self.sparse = TritonSparseKernels()

    def linear(self, weight: Tensor, bias: Tensor | None) -> CublasLinear:
        return CublasLinear(weight, bias)

    def head_linear(self, weight: Tensor) -> Callable[[Tensor], Tensor]:
        return TorchKernels(self.activation_dtype).head_linear(weight)

    def experts(
        self, routing: ExpertRouting, gate_ups: Sequence[Linear], downs: Sequence[Linear]
    ) -> TritonExperts:
        return TritonExperts(routing, gate_ups, downs, self.activation_dtype)

    def share_weights(self) -> None:
        """Do nothing: each process keeps its own weights on the GPU."""

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        x, (num_rows, width) = x.contiguous(), x.shape
        out, block = torch.empty_like(x), triton.next_power_of_2(width)
        # One warp for each 512 items, which is 16 items for each of its 32 threads.
        warps = min(max(block // 512, 1), 16)
        row_kernels.rms_norm[(num_rows,)](x, weight, out, eps, width, block, num_warps=warps)
        return out

    def norm_heads(self, qkv: Tensor, weight: Tensor, eps: float) -> None:
        (num_rows, width), (num_heads, dim) = qkv.shape, weight.shape
        row_kernels.norm_heads[num_rows, -(-num_heads // _NORMED_HEADS)](
            qkv, weight, eps, width, num_heads, dim, _NORMED_HEADS, triton.next_power_of_2(dim)
        )

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        return _gated_activation(gate_up, gelu=False)

    def gelu_mul(self, gate_up: Tensor) -> Tensor:
        return _gated_activation(gate_up, gelu=True)

    def sigmoid_mul(self, x: Tensor, gates: Tensor) -> Tensor:
        (num_rows, width), out = x.shape, x.new_empty(x.shape)
        row_kernels.sigmoid_mul[num_rows, -(-width // _ACTIVATION_COLUMNS)](
            x.contiguous(), gates.contiguous(), out, width, gates.shape[1], _ACTIVATION_COLUMNS
        )
        return out

    def take_columns(self, x: Tensor, columns: Tensor) -> Tensor:
        return x.index_select(1, columns)

    def attention(self, inputs: AttentionInputs) -> TritonAttention:
        return TritonAttention(inputs)

    def recurrence(self, inputs: RecurrenceInputs) -> TritonRecurrence:
        return TritonRecurrence(inputs)


def _gated_activation(gate_up: Tensor, *, gelu: bool) -> Tensor:
    num_rows, width = gate_up.shape[0], gate_up.shape[1] // 2
    out = gate_up.new_empty(num_rows, width)
    row_kernels.gated_activation[num_rows, -(-width // _ACTIVATION_COLUMNS)](
        gate_up, out, gelu, width, _ACTIVATION_COLUMNS
    )
    return out
