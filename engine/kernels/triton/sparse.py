"""Triton kernels for sparse attention. `SparseKernels` in `../base.py` says what they compute."""

# mypy: disable-error-code="untyped-decorator"

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.engine.kernels.base import AttentionInputs, LatentPages
from kvrelay.engine.kernels.reference.sparse import TorchSparseKernels
from kvrelay.engine.kernels.triton.attention_kernels import load_rotated
from kvrelay.engine.kernels.triton.latent import attend_pages
from kvrelay.engine.kernels.triton.launching import dot_precision, dot_size

BLOCK_KEYS, BLOCK_HEADS, BLOCK_ITEMS = 32, 16, 1024


@triton.jit(do_not_specialize=["max_summary_pages", "layer"])
def page_score_bounds(
    qkv: tl.tensor,
    pool: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    lengths: tl.tensor,
    page_tables: tl.tensor,
    out: tl.tensor,
    max_summary_pages: int,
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
    pages. A page's *summary* is the minimum and the maximum of its keys in each dimension. A
    *summary page* of `pool` holds the summaries of PAGE pages, with minima as K and maxima as V.
    `page_tables` lists each row's summary pages, and `lengths` counts the pages to score.
    """
    row = tl.program_id(1).to(tl.int64)
    pages = tl.program_id(0) * BLOCK_KEYS + tl.arange(0, BLOCK_KEYS)
    is_scored = pages < tl.load(lengths + row)
    heads, dims = tl.arange(0, BLOCK_HEADS)[:, None], tl.arange(0, BLOCK_DIM)
    query_mask = (heads < HEADS) & (dims < DIM)[None, :]
    # A row of `qkv` has HEADS queries, and then room for one key and one value.
    q = load_rotated(
        qkv + (row * (HEADS + 2) + heads) * DIM, cos, sin, row, dims[None, :], query_mask, DIM
    )
    # The summary of page p is at place p % PAGE of the row's summary page p // PAGE.
    page_table = page_tables + row * max_summary_pages
    summary_pages = tl.load(page_table + pages // PAGE, is_scored, 0).to(tl.int64)
    # Each layer of a summary page has the minima and then the maxima, both as [DIM][PAGE].
    page_at = (summary_pages * LAYERS + layer) * (2 * PAGE * DIM) + pages % PAGE
    at = page_at[None, :] + dims[:, None] * PAGE
    mask = is_scored[None, :] & (dims < DIM)[:, None]
    low = tl.load(pool + at, mask, 0.0).to(tl.float32)
    high = tl.load(pool + at + PAGE * DIM, mask, 0.0).to(tl.float32)
    best = tl.dot(tl.maximum(q, 0.0), high, input_precision=PRECISION)
    best += tl.dot(tl.minimum(q, 0.0), low, input_precision=PRECISION)
    to = out + (row * HEADS + heads) * (max_summary_pages * PAGE) + pages[None, :]
    tl.store(to, best * scale, (heads < HEADS) & is_scored[None, :])


@triton.jit(do_not_specialize=["max_tokens"], do_not_specialize_on_alignment=["flat_pool"])
def score_tokens(
    queries: tl.tensor,
    weights: tl.tensor,
    flat_pool: tl.tensor,
    key_offsets: tl.tensor,
    row_sequences: tl.tensor,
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
    offsets = tl.load(
        key_offsets + tl.load(row_sequences + row) * max_tokens + tokens, tokens < length, 0
    )
    key_mask = (tokens < length)[None, :] & (dims < DIM)[:, None]
    k = tl.load(flat_pool + offsets[None, :] + dims[:, None], key_mask, 0.0).to(tl.float32)
    query_mask = (heads < HEADS)[:, None] & (dims < DIM)[None, :]
    q = tl.load(queries + (row * HEADS + heads)[:, None] * DIM + dims[None, :], query_mask, 0.0)
    w = tl.load(weights + row * HEADS + heads, heads < HEADS, 0.0)
    products = tl.dot(q, k, input_precision=PRECISION)
    # A ReLU that keeps NaN, which a key that overflowed its dtype can cause. `tl.maximum` could
    # turn the NaN into 0.
    products = tl.where(products < 0, 0.0, products)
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


@triton.jit(do_not_specialize=["num_keys"], do_not_specialize_on_alignment=["flat_pool"])
def attend_tokens(
    queries: tl.tensor,
    flat_pool: tl.tensor,
    key_offsets: tl.tensor,
    out: tl.tensor,
    num_keys: int,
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
    max_score = tl.full([BLOCK_HEADS], -1e30, tl.float32)
    total = tl.zeros([BLOCK_HEADS], tl.float32)
    sums = tl.zeros([BLOCK_HEADS, BLOCK_WIDTH], tl.float32)
    for first in range(0, num_keys, BLOCK_KEYS):
        tokens = first + tl.arange(0, BLOCK_KEYS)
        offsets = tl.load(key_offsets + row * num_keys + tokens, tokens < num_keys, -1)
        at, key_mask = flat_pool + offsets[:, None], (offsets >= 0)[:, None]
        values = tl.load(at + front, key_mask & (front < WIDTH), 0.0).to(tl.float32)
        others = tl.load(at + rest, key_mask & (rest < DIM), 0.0).to(tl.float32)
        scores = tl.dot(q_front, tl.trans(values), input_precision=PRECISION)
        scores += tl.dot(q_rest, tl.trans(others), input_precision=PRECISION)
        scores = tl.where((offsets >= 0)[None, :], scores, -float("inf"))
        new_max_score = tl.maximum(max_score, tl.max(scores, 1))
        weights, shrink = tl.exp(scores - new_max_score[:, None]), tl.exp(max_score - new_max_score)
        total = total * shrink + tl.sum(weights, 1)
        sums = sums * shrink[:, None] + tl.dot(weights, values, input_precision=PRECISION)
        max_score = new_max_score
    to = out + (row * HEADS + heads) * WIDTH + front
    tl.store(to, sums / total[:, None], (heads < HEADS) & (front < WIDTH))


class TritonSparseKernels(TorchSparseKernels):
    """The `SparseKernels` for CUDA.

    It inherits `top_k_indices` and `swap_in` from torch, but `swap_in` copies with `copy_units`.
    """

    def page_score_bounds(self, summaries: AttentionInputs, layer: int, qkv: Tensor) -> Tensor:
        group, (rows, max_summary_pages) = summaries.group, summaries.page_tables.shape
        out = summaries.cos.new_empty(
            rows, summaries.num_heads, max_summary_pages * group.page_size
        )
        page_score_bounds[triton.cdiv(out.shape[2], BLOCK_KEYS), rows](
            *(
                qkv,
                summaries.pool,
                summaries.cos,
                summaries.sin,
                summaries.lengths,
                summaries.page_tables,
                out,
            ),
            *(max_summary_pages, layer, 1 / math.sqrt(group.head_dim)),
            *(group.num_layers, summaries.num_heads, group.head_dim, group.page_size),
            *(
                dot_size(summaries.num_heads),
                dot_size(group.head_dim),
                BLOCK_KEYS,
                dot_precision(summaries.pool.dtype),
            ),
        )
        return out

    def score_tokens(
        self,
        queries: Tensor,
        weights: Tensor,
        flat_pool: Tensor,
        key_offsets: Tensor,
        row_sequences: Tensor,
        lengths: Tensor,
    ) -> Tensor:
        (rows, heads, dim), max_tokens = queries.shape, key_offsets.shape[1]
        out = queries.new_empty(rows, max_tokens)
        score_tokens[rows, triton.cdiv(max_tokens, BLOCK_KEYS)](
            *(
                queries.contiguous(),
                weights.contiguous(),
                flat_pool,
                key_offsets,
                row_sequences,
                lengths,
                out,
            ),
            *(
                max_tokens,
                heads,
                dim,
                dot_size(heads),
                dot_size(dim),
                BLOCK_KEYS,
                dot_precision(flat_pool.dtype),
            ),
        )
        return out

    def copy_units(
        self, host: Tensor, device: Tensor, sources: Tensor, destinations: Tensor, width: int
    ) -> None:
        grid = sources.numel(), triton.cdiv(width, BLOCK_ITEMS)
        copy_units[grid](host, device, sources, destinations, width, BLOCK_ITEMS)

    def attend_pages(self, queries: Tensor, pages: LatentPages, width: int) -> Tensor:
        return attend_pages(queries, pages, width)

    def attend_tokens(
        self, queries: Tensor, flat_pool: Tensor, key_offsets: Tensor, width: int
    ) -> Tensor:
        rows, heads, dim = queries.shape
        out = queries.new_empty(rows, heads, width)
        attend_tokens[rows, triton.cdiv(heads, BLOCK_HEADS)](
            *(
                queries.contiguous(),
                flat_pool,
                key_offsets,
                out,
                key_offsets.shape[1],
                heads,
                dim,
                width,
            ),
            *(
                BLOCK_HEADS,
                dot_size(width),
                dot_size(dim - width),
                # A whole block of float32 latents would not fit an AMD GPU's shared memory.
                BLOCK_KEYS // 2 if torch.version.hip else BLOCK_KEYS,
                dot_precision(flat_pool.dtype),
            ),
        )
        return out
