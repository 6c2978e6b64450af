"""4-bit weights with zero points, as in AWQ: (code - zero point) times a scale. 5 bits a weight.

A *code* is a weight's 4 stored bits. Each *block* of 32 adjacent inputs of one output has a 16-bit
scale and a 16-bit zero point. `matmul.py` has the contract of `_decode_pair`.
"""

# mypy: disable-error-code="untyped-decorator"

import triton
import triton.language as tl
from torch import Tensor

from kvrelay.engine.quantization.cuda.packing import BLOCK
from kvrelay.engine.quantization.cuda.pairs import inserted, scaled_difference
from kvrelay.engine.quantization.cuda.weight_format import WeightFormat


def _values(codes: Tensor) -> Tensor:
    return codes.float()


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
    offsets = zero_points.to(tl.int32) * 0x00010001 + BASE
    return scaled_difference(pairs, offsets, scales, BF16, PACKED)


INT4 = WeightFormat("int4", 4, BLOCK, None, _values, _decode_pair, has_zero_points=True)
