"""`IntegerMatrix`, the `QuantizedMatrix` of AWQ, GPTQ and compressed-tensors' integers."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kvrelay.engine.kernels.blocks import RUN, Blocks, integer_blocks


@dataclass(frozen=True)
class IntegerMatrix:
    """The matrix `scale * (code - zero point)`, whose codes stay packed as the file has them.

    A *code* is a weight's stored bits, as an unsigned number. A *group* is the inputs of one output
    that share a scale and a zero point.
    """

    format_name: str
    bits: int
    rows: range  # The outputs of the stored matrix that this matrix consists of.
    inputs: int
    unpack: Callable[[range], Tensor]  # Maps stored outputs to uint8 codes [outputs][inputs].
    scales: Tensor  # float32 [stored outputs][groups]
    zero_points: Tensor  # uint8 [stored outputs][groups]
    group_size: int
    # Each input's group, if the groups are scattered (GPTQ's `desc_act`). Otherwise None.
    group_indices: Tensor | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), self.inputs

    def take_rows(self, rows: range) -> "IntegerMatrix":
        return replace(self, rows=self.rows[rows.start : rows.stop])

    def codes(self) -> Tensor:
        return self.unpack(self.rows)

    def dequantize(self) -> Tensor:
        groups = self.group_indices
        if groups is None:
            groups = torch.arange(self.inputs) // self.group_size
        scales, zero_points = self._of_groups(groups)
        return self.codes().float().sub_(zero_points).mul_(scales)

    def blocks(self) -> Blocks | None:
        # If the last group is short, use a block size that divides both it and the full groups.
        block = math.gcd(self.group_size, self.inputs)
        if block % RUN or not self.has_blocks_of(block):
            return None
        return integer_blocks(self.codes(), *self.scales_and_zero_points(block), self.bits)

    def has_blocks_of(self, block: int) -> bool:
        """Whether a row divides into blocks of `block` inputs that each lie within one group."""
        return self.group_indices is None and self.group_size % block == self.inputs % block == 0

    def scales_and_zero_points(self, block: int) -> tuple[Tensor, Tensor]:
        """Return each block's scale and zero point, as [outputs][blocks]. Needs `has_blocks_of`."""
        return self._of_groups(torch.arange(0, self.inputs, block) // self.group_size)

    def _of_groups(self, groups: Tensor) -> tuple[Tensor, Tensor]:
        rows = slice(self.rows.start, self.rows.stop)
        return self.scales[rows, groups], self.zero_points[rows, groups]


def unpack_words(words: Tensor, bits: int) -> Tensor:
    """Split int32 [rows][words] into uint8 [rows][codes]. A word's lowest bits come first."""
    # The clone lays a transposed tensor out by rows, even if the tensor has a single column.
    codes = words.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    return codes if bits == 8 else torch.stack([codes & 15, codes >> 4], -1).flatten(1)
