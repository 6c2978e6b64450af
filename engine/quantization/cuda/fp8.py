"""FP8: a weight is an e4m3 float times a scale. Activations stay 16-bit.

`FP8` has a float32 scale for each output row, and `FP8_BLOCKS` a 16-bit scale for each block of 32
inputs. A *code* is a weight's stored byte. `matmul.py` has the contract of the decoders.

The decoders use no FP8 instruction, so they also hold on AMD's gfx942, whose own FP8 (e4m3fnuz) has
another exponent bias.
"""

# mypy: disable-error-code="untyped-decorator"

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.engine.quantization.cuda.packing import BLOCK
from kvrelay.engine.quantization.cuda.pairs import scaled
from kvrelay.engine.quantization.cuda.weight_format import WeightFormat

_LARGEST = torch.finfo(torch.float8_e4m3fn).max


def _quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    # On CUDA, torch divides by a Python number inexactly, through the number's reciprocal.
    scales = weight.abs().amax(1, keepdim=True) / weight.new_tensor(_LARGEST)
    ratios = (weight / torch.where(scales == 0, 1, scales)).clamp_(-_LARGEST, _LARGEST)
    return ratios.to(torch.float8_e4m3fn).view(torch.uint8), scales


def _values(codes: Tensor) -> Tensor:
    return codes.view(torch.float8_e4m3fn).float()


@triton.jit
def _decode_block_pair(
    words: tl.tensor,
    scales: tl.tensor,
    zero_points: tl.tensor,
    PAIR: tl.constexpr,
    BF16: tl.constexpr,
    PACKED: tl.constexpr,
) -> tl.tensor:
    # A code's exponent and mantissa move to their places in the wider float. The scale includes a
    # power of two that corrects the exponent's bias, for subnormal codes too.
    codes = words << (8 - 8 * PAIR)
    if BF16:  # noqa: SIM108 (Triton evaluates this condition while compiling.)
        magnitudes = (codes >> 4) & 0x07F007F0
    else:
        magnitudes = (codes >> 1) & 0x3F803F80
    return scaled(codes & ~0x7FFF7FFF | magnitudes, scales, BF16, PACKED)


@triton.jit
def _decode_pair(
    words: tl.tensor,
    scales: tl.tensor,
    zero_points: tl.tensor,
    PAIR: tl.constexpr,
    BF16: tl.constexpr,
    PACKED: tl.constexpr,
) -> tl.tensor:
    # Only the bias is corrected here, by 2 ** 120 or 2 ** 8. The kernel applies the row's scale.
    CORRECTION: tl.constexpr = 0x7B80 if BF16 else 0x5C00
    corrections = tl.full(words.shape, CORRECTION, tl.int16)
    return _decode_block_pair(words, corrections, zero_points, PAIR, BF16, PACKED)


FP8 = WeightFormat("fp8", 8, None, _quantize, _values, _decode_pair)
FP8_BLOCKS = WeightFormat(
    "fp8_blocks",
    8,
    BLOCK,
    None,
    _values,
    _decode_block_pair,
    scale_factors={torch.bfloat16: 2.0**120, torch.float16: 2.0**8},
)
