"""MLX's quantized checkpoints: 4-bit or 8-bit codes, with a scale and a bias for each group.

`weight` is uint32 [outputs][words], and a word's lowest bits hold its first input. `scales` and
`biases` are [outputs][groups]. Every device reads this format, so that a torch worker can prefill
for a worker on MLX.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kvrelay.engine.kernels.blocks import Blocks, offset_blocks
from kvrelay.engine.quantization.checkpoints.integer_matrix import unpack_words
from kvrelay.engine.quantization.checkpoints.module import StoredModule

_FLOATS = torch.float32, torch.float16, torch.bfloat16


@dataclass(frozen=True)
class AffineMatrix:
    """The `QuantizedMatrix` whose weights are `scale * code + bias`. Its tensors are as stored."""

    words: Tensor
    scales: Tensor
    biases: Tensor
    bits: int
    group_size: int
    format_name: str = "mlx"

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.words), self.scales.shape[1] * self.group_size

    def take_rows(self, rows: range) -> "AffineMatrix":
        own = slice(rows.start, rows.stop)
        return replace(
            self, words=self.words[own], scales=self.scales[own], biases=self.biases[own]
        )

    def dequantize(self) -> Tensor:
        groups = self._codes().float().view(len(self.words), -1, self.group_size)
        return groups.mul_(self.scales[..., None]).add_(self.biases[..., None]).flatten(1)

    def blocks(self) -> Blocks | None:
        return offset_blocks(self._codes(), self.scales, -self.biases, self.bits)

    def _codes(self) -> Tensor:
        return unpack_words(self.words.view(torch.int32), self.bits)


def read_matrix(module: StoredModule) -> AffineMatrix:
    module.refuse_tensors_except("weight", "scales", "biases")
    group_size = module.scheme.group_size
    if not group_size or module.inputs % group_size:
        raise module.error(
            "weight", f"has {module.inputs} inputs, not whole groups of {group_size}"
        )
    words = module.read("weight", [torch.uint32], (module.outputs, module.words_for(module.inputs)))
    grid = module.outputs, module.num_groups
    scales, biases = module.read("scales", _FLOATS, grid), module.read("biases", _FLOATS, grid)
    for name, tensor in ("scales", scales), ("biases", biases):
        if not tensor.isfinite().all():
            raise module.error(name, "has a value that is infinite or not a number")
    return AffineMatrix(words, scales, biases, module.scheme.bits, group_size)
