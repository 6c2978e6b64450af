"""Quantizes matrices as they are loaded, and launches the kernel that multiplies by them.

A weight is stored as a *code*, and a *block* of adjacent inputs may share a scale. Each tile size
is a compiled *variant* of the kernel.
"""

import logging
from collections.abc import Sequence

import torch
from torch import Tensor

from kvrelay.engine.kernels.base import Linear
from kvrelay.engine.quantization.cuda import packing
from kvrelay.engine.quantization.cuda.matmul import quantized_matmul
from kvrelay.engine.quantization.cuda.tiles import MatmulTile, TileTable, count_splits, tile_for
from kvrelay.engine.quantization.cuda.weight_format import WeightFormat
from kvrelay.engine.quantization.dense import DenseMethod
from kvrelay.engine.quantization.matrix import Matrix

logger = logging.getLogger(__name__)

_ALIGNMENT_BYTES = 16


class MatmulLauncher:
    """Holds the kernel's variants and its scratch memory, which all of a model's matrices share.

    The scratch memory serves one launch at a time, so products must not run on two streams at once.
    """

    def __init__(
        self, format: WeightFormat, tiles: TileTable, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.format, self.tiles, self.dtype = format, tiles, dtype
        most_programs = max(tile.max_programs for tile in tiles.values())
        most_sums = max(tile.max_programs * tile.rows * tile.outputs for tile in tiles.values())
        # For split-K: each program's partial sums, and how many programs of a tile have finished.
        self.partials = torch.empty(max(most_sums, 1), dtype=torch.float32, device=device)
        self.arrivals = torch.zeros(max(most_programs, 1), dtype=torch.int32, device=device)
        self.options = {
            tile: kernel_options(format, tile, dtype, device) for tile in tiles.values()
        }


def kernel_options(
    format: WeightFormat, tile: MatmulTile, dtype: torch.dtype, device: torch.device
) -> dict[str, object]:
    """The compile-time arguments of `quantized_matmul`."""
    return {
        "DECODE": format.decode_pair,
        "BITS": format.bits,
        "BLOCK_SCALES": format.block is not None,
        "BF16": dtype == torch.bfloat16,
        "PACKED": dtype != torch.float32 and device.type == "cuda",
        "ROWS": tile.rows,
        "OUTPUTS": tile.outputs,
        "INPUTS": tile.inputs,
        "STAGES": tile.stages,
        "MAY_SPLIT": tile.max_programs > 0,
        "num_warps": tile.warps,
        "num_stages": tile.stages,
    }


class QuantizedLinear:
    """A `Linear` whose weights stay quantized in memory. A call is one kernel launch."""

    def __init__(
        self, launcher: MatmulLauncher, codes: Tensor, scales: Tensor, bias: Tensor | None
    ) -> None:
        self._launcher, self._bias = launcher, bias
        self._outputs, self._inputs = codes.shape
        self._codes = packing.pack_codes(codes, launcher.format.bits)
        # The kernel multiplies by a block's scale in the dtype of the tensor cores' operands.
        self._scale_dtype = torch.bfloat16 if launcher.dtype == torch.bfloat16 else torch.float16
        if launcher.format.block:
            scales = packing.pack_block_scales(scales.to(self._scale_dtype))
        self._scales = scales

    @property
    def nbytes(self) -> int:
        return self._codes.nbytes + self._scales.nbytes

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        launcher, num_rows = self._launcher, len(x)
        x = _kernel_operand(x, launcher.dtype)
        out = x.new_empty(num_rows, self._outputs)
        if num_rows == 0:
            return out
        tile = tile_for(launcher.tiles, num_rows)
        row_tiles, output_tiles = -(-num_rows // tile.rows), -(-self._outputs // tile.outputs)
        num_splits = count_splits(tile, row_tiles * output_tiles, self._inputs)
        # `out` is a dummy pointer for a missing bias or residual, to avoid compiling more variants.
        quantized_matmul[row_tiles, output_tiles, num_splits](
            x,
            self._codes,
            self._scales,
            out if self._bias is None else self._bias,
            out if residual is None else _kernel_operand(residual, launcher.dtype),
            out,
            launcher.partials,
            launcher.arrivals,
            num_rows,
            self._outputs,
            self._codes.shape[1],
            self._inputs,
            num_splits,
            int(self._bias is not None),
            int(residual is not None),
            **launcher.options[tile],
        )
        return out

    def rows(self, indices: Tensor) -> Tensor:
        format = self._launcher.format
        codes = packing.unpack_codes(self._codes[:, indices], format.bits)
        if format.block:
            scales = packing.unpack_block_scales(self._scales[:, indices], self._scale_dtype)
        else:
            scales = self._scales[indices]
        return format.dequantize(codes, scales)[:, : self._inputs].to(self._launcher.dtype)

    def compile_variants(self) -> None:
        """Run each tile once, so that Triton compiles nothing while the model serves."""
        fewest_rows = 1
        for most_rows in self._launcher.tiles:
            self(self._codes.new_zeros(fewest_rows, self._inputs, dtype=self._launcher.dtype))
            fewest_rows = most_rows + 1


class QuantizedMethod:
    """The `LinearMethod` of a format. Matrices that the format cannot hold go to `unquantized`."""

    def __init__(self, launcher: MatmulLauncher, unquantized: DenseMethod) -> None:
        self._launcher, self._format, self._unquantized = launcher, launcher.format, unquantized
        self._compiled_shapes: set[torch.Size] = set()
        self._unfit_widths: set[int] = set()

    def linear(self, weights: Sequence[Matrix], bias: Tensor | None) -> Linear:
        weight = torch.cat([self._unquantized.dense(part) for part in weights])
        if not self._format.fits(weight.shape[1]):
            return self._left_unquantized(weight, bias)
        return self._quantized(*self._format.quantize(weight.float()), bias)

    def row_parallel_linear(self, weight: Matrix, own: range, bias: Tensor | None) -> Linear:
        """Quantize whole rows and then shard them, so that every TP size has the same weights."""
        format, columns = self._format, slice(own.start, own.stop)
        weight = self._unquantized.dense(weight)
        if not format.fits(weight.shape[1]):
            return self._left_unquantized(weight[:, columns].contiguous(), bias)
        codes, scales = format.quantize(weight.float())
        if not (format.fits(own.start) and format.fits(own.stop)):
            rounded = format.dequantize(codes, scales)[:, columns]
            return self._left_unquantized(rounded.to(self._launcher.dtype).contiguous(), bias)
        if format.block:
            scales = scales[:, own.start // format.block : own.stop // format.block]
        return self._quantized(codes[:, columns], scales, bias)

    def vocabulary_linear(self, weight: Matrix) -> Linear:
        return self._unquantized.vocabulary_linear(weight)

    def _quantized(self, codes: Tensor, scales: Tensor, bias: Tensor | None) -> Linear:
        if bias is not None:
            bias = _kernel_operand(bias, self._launcher.dtype)
        linear = QuantizedLinear(self._launcher, codes, scales, bias)
        if codes.is_cuda and codes.shape not in self._compiled_shapes:
            self._compiled_shapes.add(codes.shape)
            linear.compile_variants()
        return linear

    def _left_unquantized(self, weight: Tensor, bias: Tensor | None) -> Linear:
        if (inputs := weight.shape[1]) not in self._unfit_widths:
            self._unfit_widths.add(inputs)
            logger.warning(
                "matrices with %d inputs on this rank stay in %s: %s needs whole blocks of %d",
                *(inputs, weight.dtype, self._format.name, self._format.block),
            )
        return self._unquantized.linear([weight], bias)


def _kernel_operand(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `tensor` contiguous, aligned and in `dtype`. Misalignment would cause a recompile."""
    tensor = tensor.to(dtype).contiguous()
    return tensor.clone() if tensor.data_ptr() % _ALIGNMENT_BYTES else tensor
