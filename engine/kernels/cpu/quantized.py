"""Passes quantized weights to the C++ kernels in `csrc/quantized/`."""

import ctypes
from collections.abc import Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from kvrelay.engine.kernels.blocks import FORMATS, RUN, Blocks
from kvrelay.engine.kernels.cpu.kernels import CpuKernels
from kvrelay.engine.kernels.cpu.library import (
    ExpertMatrixArgs,
    PackedMatrixArgs,
    QuantizedWeightsArgs,
    float32_pointer,
    optional_pointer,
)


class PackedMatrix:
    """A quantized matrix, repacked into the layout that `csrc/quantized/block.h` describes."""

    def __init__(self, kernels: CpuKernels, num_outputs: int, chunks: Iterable[Blocks]) -> None:
        """`chunks` are the matrix's rows, in order and all in one format."""
        library, first_output = kernels.library, 0
        for chunk in chunks:
            data = chunk.data.contiguous()
            if first_output == 0:
                self._allocate(kernels, num_outputs, chunk)
                layout = chunk.format_name, data.shape[1:]
            if (chunk.format_name, data.shape[1:]) != layout or first_output + len(
                data
            ) > num_outputs:
                raise ValueError("a matrix's chunks differ in format, or have too many rows")
            library.kv_pack_blocks(
                ctypes.byref(self.args), first_output, len(data), data.data_ptr()
            )
            first_output += len(data)

    def _allocate(self, kernels: CpuKernels, num_outputs: int, chunk: Blocks) -> None:
        _, num_blocks, block_bytes = chunk.data.shape
        # A *strip* holds the weights of as many adjacent outputs as a SIMD vector has lanes.
        per_strip = kernels.library.kv_strip_outputs()
        shape = -(-num_outputs // per_strip), num_blocks, block_bytes * per_strip
        self.strips = kernels.arena.zeros(shape, torch.uint8)
        self.num_inputs = chunk.shape[1]
        self.args = PackedMatrixArgs(
            self.strips.data_ptr(),
            FORMATS.index(chunk.format_name),
            num_outputs,
            *(num_blocks, chunk.block_inputs // RUN, block_bytes),
        )


class QuantizedLinear:
    """A `Linear` that concatenates the outputs of quantized matrices, such as Q, K and V."""

    def __init__(
        self, kernels: CpuKernels, matrices: Sequence[PackedMatrix], bias: Tensor | None
    ) -> None:
        self._kernels, self._matrices = kernels, matrices
        self._outputs = sum(matrix.args.outputs for matrix in matrices)
        self._bias = None if bias is None else bias.float().contiguous()
        self._matrix_args = (PackedMatrixArgs * len(matrices))(*(m.args for m in matrices))
        self._weights = QuantizedWeightsArgs(
            ctypes.addressof(self._matrix_args),
            None if self._bias is None else self._bias.data_ptr(),
            len(matrices),
            self._outputs,
        )
        self._address = ctypes.addressof(self._weights)
        self.as_expert = ExpertMatrixArgs(self._address, True, matrices[0].num_inputs, 0)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        rows = x.shape[0]
        out = torch.empty(rows, self._outputs)
        added = optional_pointer(residual)
        kernels = self._kernels
        kernels.library.kv_quantized_linear(
            kernels.threads, self._address, float32_pointer(x), rows, added, out.data_ptr()
        )
        return out

    def rows(self, indices: Tensor) -> Tensor:
        """Dequantize the rows `indices` of the only matrix, as an embedding lookup does."""
        [matrix], kernels = self._matrices, self._kernels
        wanted = indices.tolist()
        if not all(0 <= index < self._outputs for index in wanted):
            raise IndexError(f"the matrix has only {self._outputs} rows")
        out = torch.empty(len(wanted), matrix.num_inputs)
        kernels.library.kv_dequantize_rows(
            kernels.threads,
            self._matrix_args,
            (ctypes.c_int64 * len(wanted))(*wanted),
            len(wanted),
            out.data_ptr(),
        )
        return out


class PaddedLinear:
    """A tensor-parallel shard whose columns start or end inside a block.

    The shard keeps those blocks whole, and multiplies the other ranks' columns in them by zero.
    """

    def __init__(self, linear: QuantizedLinear, before: int, after: int) -> None:
        """`before` and `after` count the other ranks' columns in the first and the last block."""
        self._linear, self._before, self._after = linear, before, after
        self.as_expert = ExpertMatrixArgs.from_buffer_copy(linear.as_expert)
        self.as_expert.first_input = before

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self._linear(F.pad(x, (self._before, self._after)), residual)

    def rows(self, indices: Tensor) -> Tensor:
        return F.pad(self._linear.rows(indices), (-self._before, -self._after))
