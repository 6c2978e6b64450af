"""The `LinearMethod` for a CPU, which keeps quantized matrices quantized where it has a kernel."""

import logging
from collections.abc import Iterator, Sequence

from torch import Tensor

from kvrelay.engine.kernels.base import ExpertRouting, Experts, Linear
from kvrelay.engine.kernels.blocks import RUN, Blocks
from kvrelay.engine.kernels.cpu.kernels import CpuKernels
from kvrelay.engine.kernels.cpu.quantized import PackedMatrix, PaddedLinear, QuantizedLinear
from kvrelay.engine.quantization.at_load import QuantizedAtLoad
from kvrelay.engine.quantization.dense import DenseMethod
from kvrelay.engine.quantization.matrix import Matrix, QuantizedMatrix, row_chunks

logger = logging.getLogger(__name__)


class CpuMethod:
    """Gives quantized matrices to the C++ integer kernels, and all other matrices to `dense`."""

    def __init__(self, quantization: str | None, dense: DenseMethod) -> None:
        """`quantization` is the value of `--quantization`, to which dense matrices are rounded."""
        self._format_name = quantization and quantization.upper()
        self._dense = dense
        self._warnings: set[str] = set()

    def linear(self, weights: Sequence[Matrix], bias: Tensor | None) -> Linear:
        weights = [self._quantize(weight, self._format_name) for weight in weights]
        return self._linear(weights, bias)

    def row_parallel_linear(self, weight: Matrix, own: range, bias: Tensor | None) -> Linear:
        weight = self._quantize(weight, self._format_name)
        if len(own) == weight.shape[1]:
            return self._linear([weight], bias)
        if not (found := self._for_kernels([weight])):
            return self._dense.row_parallel_linear(weight, own, bias)
        kernels, [matrix] = found
        # Widen this rank's columns to whole blocks.
        covered = next(_chunks(matrix)).covering(own)
        chunks = (chunk.take_columns(covered) for chunk in _chunks(matrix))
        linear = QuantizedLinear(kernels, [PackedMatrix(kernels, matrix.shape[0], chunks)], bias)
        if covered == own:
            return linear
        return PaddedLinear(linear, own.start - covered.start, covered.stop - own.stop)

    def experts(
        self, routing: ExpertRouting, gate_ups: Sequence[Linear], downs: Sequence[Linear]
    ) -> Experts:
        return self._dense.experts(routing, gate_ups, downs)

    def vocabulary_linear(self, weight: Matrix) -> Linear:
        # The output head is the matrix that loses most accuracy at 4 bits, so it always gets 8.
        # The embedding gets 8 bits too, since many models tie the two.
        return self._linear([self._quantize(weight, self._format_name and "Q8_0")], None)

    def _linear(self, weights: Sequence[Matrix], bias: Tensor | None) -> Linear:
        if not (found := self._for_kernels(weights)):
            return self._dense.linear(weights, bias)
        kernels, matrices = found
        packed = [PackedMatrix(kernels, matrix.shape[0], _chunks(matrix)) for matrix in matrices]
        return QuantizedLinear(kernels, packed, bias)

    def _quantize(self, weight: Matrix, format_name: str | None) -> Matrix:
        if not format_name or not isinstance(weight, Tensor):
            return weight
        if (inputs := weight.shape[1]) % RUN:
            self._warn(
                f"matrices with {inputs} inputs stay in {weight.dtype}: "
                f"{format_name} needs whole blocks of {RUN}"
            )
            return weight
        return QuantizedAtLoad(format_name, weight)

    def _for_kernels(
        self, weights: Sequence[Matrix]
    ) -> tuple[CpuKernels, list[QuantizedMatrix]] | None:
        """Return the kernels and `weights`, if the integer kernels can multiply by all of them."""
        kernels, dtype = self._dense.kernels, self._dense.dtype
        quantized = [weight for weight in weights if not isinstance(weight, Tensor)]
        if self._dense.is_exact:  # --dtype float32 asks for exact, dequantized weights.
            return None
        # The matrices that have no kernel. Converting one row is enough to find out.
        slow = [
            matrix
            for matrix in quantized
            if not (isinstance(kernels, CpuKernels) and matrix.take_rows(range(1)).blocks())
        ]
        for matrix in slow:
            self._warn(
                f"the {kernels.name} kernels cannot multiply by {matrix.format_name} weights, so "
                f"those are dequantized to {dtype}. They then take as much memory and time as the "
                "weights of an unquantized model."
            )
        if 0 < len(quantized) < len(weights):
            self._warn(
                "some quantized projections are multiplied as one matrix with unquantized ones, "
                f"as Q, K and V are, so they are dequantized to {dtype}."
            )
        if slow or len(quantized) < len(weights) or not isinstance(kernels, CpuKernels):
            return None
        return kernels, quantized

    def _warn(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            logger.warning("%s", message)


def _chunks(matrix: QuantizedMatrix) -> Iterator[Blocks]:
    for rows in row_chunks(matrix):
        blocks = matrix.take_rows(rows).blocks()
        assert blocks is not None
        yield blocks
