"""Arithmetic on two 16-bit floats in one 32-bit word, for the formats' decoders.

`BF16` says whether the floats are bfloat16 or float16. With `PACKED`, one PTX instruction computes
both halves and the results are 16-bit. Without it the results are exact float32, as a float32 model
needs. AMD's GPUs and Triton's interpreter run no PTX, so there `PACKED` is off for every dtype.
"""

# mypy: disable-error-code="untyped-decorator"

import triton
import triton.language as tl

# An FMA with -1 subtracts. Unlike `sub` and `mul`, `fma` exists for bfloat16 before sm_90.
_SUBTRACT_BF16 = tl.constexpr(
    "{ .reg .b32 m; mov.b32 m, 0xBF80BF80; fma.rn.bf16x2 $0, $2, m, $1; }"
)
_SUBTRACT_FP16 = tl.constexpr("sub.rn.f16x2 $0, $1, $2;")
_SCALE_BF16 = tl.constexpr(
    "{ .reg .b32 s, z; mov.b32 s, {$2, $2}; mov.b32 z, 0x80008000; fma.rn.bf16x2 $0, $1, s, z; }"
)
_SCALE_FP16 = tl.constexpr("{ .reg .b32 s; mov.b32 s, {$2, $2}; mul.rn.f16x2 $0, $1, s; }")


@triton.jit
def halves(words: tl.tensor) -> tl.tensor:
    """Returns the low and the high 16 bits of each word, along a new last axis."""
    return tl.join(words.to(tl.int16), (words >> 16).to(tl.int16))


@triton.jit
def inserted(
    words: tl.tensor, MASK: tl.constexpr, BASE: tl.constexpr, PACKED: tl.constexpr
) -> tl.tensor:
    """Returns `words & MASK ^ BASE` in one instruction, where the PTX assembler would use two."""
    mask, base = tl.full(words.shape, MASK, tl.int32), tl.full(words.shape, BASE, tl.int32)
    if PACKED:
        result = tl.inline_asm_elementwise(
            "lop3.b32 $0, $1, $2, $3, 0x6A;", "=r,r,r,r", [words, mask, base], tl.int32, True, 1
        )
    else:
        result = words & mask ^ base
    return result


@triton.jit
def _widened(bits: tl.tensor, BF16: tl.constexpr) -> tl.tensor:
    if BF16:
        wide = (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        wide = bits.to(tl.float16, bitcast=True).to(tl.float32)
    return wide


@triton.jit
def scaled(
    pairs: tl.tensor, scales: tl.tensor, BF16: tl.constexpr, PACKED: tl.constexpr
) -> tl.tensor:
    """`pairs * scales`, with a pair along a new last axis. A scale is a float's bits, as int16."""
    if PACKED:
        product = tl.inline_asm_elementwise(
            _SCALE_BF16 if BF16 else _SCALE_FP16, "=r,r,h", [pairs, scales], tl.int32, True, 1
        )
        result = halves(product).to(tl.bfloat16 if BF16 else tl.float16, bitcast=True)
    else:
        result = _widened(halves(pairs), BF16) * tl.expand_dims(_widened(scales, BF16), -1)
    return result


@triton.jit
def scaled_twice(
    pairs: tl.tensor, first: tl.tensor, second: tl.tensor, BF16: tl.constexpr, PACKED: tl.constexpr
) -> tl.tensor:
    """`(pairs * first) * second`, shaped as by `scaled`, for scales whose product may overflow."""
    if PACKED:
        product = tl.inline_asm_elementwise(
            _SCALE_BF16 if BF16 else _SCALE_FP16, "=r,r,h", [pairs, first], tl.int32, True, 1
        )
        result = scaled(product, second, BF16, PACKED)
    else:
        result = scaled(pairs, first, BF16, PACKED) * tl.expand_dims(_widened(second, BF16), -1)
    return result


@triton.jit
def scaled_difference(
    pairs: tl.tensor,
    offsets: tl.tensor,
    scales: tl.tensor,
    BF16: tl.constexpr,
    PACKED: tl.constexpr,
) -> tl.tensor:
    """`(pairs - offsets) * scales`, shaped as by `scaled`. The offsets are pairs too."""
    if PACKED:
        difference = tl.inline_asm_elementwise(
            _SUBTRACT_BF16 if BF16 else _SUBTRACT_FP16,
            "=r,r,r",
            [pairs, offsets],
            tl.int32,
            True,
            1,
        )
        result = scaled(difference, scales, BF16, PACKED)
    else:
        difference = _widened(halves(pairs), BF16) - _widened(halves(offsets), BF16)
        result = difference * tl.expand_dims(_widened(scales, BF16), -1)
    return result
