"""Triton kernels that work on each row alone: norms and gated activations."""

# mypy: disable-error-code="untyped-decorator"

import triton
import triton.language as tl


@triton.jit
def rms_norm(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """RMSNorm of `x` into `out`. One program for each row."""
    columns = tl.arange(0, BLOCK)
    at, mask = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    values = tl.load(x + at, mask, 0.0).to(tl.float32)
    gains = tl.load(weight + columns, mask, 0.0)
    tl.store(out + at, values * tl.rsqrt(tl.sum(values * values) / WIDTH + eps) * gains, mask)


@triton.jit
def norm_heads(
    qkv: tl.tensor,
    weight: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """RMSNorm of each of a row's first HEADS heads, in place. One program for a run of heads."""
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    columns, mask = heads * DIM + dims, (heads < HEADS) & (dims < DIM)
    row = qkv + tl.program_id(0).to(tl.int64) * WIDTH
    values = tl.load(row + columns, mask, 0.0).to(tl.float32)
    factors = tl.rsqrt(tl.sum(values * values, 1) / DIM + eps)
    tl.store(row + columns, values * factors[:, None] * tl.load(weight + columns, mask, 0.0), mask)


@triton.jit
def gelu(x: tl.tensor) -> tl.tensor:
    """GELU's approximation by tanh, written with (1 + tanh(y)) / 2 = sigmoid(2y)."""
    # The first constant is 2 * sqrt(2 / pi).
    return x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))


@triton.jit
def gated_activation(
    gate_up: tl.tensor,
    out: tl.tensor,
    GELU: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """silu(gate) * up, or the same with GELU. One program for a run of one row's columns."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gates, mask = gate_up + row * 2 * WIDTH + columns, columns < WIDTH
    gate = tl.load(gates, mask, 0.0).to(tl.float32)
    up = tl.load(gates + WIDTH, mask, 0.0).to(tl.float32)
    activated = gelu(gate) if GELU else gate * tl.sigmoid(gate)
    tl.store(out + row * WIDTH + columns, activated * up, mask)


@triton.jit
def sigmoid_mul(
    x: tl.tensor,
    gates: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    GATES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """x * sigmoid(gates), where a row has WIDTH gates or one. One program for a run of columns."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, mask = row * WIDTH + columns, columns < WIDTH
    gate = tl.load(gates + row) if GATES == 1 else tl.load(gates + at, mask, 0.0)
    values = tl.load(x + at, mask, 0.0).to(tl.float32)
    tl.store(out + at, values * tl.sigmoid(gate.to(tl.float32)), mask)
