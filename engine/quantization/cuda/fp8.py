"""FP8: a weight is an e4m3 float times its output row's float32 scale. Activations stay 16-bit.

A *code* is a weight's stored byte. `matmul.py` has the contract of `_decode_pair`.
"""

# mypy: disable-error-code="untyped-decorator"

import torch
import triton
import triton.language as tl
from torch import Tensor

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
def _decode_pair(
    words: tl.tensor,
    scales: tl.tensor,
    PAIR: tl.constexpr,
    BF16: tl.constexpr,
    PACKED: tl.constexpr,
) -> tl.tensor:
    # A code's exponent and mantissa move to their places in the wider float. A power of two then
    # corrects the exponent's bias, for subnormal codes too. The kernel applies the row's scale.
    codes = words << (8 - 8 * PAIR)
    if BF16:
        magnitudes = (codes >> 4) & 0x07F007F0
        correction = tl.full(words.shape, 0x7B80, tl.int16)  # 2 ** 120
    else:
        magnitudes = (codes >> 1) & 0x3F803F80
        correction = tl.full(words.shape, 0x5C00, tl.int16)  # 2 ** 8
    return scaled(codes & ~0x7FFF7FFF | magnitudes, correction, BF16, PACKED)


FP8 = WeightFormat("fp8", 8, None, _quantize, _values, _decode_pair)
