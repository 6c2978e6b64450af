"""FP8: a weight is an e4m3 float times a scale.

A checkpoint has one scale for each matrix, output channel, group of inputs, or 2-D block. The
`quant_method`s "fp8", "fbgemm_fp8" and "compressed-tensors" store the same tensors.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kvrelay.engine.quantization.checkpoints.module import StoredModule


@dataclass(frozen=True)
class Fp8Matrix:
    """The `QuantizedMatrix` of FP8 weights. A *group* is adjacent inputs that share a scale."""

    codes: Tensor  # float8_e4m3fn [outputs][inputs]
    scales: Tensor  # float32 [outputs][groups]
    group_size: int
    format_name: str = "fp8"

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.codes.shape[1]

    def take_rows(self, rows: range) -> "Fp8Matrix":
        own = slice(rows.start, rows.stop)
        return replace(self, codes=self.codes[own], scales=self.scales[own])

    def dequantize(self) -> Tensor:
        return self.codes.float().mul_(self.scales_of_blocks(1))

    def blocks(self) -> None:
        return None

    def scales_of_blocks(self, block: int) -> Tensor:
        """Return a scale for every `block` inputs of each output. No block may span two groups."""
        return self.scales[:, torch.arange(0, self.shape[1], block) // self.group_size]


def read_matrix(module: StoredModule) -> Fp8Matrix:
    # Despite its name, "weight_scale_inv" multiplies the stored floats, as "weight_scale" does.
    scales_name = (
        "weight_scale_inv" if "weight_scale_inv" in module.tensor_names else "weight_scale"
    )
    module.refuse_tensors_except("weight", scales_name)
    codes = module.read("weight", [torch.float8_e4m3fn], (module.outputs, module.inputs))
    # e4m3's two NaNs are the largest signed byte and the largest unsigned byte.
    if codes.view(torch.int8).max() == 127 or codes.view(torch.uint8).max() == 255:
        raise module.error("weight", "has a weight that is not a number")
    scales = module.read_scales(scales_name, *module.grid_shapes)
    return Fp8Matrix(codes, module.for_each_output(scales), module.group_size)
