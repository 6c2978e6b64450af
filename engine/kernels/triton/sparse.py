"""Triton kernels for sparse attention. `SparseKernels` in `../base.py` says what they compute."""

# mypy: disable-error-code="untyped-decorator"

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.engine.kernels.base import AttentionInputs
from kvrelay.engine.kernels.reference.sparse import TorchSparseKernels
from kvrelay.engine.kernels.triton.attention_kernels import load_rotated

BLOCK_KEYS, BLOCK_HEADS, BLOCK_ITEMS = 32, 16, 1024


def _dot_size(size: int) -> int:
    """Round up to a block size that `tl.dot` accepts: a power of two, and at least 16."""
    return max(int(triton.next_power_of_2(size)), 16)


def _precision(memory: Tensor) -> str:
    """Choose `tl.dot`'s precision. The faster tf32 holds all the bits of a 16-bit key."""
    return "ieee" if memory.dtype is torch.float32 else "tf32"


@triton.jit(do_not_specialize=["max_pages", "layer"])
def bound_pages(
    qkv: tl.tensor,
    pool: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    lengths: tl.tensor,
    page_tables: tl.tensor,
    out: tl.tensor,
    max_pages: int,
    layer: int,
    scale: float,
    LAYERS: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Writes the most that any key of each page could score, into `out` as [row][head][page].

    Quest, HiSparse's page selector, ranks pages by these bounds. One program for a run of one row's
    pages.
    """
    row = tl.program_id(1).to(tl.int64)
    pages = tl.program_id(0) * BLOCK_KEYS + tl.arange(0, BLOCK_KEYS)
    scored = pages < tl.load(lengths + row)
    heads, dims = tl.arange(0, BLOCK_HEADS)[:, None], tl.arange(0, BLOCK_DIM)
    real = (heads < HEADS) & (dims < DIM)[None, :]
    q = load_rotated(
        qkv + (row * (HEADS + 2) + heads) * DIM, cos, sin, row, dims[None, :], real, DIM
    )
    blocks = tl.load(page_tables + row * max_pages + pages // PAGE, scored, 0).to(tl.int64)
    page_at = (blocks * LAYERS + layer) * (2 * PAGE * DIM) + pages % PAGE
    at = page_at[None, :] + dims[:, None] * PAGE
    mask = scored[None, :] & (dims < DIM)[:, None]
    low = tl.load(pool + at, mask, 0.0).to(tl.float32)
    high = tl.load(pool + at + PAGE * DIM, mask, 0.0).to(tl.float32)
    best = tl.dot(tl.maximum(q, 0.0), high, input_precision=PRECISION)
    best += tl.dot(tl.minimum(q, 0.0), low, input_precision=PRECISION)
    to = out + (row * HEADS + heads) * (max_pages * PAGE) + pages[None, :]
    tl.store(to, best * scale, (heads < HEADS) & scored[None, :])


@triton.jit(do_not_specialize=["max_tokens"], do_not_specialize_on_alignment=["memory"])
def score_tokens(
    queries: tl.tensor,
    weights: tl.tensor,
    memory: tl.tensor,
    keys: tl.tensor,
    owners: tl.tensor,
    lengths: tl.tensor,
    out: tl.tensor,
    max_tokens: int,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Scores tokens for DeepSeek's indexer. One program for one row and a block of its tokens."""
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_KEYS
    length = tl.load(lengths + row)
    if first >= length:
        return
    tokens = first + tl.arange(0, BLOCK_KEYS)
    heads, dims = tl.arange(0, BLOCK_HEADS), tl.arange(0, BLOCK_DIM)
    offsets = tl.load(keys + tl.load(owners + row) * max_tokens + tokens, tokens < length, 0)
    known = (tokens < length)[None, :] & (dims < DIM)[:, None]
    k = tl.load(memory + offsets[None, :] + dims[:, None], known, 0.0).to(tl.float32)
    real = (heads < HEADS)[:, None] & (dims < DIM)[None, :]
    q = tl.load(queries + (row * HEADS + heads)[:, None] * DIM + dims[None, :], real, 0.0)
    w = tl.load(weights + row * HEADS + heads, heads < HEADS, 0.0)
    products = tl.dot(q, k, input_precision=PRECISION)
    products = tl.where(products < 0, 0.0, products)  # `maximum` would hide an overflowed key.
    tl.store(out + row * max_tokens + tokens, tl.sum(products * w[:, None], 0), tokens < length)


@triton.jit(do_not_specialize_on_alignment=["host", "device"])
def copy_units(
    host: tl.tensor,
    device: tl.tensor,
    sources: tl.tensor,
    destinations: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_ITEMS: tl.constexpr,
) -> None:
    """Copies *units* of KV, each a page or a token, from pinned host memory to the device.

    One program for a part of one unit. A negative source is skipped.
    """
    source = tl.load(sources + tl.program_id(0))
    if source >= 0:
        items = tl.program_id(1) * BLOCK_ITEMS + tl.arange(0, BLOCK_ITEMS)
        to = device + tl.load(destinations + tl.program_id(0)) + items
        tl.store(to, tl.load(host + source + items, items < WIDTH), items < WIDTH)


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["memory"])
def attend_tokens(
    queries: tl.tensor,
    memory: tl.tensor,
    keys: tl.tensor,
    out: tl.tensor,
    count: int,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    BLOCK_REST: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Attention to chosen tokens. One program for one row and a block of its heads.

    A value is the first WIDTH items of its key, so one load serves as both.
    """
    row = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    front, rest = tl.arange(0, BLOCK_WIDTH)[None, :], WIDTH + tl.arange(0, BLOCK_REST)[None, :]
    own = queries + (row * HEADS + heads) * DIM
    q_front = tl.load(own + front, (heads < HEADS) & (front < WIDTH), 0.0)
    q_rest = tl.load(own + rest, (heads < HEADS) & (rest < DIM), 0.0)
    top = tl.full([BLOCK_HEADS], -1e30, tl.float32)
    total = tl.zeros([BLOCK_HEADS], tl.float32)
    sums = tl.zeros([BLOCK_HEADS, BLOCK_WIDTH], tl.float32)
    for first in range(0, count, BLOCK_KEYS):
        tokens = first + tl.arange(0, BLOCK_KEYS)
        offsets = tl.load(keys + row * count + tokens, tokens < count, -1)
        at, known = memory + offsets[:, None], (offsets >= 0)[:, None]
        values = tl.load(at + front, known & (front < WIDTH), 0.0).to(tl.float32)
        others = tl.load(at + rest, known & (rest < DIM), 0.0).to(tl.float32)
        scores = tl.dot(q_front, tl.trans(values), input_precision=PRECISION)
        scores += tl.dot(q_rest, tl.trans(others), input_precision=PRECISION)
        scores = tl.where((offsets >= 0)[None, :], scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, shrink = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        total = total * shrink + tl.sum(weights, 1)
        sums = sums * shrink[:, None] + tl.dot(weights, values, input_precision=PRECISION)
        top = new_top
    to = out + (row * HEADS + heads) * WIDTH + front
    tl.store(to, sums / total[:, None], (heads < HEADS) & (front < WIDTH))


class TritonSparseKernels(TorchSparseKernels):
    """The `SparseKernels` for CUDA. `top`, and the bookkeeping of `swap_in`, stay in torch."""

    def bound_pages(self, bounds: AttentionInputs, layer: int, qkv: Tensor) -> Tensor:
        group, (rows, max_pages) = bounds.group, bounds.page_tables.shape
        out = bounds.cos.new_empty(rows, bounds.num_heads, max_pages * group.page_size)
        bound_pages[triton.cdiv(out.shape[2], BLOCK_KEYS), rows](
            *(qkv, bounds.pool, bounds.cos, bounds.sin, bounds.lengths, bounds.page_tables, out),
            *(max_pages, layer, 1 / math.sqrt(group.head_dim)),
            *(group.num_layers, bounds.num_heads, group.head_dim, group.page_size),
            *(
                _dot_size(bounds.num_heads),
                _dot_size(group.head_dim),
                BLOCK_KEYS,
                _precision(bounds.pool),
            ),
        )
        return out

    def score_tokens(
        self,
        queries: Tensor,
        weights: Tensor,
        memory: Tensor,
        keys: Tensor,
        owners: Tensor,
        lengths: Tensor,
    ) -> Tensor:
        (rows, heads, dim), max_tokens = queries.shape, keys.shape[1]
        out = queries.new_empty(rows, max_tokens)
        score_tokens[rows, triton.cdiv(max_tokens, BLOCK_KEYS)](
            *(queries.contiguous(), weights.contiguous(), memory, keys, owners, lengths, out),
            *(
                max_tokens,
                heads,
                dim,
                _dot_size(heads),
                _dot_size(dim),
                BLOCK_KEYS,
                _precision(memory),
            ),
        )
        return out

    def copy_units(
        self, host: Tensor, device: Tensor, sources: Tensor, destinations: Tensor, width: int
    ) -> None:
        grid = sources.numel(), triton.cdiv(width, BLOCK_ITEMS)
        copy_units[grid](host, device, sources, destinations, width, BLOCK_ITEMS)

    def attend_tokens(self, queries: Tensor, memory: Tensor, keys: Tensor, width: int) -> Tensor:
        rows, heads, dim = queries.shape
        out = queries.new_empty(rows, heads, width)
        attend_tokens[rows, triton.cdiv(heads, BLOCK_HEADS)](
            *(queries.contiguous(), memory, keys, out, keys.shape[1], heads, dim, width),
            *(
                BLOCK_HEADS,
                _dot_size(width),
                _dot_size(dim - width),
                BLOCK_KEYS,
                _precision(memory),
            ),
        )
        return out
