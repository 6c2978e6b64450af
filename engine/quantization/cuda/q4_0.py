"""llama.cpp's Q4_0: a weight is (code - 8) times its block's float16 scale. 4.5 bits a weight.

A *code* is a weight's 4 stored bits, and a *block* is 32 adjacent inputs of one output. `matmul.py`
has the contract of `_decode_pair`.
"""

# mypy: disable-error-code="untyped-decorator"

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.engine.quantization.cuda.packing import BLOCK
from kvrelay.engine.quantization.cuda.pairs import inserted, scaled_difference
from kvrelay.engine.quantization.cuda.weight_format import WeightFormat


def _quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    blocks = weight.view(len(weight), -1, BLOCK)
    # The weight of the largest magnitude, with its sign, becomes the value -8.
    scales = blocks.gather(2, blocks.abs().argmax(2, keepdim=True)) / -8
    inverses = torch.where(scales == 0, 0, scales.reciprocal())
    codes = (blocks * inverses).add_(8.5).clamp_(0, 15).to(torch.uint8)
    return codes.flatten(1), scales[..., 0].half()


def _values(codes: Tensor) -> Tensor:
    return codes.float() - 8


@triton.jit
def _decode_pair(
    words: tl.tensor,
    scales: tl.tensor,
    zero_points: tl.tensor,
    PAIR: tl.constexpr,
    BF16: tl.constexpr,
    PACKED: tl.constexpr,
) -> tl.tensor:
    # A code placed in the low mantissa bits of 128 (bfloat16) or 1024 (float16) gives base + code.
    BASE: tl.constexpr = 0x43004300 if BF16 else 0x64006400
    pairs = inserted(words >> (4 * PAIR), 0x000F000F, BASE, PACKED)
    offsets = tl.full(words.shape, BASE + 0x00080008, tl.int32)
    return scaled_difference(pairs, offsets, scales, BF16, PACKED)


Q4_0 = WeightFormat("q4_0", 4, BLOCK, _quantize, _values, _decode_pair)
