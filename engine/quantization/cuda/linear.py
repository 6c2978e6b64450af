"""Holds quantized matrices on the device, and launches the kernel that multiplies by them.

A weight is stored as a *code*, and a *block* of adjacent inputs may share a scale. Each tile size
is a compiled *variant* of the kernel.
"""

import torch
from torch import Tensor

from kvrelay.engine.kernels.triton.expert_matmul import ExpertMatrix
from kvrelay.engine.kernels.triton.launching import kernel_operand
from kvrelay.engine.quantization.cuda import packing
from kvrelay.engine.quantization.cuda.expert_matmul import quantized_expert_matmul
from kvrelay.engine.quantization.cuda.matmul import quantized_matmul
from kvrelay.engine.quantization.cuda.tiles import MatmulTile, TileTable, count_splits, tile_for
from kvrelay.engine.quantization.cuda.weight_format import WeightFormat, scale_dtype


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


def format_options(
    format: WeightFormat, dtype: torch.dtype, device: torch.device
) -> dict[str, object]:
    """The compile-time arguments that tell a kernel how to decode `format`."""
    is_16_bit_on_gpu = dtype != torch.float32 and device.type == "cuda"
    return {
        "DECODE": format.decode_pair,
        "BITS": format.bits,
        "BLOCK_SCALES": format.block is not None,
        "ZERO_POINTS": format.has_zero_points,
        "BF16": dtype == torch.bfloat16,
        "PACKED": is_16_bit_on_gpu and not torch.version.hip,
        "NARROW": is_16_bit_on_gpu,
    }


def kernel_options(
    format: WeightFormat, tile: MatmulTile, dtype: torch.dtype, device: torch.device
) -> dict[str, object]:
    """The compile-time arguments of `quantized_matmul`."""
    return format_options(format, dtype, device) | {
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
        self,
        launcher: MatmulLauncher,
        codes: Tensor,
        scales: Tensor,
        bias: Tensor | None,
        zero_points: Tensor | None = None,
    ) -> None:
        format, self._launcher = launcher.format, launcher
        self._bias = None if bias is None else kernel_operand(bias, launcher.dtype)
        self._outputs, self._inputs = codes.shape
        self._codes = packing.pack_codes(codes, format.bits)
        if format.block:
            self._scales = packing.pack_block_scales(
                format.to_kernel_scales(scales, launcher.dtype)
            )
        else:
            self._scales = kernel_operand(scales, torch.float32)
        self._zero_points = None
        if zero_points is not None:
            self._zero_points = packing.pack_block_scales(zero_points.short())

    @property
    def nbytes(self) -> int:
        tensors = self._codes, self._scales, self._zero_points
        return sum(tensor.nbytes for tensor in tensors if tensor is not None)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        launcher, num_rows = self._launcher, len(x)
        x = kernel_operand(x, launcher.dtype)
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
            self._scales if self._zero_points is None else self._zero_points,
            out if self._bias is None else self._bias,
            out if residual is None else kernel_operand(residual, launcher.dtype),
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
        format, dtype, zero_points = self._launcher.format, self._launcher.dtype, None
        codes = packing.unpack_codes(self._codes[:, indices], format.bits)
        if format.block:
            scales = packing.unpack_block_scales(self._scales[:, indices], scale_dtype(dtype))
            scales = format.from_kernel_scales(scales)
        else:
            scales = self._scales[indices]
        if self._zero_points is not None:
            zero_points = packing.unpack_block_scales(self._zero_points[:, indices], torch.int16)
        weights = format.dequantize(codes, scales, zero_points)
        return weights[:, : self._inputs].to(dtype).contiguous()

    def as_expert(self) -> ExpertMatrix:
        format = self._launcher.format
        options = format_options(format, self._launcher.dtype, self._codes.device)
        tensors = self._codes, self._scales, self._zero_points, self._bias
        return ExpertMatrix(format.name, quantized_expert_matmul, options, tensors)

    def compile_variants(self) -> None:
        """Run each tile once, so that Triton compiles nothing while the model serves."""
        fewest_rows = 1
        for most_rows in self._launcher.tiles:
            self(self._codes.new_zeros(fewest_rows, self._inputs, dtype=self._launcher.dtype))
            fewest_rows = most_rows + 1
