"""`--quantization` on a CPU: rounds a checkpoint's dense matrices to one of GGUF's formats."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvrelay.engine.kernels.blocks import RUN, Blocks


@dataclass(frozen=True)
class QuantizedAtLoad:
    """The `QuantizedMatrix` that llama.cpp would make of `weight`. Rows are rounded on demand."""

    format_name: str  # "Q8_0" or "Q4_0".
    weight: Tensor

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.weight), self.weight.shape[1]

    def take_rows(self, rows: range) -> "QuantizedAtLoad":
        return replace(self, weight=self.weight[rows.start : rows.stop])

    def dequantize(self) -> Tensor:
        import gguf

        return torch.from_numpy(
            gguf.dequantize(self._bytes(), gguf.GGMLQuantizationType[self.format_name])
        )

    def blocks(self) -> Blocks:
        outputs, inputs = self.shape
        data = torch.from_numpy(self._bytes()).view(outputs, inputs // RUN, -1)
        return Blocks(self.format_name, RUN, data)

    def _bytes(self) -> NDArray[np.uint8]:
        import gguf  # Imported late, since most workers do not need it.

        return gguf.quantize(
            self.weight.float().numpy(), gguf.GGMLQuantizationType[self.format_name]
        )
