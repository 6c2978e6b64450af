"""llama.cpp's Q8_0: a weight is an int8 times its block's float16 scale. 8.5 bits a weight.

A *code* is a weight's stored byte, and a *block* is 32 adjacent inputs of one output. `matmul.py`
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
    # On CUDA, torch divides by a Python number inexactly, through the number's reciprocal.
    scales = blocks.abs().amax(2, keepdim=True) / weight.new_tensor(127)
    ratios = blocks * torch.where(scales == 0, 0, scales.reciprocal())
    # llama.cpp rounds halves away from zero, whereas `torch.round` rounds them to even.
    rounded = ratios.trunc() + (2 * ratios.frac()).trunc()
    return rounded.to(torch.int8).view(torch.uint8).flatten(1), scales[..., 0].half()


def _values(codes: Tensor) -> Tensor:
    return codes.view(torch.int8).float()


@triton.jit
def _decode_pair(
    words: tl.tensor,
    scales: tl.tensor,
    zero_points: tl.tensor,
    PAIR: tl.constexpr,
    BF16: tl.constexpr,
    PACKED: tl.constexpr,
) -> tl.tensor:
    codes = words >> (8 * PAIR)
    if BF16:
        # bfloat16 has seven mantissa bits. Placed in those of 128, a code's low seven bits give 128
        # plus their value. The code's sign bit doubles the offset to subtract, from 128 to 256.
        pairs = inserted(codes, 0x007F007F, 0x43004300, PACKED)
        offsets = inserted(codes, 0x00800080, 0x43004300, PACKED)
    else:
        # With its sign bit flipped, a code in the mantissa of 1024 gives 1152 plus its value.
        pairs = inserted(codes, 0x00FF00FF, 0x64806480, PACKED)
        offsets = tl.full(words.shape, 0x64806480, tl.int32)
    return scaled_difference(pairs, offsets, scales, BF16, PACKED)


Q8_0 = WeightFormat("q8_0", 8, BLOCK, _quantize, _values, _decode_pair)
