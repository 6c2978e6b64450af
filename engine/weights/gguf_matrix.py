"""`GgufMatrix`: the `QuantizedMatrix` of a GGUF file."""

from dataclasses import dataclass, replace

import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, dequantize
from torch import Tensor

from kvrelay.engine.kernels.blocks import GGUF_FORMATS, Blocks
from kvrelay.engine.quantization.checkpoints.mxfp4 import Mxfp4Matrix
from kvrelay.engine.quantization.matrix import QuantizedMatrix


@dataclass(frozen=True)
class GgufMatrix:
    """A matrix in one of GGUF's block types, with the bytes that the file has for each row."""

    format_name: str
    data: Tensor  # uint8 [outputs][blocks][bytes of a block]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.data), self.data.shape[1] * self._block_inputs

    def take_rows(self, rows: range) -> "GgufMatrix":
        return replace(self, data=self.data[rows.start : rows.stop])

    def dequantize(self) -> Tensor:
        rows = self.data.flatten(1).numpy()
        return torch.from_numpy(dequantize(rows, GGMLQuantizationType[self.format_name]))

    def blocks(self) -> Blocks | None:
        if self.format_name not in GGUF_FORMATS:
            return None
        return Blocks(self.format_name, self._block_inputs, self.data)

    @property
    def _block_inputs(self) -> int:
        return GGML_QUANT_SIZES[GGMLQuantizationType[self.format_name]][0]


def quantized_matrix(type_name: str, data: Tensor) -> QuantizedMatrix:
    """Return the matrix of `data`, which is uint8 [outputs][blocks][bytes of a block]."""
    if type_name != "MXFP4":
        return GgufMatrix(type_name, data)
    # A block has its exponent and then 16 bytes. Byte i has the weights i (low) and i + 16 (high).
    even, odd = data[..., 1::2], data[..., 2::2]
    pairs = torch.cat([even & 15 | odd << 4, even >> 4 | odd & 0xF0], -1)
    return Mxfp4Matrix(pairs, data[..., 0].clone())
