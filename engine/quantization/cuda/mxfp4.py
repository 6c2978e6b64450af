"""MXFP4, as in gpt-oss: a weight is an e2m1 float times a power of two. 4.5 bits a weight.

A *code* is a weight's 4 stored bits. Each *block* of 32 adjacent inputs of one output has a scale,
which is kept as a 16-bit float. `matmul.py` has the contract of `_decode_pair`.
"""

# mypy: disable-error-code="untyped-decorator"

import triton
import triton.language as tl
from torch import Tensor

from kvrelay.engine.quantization.checkpoints.mxfp4 import E2M1_VALUES
from kvrelay.engine.quantization.cuda.packing import BLOCK
from kvrelay.engine.quantization.cuda.pairs import scaled_twice
from kvrelay.engine.quantization.cuda.weight_format import WeightFormat


def _values(codes: Tensor) -> Tensor:
    return E2M1_VALUES.to(codes.device)[codes.int()]


@triton.jit
def _decode_pair(
    words: tl.tensor,
    scales: tl.tensor,
    zero_points: tl.tensor,
    PAIR: tl.constexpr,
    BF16: tl.constexpr,
    PACKED: tl.constexpr,
) -> tl.tensor:
    # Move each code's sign, exponent and mantissa to their bits in a 16-bit float. Multiplying by
    # 2 ** 126 (bfloat16) or 2 ** 14 (float16) then corrects the exponent's bias. That is a separate
    # multiplication, because the factor's product with a block scale of 4 or more would overflow.
    codes = words << (12 - 4 * PAIR)
    if BF16:  # noqa: SIM108 (Triton evaluates this condition while compiling.)
        magnitudes = (codes >> 6) & 0x01C001C0
    else:
        magnitudes = (codes >> 3) & 0x0E000E00
    corrections = tl.full(words.shape, 0x7E80 if BF16 else 0x7400, tl.int16)
    return scaled_twice(codes & ~0x7FFF7FFF | magnitudes, corrections, scales, BF16, PACKED)


MXFP4 = WeightFormat("mxfp4", 4, BLOCK, None, _values, _decode_pair)
