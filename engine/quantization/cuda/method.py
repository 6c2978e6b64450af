"""The `LinearMethod` for a GPU, which keeps matrices quantized where the kernel has a format."""

import logging
from collections.abc import Sequence

import torch
from torch import Tensor

from kvrelay.engine.kernels.base import ExpertRouting, Experts, Linear
from kvrelay.engine.quantization.base import LinearMethod
from kvrelay.engine.quantization.cuda.formats import FORMATS, launcher_for
from kvrelay.engine.quantization.cuda.linear import MatmulLauncher, QuantizedLinear
from kvrelay.engine.quantization.cuda.stored import CodedMatrix, fuse_stored
from kvrelay.engine.quantization.cuda.weight_format import WeightFormat
from kvrelay.engine.quantization.dense import DenseMethod
from kvrelay.engine.quantization.matrix import Matrix, row_chunks, take_rows

logger = logging.getLogger(__name__)


def cuda_linear_method(quantization: str | None, dense: DenseMethod) -> LinearMethod:
    """`quantization` is the value of `--quantization`, to which dense projections are rounded."""
    return _CudaMethod(quantization, dense)


class _CudaMethod:
    """Gives quantized matrices to the Triton kernel, and all other matrices to `dense`."""

    def __init__(self, quantization: str | None, dense: DenseMethod) -> None:
        self._format = FORMATS[quantization] if quantization else None
        # A CPU rounds the embedding and the head alike, so both devices have the same weights.
        self._vocabulary_format = FORMATS["q8_0"] if quantization in ("q8_0", "q4_0") else None
        self._dense = dense
        self._launchers: dict[str, MatmulLauncher] = {}  # By format, each made on its first use.
        self._compiled: set[tuple[str, torch.Size]] = set()
        self._warnings: set[str] = set()

    def linear(self, weights: Sequence[Matrix], bias: Tensor | None) -> Linear:
        if coded := self._stored(weights) or self._quantize(weights, self._format):
            return self._on_device(coded, bias)
        return self._dense.linear(weights, bias)

    def row_parallel_linear(self, weight: Matrix, own: range, bias: Tensor | None) -> Linear:
        """Quantize whole rows and then shard them, so that every TP size has the same weights."""
        if not (coded := self._stored([weight]) or self._quantize([weight], self._format)):
            return self._dense.row_parallel_linear(weight, own, bias)
        if shard := coded.take_columns(own):
            return self._on_device(shard, bias)
        self._warn(
            f"this rank's {len(own)} inputs of some matrices cut through blocks of "
            f"{coded.format.block}, so those matrices are {self._cost()}"
        )
        return self._dense.row_parallel_linear(coded.dequantize(), own, bias)

    def experts(
        self, routing: ExpertRouting, gate_ups: Sequence[Linear], downs: Sequence[Linear]
    ) -> Experts:
        return self._dense.experts(routing, gate_ups, downs)

    def vocabulary_linear(self, weight: Matrix) -> Linear:
        coded = self._stored([weight]) or self._quantize([weight], self._vocabulary_format)
        return self._on_device(coded, None) if coded else self._dense.vocabulary_linear(weight)

    def _stored(self, weights: Sequence[Matrix]) -> CodedMatrix | None:
        """Return `weights` as one matrix, if the checkpoint has them in a format of the kernel."""
        coded = fuse_stored(weights, self._dense.dtype)
        for weight in weights:
            if not coded and not isinstance(weight, Tensor):
                self._warn(
                    f"the CUDA kernel cannot multiply by some {weight.format_name} matrices as "
                    f"they are stored, so those matrices are {self._cost()}"
                )
        return coded

    def _quantize(
        self, weights: Sequence[Matrix], format: WeightFormat | None
    ) -> CodedMatrix | None:
        """Round `weights` to `format`, if there is one and they fit it."""
        inputs = weights[0].shape[1]
        if format is None or format.quantize is None:
            return None
        if not format.fits(inputs):
            self._warn(
                f"matrices with {inputs} inputs stay in {self._dense.dtype}: "
                f"{format.name} needs whole blocks of {format.block}"
            )
            return None
        # Rounding makes several float32 copies, which for a whole embedding take many gigabytes.
        chunks = (take_rows(part, rows) for part in weights for rows in row_chunks(part))
        rounded = [format.quantize(self._dense.dense(chunk).float()) for chunk in chunks]
        codes, scales = (torch.cat(each) for each in zip(*rounded, strict=True))
        return CodedMatrix(format, codes, scales)

    def _on_device(self, matrix: CodedMatrix, bias: Tensor | None) -> Linear:
        name, device = matrix.format.name, self._dense.device
        if name not in self._launchers:
            self._launchers[name] = launcher_for(name, self._dense.dtype, device)
        codes, scales = matrix.codes.to(device), matrix.scales.to(device)
        zero_points = None if matrix.zero_points is None else matrix.zero_points.to(device)
        linear = QuantizedLinear(self._launchers[name], codes, scales, bias, zero_points)
        if codes.is_cuda and (name, codes.shape) not in self._compiled:
            self._compiled.add((name, codes.shape))
            linear.compile_variants()
        return linear

    def _cost(self) -> str:
        dtype = self._dense.dtype
        return f"dequantized to {dtype}, and take {dtype.itemsize} GB for each billion weights"

    def _warn(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            logger.warning("%s", message)
