"""The quantized formats that the CPU kernels multiply by.

A *code* is one weight's stored bits. A *run* is 32 adjacent weights of one output, which the
kernels multiply by 32 activations that share a scale. A *block* is one or more adjacent runs,
stored together with their scales.

Q4_0, Q5_0, Q8_0, Q4_K, Q5_K and Q6_K have exactly the bytes of GGUF's blocks of those names. INT4
and INT8 hold the integer formats of safetensors checkpoints, such as AWQ. An INT4 or INT8 block is:

    float32 scale, float32 offset, then the codes;  weight = scale * code - offset

INT8's codes are unsigned bytes. INT4's codes are packed as in Q4_0: each run of 32 weights takes 16
bytes, with the first 16 weights in the low nibbles and the others in the high nibbles.

An MXFP4 block is a bfloat16 scale and one run of e2m1 floats, packed like INT4's codes. A weight is
the scale times *twice* its float, since twice an e2m1 float is a whole number.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

RUN = 32  # Every block is a whole number of runs of this many weights.
GGUF_FORMATS = ("Q4_0", "Q5_0", "Q8_0", "Q4_K", "Q5_K", "Q6_K")
# `with_format` in cpu/csrc/quantized/matrix.h numbers the formats in this order.
FORMATS = (*GGUF_FORMATS, "INT4", "INT8", "MXFP4")
_INTEGER_HEADER_BYTES = 8
# To divide a matrix among ranks, INT4 and INT8 blocks are cut to at most this many inputs.
_SHARD_BLOCK = 128


@dataclass(frozen=True)
class Blocks:
    """A quantized matrix [outputs][inputs], as a row of blocks for each output."""

    format_name: str  # One of `FORMATS`.
    block_inputs: int  # The weights in one block.
    data: Tensor  # uint8 [outputs][blocks][bytes of a block]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.data), self.data.shape[1] * self.block_inputs

    def covering(self, columns: range) -> range:
        """The smallest range that contains `columns`, and that `take_columns` can take."""
        size = self._divisible_inputs
        return range(columns.start - columns.start % size, columns.stop + -columns.stop % size)

    def take_columns(self, columns: range) -> "Blocks":
        size, data = self._divisible_inputs, self.data
        if size < self.block_inputs:  # Cut each block into parts that repeat its scale and offset.
            codes = torch.unflatten(
                data[..., _INTEGER_HEADER_BYTES:], 2, (self.block_inputs // size, -1)
            )
            header = data[:, :, None, :_INTEGER_HEADER_BYTES].expand(*codes.shape[:3], -1)
            data = torch.cat([header, codes], -1).flatten(1, 2)
        taken = data[:, columns.start // size : columns.stop // size]
        return replace(self, block_inputs=size, data=taken)

    @property
    def _divisible_inputs(self) -> int:
        """The matrix can be divided at multiples of this many inputs."""
        is_integers = self.format_name in ("INT4", "INT8")
        return math.gcd(self.block_inputs, _SHARD_BLOCK) if is_integers else self.block_inputs


def integer_blocks(codes: Tensor, scales: Tensor, zero_points: Tensor, bits: int) -> Blocks | None:
    """Pack the matrix `scales * (codes - zero_points)` as INT4 or INT8.

    `codes` is uint8 [outputs][inputs]. `scales` and `zero_points` are [outputs][groups], where a
    group is adjacent inputs. Return None unless all groups have one size, a multiple of `RUN`.
    """
    return offset_blocks(codes, scales, scales.float() * zero_points, bits)


def offset_blocks(codes: Tensor, scales: Tensor, offsets: Tensor, bits: int) -> Blocks | None:
    """Like `integer_blocks`, for the matrix `scales * codes - offsets`."""
    (outputs, inputs), groups = codes.shape, scales.shape[1]
    if inputs % (groups * RUN):
        return None
    if bits == 4:
        halves = codes.reshape(outputs, -1, 2, RUN // 2)
        codes = halves[:, :, 0] | halves[:, :, 1] << 4
    header = torch.stack([scales.float(), offsets.float()], -1).view(torch.uint8)
    data = torch.cat([header, codes.reshape(outputs, groups, -1)], -1)
    return Blocks(f"INT{bits}", inputs // groups, data)
