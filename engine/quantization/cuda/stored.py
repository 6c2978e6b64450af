"""Maps the quantized matrices of a checkpoint onto the kernel's formats. No code changes its value.

A *code* is a weight's stored bits. Where a checkpoint has one scale for many inputs, each *block*
of 32 of those inputs gets a copy of the scale.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kvrelay.engine.quantization.checkpoints.fp8 import Fp8Matrix
from kvrelay.engine.quantization.checkpoints.integer_matrix import IntegerMatrix
from kvrelay.engine.quantization.cuda.fp8 import FP8, FP8_BLOCKS
from kvrelay.engine.quantization.cuda.int4 import INT4
from kvrelay.engine.quantization.cuda.mxfp4 import MXFP4
from kvrelay.engine.quantization.cuda.packing import BLOCK
from kvrelay.engine.quantization.cuda.q4_0 import Q4_0
from kvrelay.engine.quantization.cuda.q8_0 import Q8_0
from kvrelay.engine.quantization.cuda.weight_format import WeightFormat
from kvrelay.engine.quantization.matrix import Matrix, QuantizedMatrix


@dataclass(frozen=True)
class CodedMatrix:
    """A matrix in one of the kernel's formats, before it is packed."""

    format: WeightFormat
    codes: Tensor  # uint8 [outputs][inputs]
    scales: Tensor  # [outputs][blocks], or [outputs][1] in a format without blocks.
    zero_points: Tensor | None = None  # [outputs][blocks]

    def take_columns(self, own: range) -> "CodedMatrix | None":
        """Return only the inputs `own`, or None if they start or end inside a block."""
        if not (self.format.fits(own.start) and self.format.fits(own.stop)):
            return None
        blocks = slice(own.start // BLOCK, own.stop // BLOCK) if self.format.block else slice(None)
        zero_points = None if self.zero_points is None else self.zero_points[:, blocks]
        codes = self.codes[:, own.start : own.stop]
        return CodedMatrix(self.format, codes, self.scales[:, blocks], zero_points)

    def dequantize(self) -> Tensor:
        return self.format.dequantize(self.codes, self.scales, self.zero_points)


def fuse_stored(weights: Sequence[Matrix], dtype: torch.dtype) -> CodedMatrix | None:
    """Stack the rows of `weights` for a model of `dtype`. Return None if no one format fits."""
    parts: list[CodedMatrix] = []
    for weight in weights:
        part = None if isinstance(weight, Tensor) else _convert(weight)
        if part is None or not _keeps_scales(part, dtype):
            return None
        parts.append(part)
    if any(part.format is not parts[0].format for part in parts):
        return None
    codes, scales = torch.cat([p.codes for p in parts]), torch.cat([p.scales for p in parts])
    fused = CodedMatrix(parts[0].format, codes, scales)
    if not fused.format.has_zero_points:
        return fused
    zero_points = torch.cat([p.zero_points for p in parts if p.zero_points is not None])
    is_symmetric = bool((zero_points == 8).all())
    return replace(fused, format=Q4_0) if is_symmetric else replace(fused, zero_points=zero_points)


def _keeps_scales(matrix: CodedMatrix, dtype: torch.dtype) -> bool:
    """Whether the kernel's 16 bits round no scale by more than `dtype` would round a weight."""
    format, scales = matrix.format, matrix.scales.float()
    if format.block is None:
        return True
    error = format.from_kernel_scales(format.to_kernel_scales(scales, dtype)) - scales
    return bool((error.abs() <= scales.abs() * (torch.finfo(dtype).eps / 2)).all())


def _convert(matrix: QuantizedMatrix) -> CodedMatrix | None:
    if isinstance(matrix, Fp8Matrix):
        return _convert_fp8(matrix)
    if isinstance(matrix, IntegerMatrix):
        return _convert_integers(matrix)
    return _convert_blocks(matrix)


def _convert_fp8(matrix: Fp8Matrix) -> CodedMatrix | None:
    codes, inputs = matrix.codes.view(torch.uint8), matrix.shape[1]
    if matrix.group_size == inputs:
        return CodedMatrix(FP8, codes, matrix.scales)
    if matrix.group_size % BLOCK or inputs % BLOCK:
        return None
    return CodedMatrix(FP8_BLOCKS, codes, matrix.scales_of_blocks(BLOCK))


def _convert_integers(matrix: IntegerMatrix) -> CodedMatrix | None:
    if not matrix.has_blocks_of(BLOCK):
        return None
    scales, zero_points = matrix.scales_and_zero_points(BLOCK)
    if matrix.bits == 4:
        return CodedMatrix(INT4, matrix.codes(), scales, zero_points)
    if (zero_points != 128).any():
        return None
    return CodedMatrix(Q8_0, matrix.codes() ^ 128, scales)  # Q8_0's codes are signed.


def _convert_blocks(matrix: QuantizedMatrix) -> CodedMatrix | None:
    format = {"q8_0": Q8_0, "q4_0": Q4_0, "mxfp4": MXFP4}.get(matrix.format_name.lower())
    if format is None or (blocks := matrix.blocks()) is None:
        return None
    # A block is a 16-bit scale and then the codes. 4-bit codes have their first 16 in the bytes'
    # low halves. An MXFP4 block has half of its scale, as a bfloat16.
    scales, codes = blocks.data[..., :2].flatten(1).contiguous(), blocks.data[..., 2:]
    if format.bits == 4:
        codes = torch.cat([codes & 15, codes >> 4], -1)
    scales = scales.view(torch.bfloat16) * 2 if format is MXFP4 else scales.view(torch.float16)
    return CodedMatrix(format, codes.flatten(1), scales)
