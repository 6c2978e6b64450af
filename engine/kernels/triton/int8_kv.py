"""Triton helpers for the int8 KV format, which `reference/int8_kv.py` defines."""

# mypy: disable-error-code="untyped-decorator"

import triton
import triton.language as tl

from kvrelay.engine.kernels.reference.int8_kv import LARGEST_CODE, LEAST_SCALE

_LARGEST_CODE, _LEAST_SCALE = tl.constexpr(float(LARGEST_CODE)), tl.constexpr(LEAST_SCALE)
_ROUND = tl.constexpr(1.5 * 2**23)  # Adding and subtracting it rounds to the nearest, ties to even.
_MAX_HEAD_BITS = tl.constexpr(12)  # No head has more than 2**12 items.


@triton.jit
def hadamard(heads: tl.tensor, dims: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """The Walsh-Hadamard transform of float32 [head][dim]. `dims` is [1][dim], counting from 0."""
    for bit in tl.static_range(_MAX_HEAD_BITS):
        if DIM % (2 << bit) == 0:
            partner = tl.gather(heads, tl.broadcast_to(dims ^ (1 << bit), heads.shape), 1)
            heads = partner + tl.where((dims & (1 << bit)) == 0, heads, -heads)
    return heads


@triton.jit
def quantize(vectors: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The codes and the [vector][1] scales of finite float32 [vector][dim]."""
    largest = tl.max(tl.abs(vectors), 1, keep_dims=True)
    scales = tl.maximum(tl.div_rn(largest, _LARGEST_CODE), _LEAST_SCALE)
    return (tl.div_rn(vectors, scales) + _ROUND - _ROUND).to(tl.int8), scales


@triton.jit
def key_scales(blocks: tl.tensor, DIM: tl.constexpr, PAGE: tl.constexpr) -> tl.tensor:
    """Points to the keys' scales in each of `blocks`. The values' scales start PAGE later."""
    return (blocks + 2 * PAGE * DIM).to(tl.pointer_type(tl.float32))
