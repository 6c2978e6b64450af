"""The memory layout of quantized weights.

The weights are the left operand of the tensor cores, which take that operand from registers. Four
threads hold a row: of every eight inputs, thread `t` holds the pair `2t, 2t + 1`. The layout puts a
thread's codes side by side, so that the thread reads them with one load and decodes them in place.

A *code* is one weight's stored bits. The layout is int32 [chunk][output][thread][block][word].
A *block* is 32 inputs, and a *chunk* is two blocks. The low half of a word has the first code of
each of the word's pairs, and the high half has the second.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK = 32  # The inputs that share a scale, in the formats that have blocks.
CHUNK = 64
# Matrices are padded to multiples of the largest tile, so the kernel loads weights without masks.
OUTPUT_MULTIPLE = 128
INPUT_MULTIPLE = 256


def pack_codes(codes: Tensor, bits: int) -> Tensor:
    """Pack uint8 [outputs][inputs] into int32 [chunks][padded outputs][words]."""
    codes = _padded(codes, INPUT_MULTIPLE)
    # [output][chunk][block][word][pair][thread][half]
    split = codes.view(len(codes), -1, 2, bits // 4, 16 // bits, 4, 2)
    ordered = split.permute(1, 0, 5, 2, 3, 6, 4).flatten(2)
    if bits == 4:
        ordered = ordered[..., ::2] | ordered[..., 1::2] << 4
    return ordered.contiguous().view(torch.int32)


def unpack_codes(words: Tensor, bits: int) -> Tensor:
    """The inverse of `pack_codes`, with the padding left in."""
    ordered = words.view(torch.uint8)
    if bits == 4:
        ordered = torch.stack([ordered & 15, ordered >> 4], -1)
    split = ordered.view(*words.shape[:2], 4, 2, bits // 4, 2, 16 // bits)
    return split.permute(1, 0, 3, 4, 6, 2, 5).flatten(1)


def pack_block_scales(scales: Tensor) -> Tensor:
    """Pack 16-bit scales or zero points [outputs][blocks] into int32 [chunks][padded outputs]."""
    return _padded(scales, INPUT_MULTIPLE // BLOCK).view(torch.int32).T.contiguous()


def unpack_block_scales(words: Tensor, dtype: torch.dtype) -> Tensor:
    """The inverse of `pack_block_scales`, with the padding left in."""
    return words.T.flatten().view(dtype).view(words.shape[1], -1)


def _padded(matrix: Tensor, column_multiple: int) -> Tensor:
    rows, columns = matrix.shape
    return F.pad(matrix, (0, -columns % column_multiple, 0, -rows % OUTPUT_MULTIPLE)).contiguous()
