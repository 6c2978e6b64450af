"""Latent attention to all earlier tokens, as in DeepSeek-V3, directly on the pages.

A *row* is one token that the step computes. A page holds, for each layer, its tokens' keys as
[token][DIM]. All heads share a key, and a value is the first WIDTH items of its key.
"""

# mypy: disable-error-code="untyped-decorator"

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.engine.kernels.base import LatentPages
from kvrelay.engine.kernels.triton import attention
from kvrelay.engine.kernels.triton.attention_kernels import LOG2_E, merge_splits
from kvrelay.engine.kernels.triton.launching import dot_dtype, dot_size, kernel_operand

_BLOCK_HEADS = 16
# A step with more rows than this does not split a row's keys among programs. Its rows already fill
# the GPU, and the splits' partial results would take much memory.
_MOST_SPLIT_ROWS = 512


@triton.jit(
    do_not_specialize=["max_pages", "least_split_keys"],
    do_not_specialize_on_alignment=["row_sequences", "lengths"],
)
def attend_latent(
    queries: tl.tensor,
    flat_pool: tl.tensor,
    page_tables: tl.tensor,
    row_sequences: tl.tensor,
    lengths: tl.tensor,
    out: tl.tensor,
    partial_outs: tl.tensor,
    partial_logs: tl.tensor,
    arrivals: tl.tensor,
    max_pages: int,
    least_split_keys: int,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
    PAGE_ITEMS: tl.constexpr,
    DOT: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    BLOCK_REST: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    """One program for a row's block of heads, and for a split of its keys as in `attend_decode`."""
    head_blocks: tl.constexpr = (HEADS + BLOCK_HEADS - 1) // BLOCK_HEADS
    row = (tl.program_id(0) // head_blocks).to(tl.int64)
    first_head = tl.program_id(0) % head_blocks * BLOCK_HEADS
    split, max_splits = tl.program_id(1), tl.num_programs(1)
    length = tl.load(lengths + row).to(tl.int32)
    split_keys = tl.maximum(tl.cdiv(length, max_splits), least_split_keys)
    num_splits = tl.cdiv(length, split_keys)
    if split >= num_splits:
        return

    heads = first_head + tl.arange(0, BLOCK_HEADS)
    query, is_head = (row * HEADS + heads)[:, None], (heads < HEADS)[:, None]
    front, rest = tl.arange(0, BLOCK_WIDTH)[None, :], WIDTH + tl.arange(0, BLOCK_REST)[None, :]
    q_front = tl.load(queries + query * DIM + front, is_head & (front < WIDTH), 0.0).to(DOT)
    q_rest = tl.load(queries + query * DIM + rest, is_head & (rest < DIM), 0.0).to(DOT)
    page_table = page_tables + tl.load(row_sequences + row) * max_pages
    top = tl.full([BLOCK_HEADS], -1e30, tl.float32)
    total = tl.zeros([BLOCK_HEADS], tl.float32)
    sums = tl.zeros([BLOCK_HEADS, BLOCK_WIDTH], tl.float32)
    stop = tl.minimum((split + 1) * split_keys, length)
    for first in range(split * split_keys, stop, BLOCK_KEYS):
        tokens = first + tl.arange(0, BLOCK_KEYS)
        pages = tl.load(page_table + tokens // PAGE, tokens < stop, 0).to(tl.int64)
        at = (flat_pool + pages * PAGE_ITEMS + tokens % PAGE * DIM)[:, None]
        values = tl.load(at + front, (tokens < stop)[:, None] & (front < WIDTH), 0.0).to(DOT)
        others = tl.load(at + rest, (tokens < stop)[:, None] & (rest < DIM), 0.0).to(DOT)
        scores = tl.dot(q_front, values.T, input_precision="ieee")
        scores = tl.dot(q_rest, others.T, scores, input_precision="ieee")
        scores = tl.where((tokens < stop)[None, :], scores * LOG2_E, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        total = total * shrink + tl.sum(weights, 1)
        sums = tl.dot(weights.to(DOT), values, sums * shrink[:, None], input_precision="ieee")
        top = new_top
    sums /= total[:, None]
    if num_splits == 1:
        tl.store(out + query * WIDTH + front, sums, is_head & (front < WIDTH))
        return

    partial_at = query * max_splits + split
    tl.store(partial_outs + partial_at * WIDTH + front, sums, is_head & (front < WIDTH))
    tl.store(partial_logs + partial_at, (top + tl.log2(total))[:, None], is_head)
    tl.debug_barrier()  # All threads must have stored before one of them counts the arrival.
    if tl.atomic_add(arrivals + tl.program_id(0), 1, sem="acq_rel") == num_splits - 1:
        merge_splits(
            partial_outs, partial_logs, out, row * HEADS + first_head, num_splits, max_splits,
            tl.minimum(HEADS - first_head, BLOCK_HEADS), WIDTH, BLOCK_HEADS, 1, BLOCK_WIDTH,
        )  # fmt: skip


def attend_pages(queries: Tensor, pages: LatentPages, width: int) -> Tensor:
    """`SparseKernels.attend_pages`. No shape depends on a length, so a CUDA graph can hold it."""
    (num_rows, heads, dim), group, pool = queries.shape, pages.group, pages.flat_pool
    head_blocks, gpu = triton.cdiv(heads, _BLOCK_HEADS), attention.describe_gpu(pool.device)
    splits, least_split_keys = attention.decode_splits(num_rows, head_blocks, gpu)
    if num_rows > _MOST_SPLIT_ROWS:
        splits = 1
    out = queries.new_empty(num_rows, heads, width)
    partial_logs = out.new_empty(num_rows, heads, splits)
    partial_outs = out.new_empty(*partial_logs.shape, width) if splits > 1 else out
    arrivals = pages.tables.new_zeros(num_rows, head_blocks)
    is_large = pool.dtype == torch.float32 or bool(torch.version.hip)
    attend_latent[num_rows * head_blocks, splits](
        *(kernel_operand(queries, torch.float32), pool, pages.tables, pages.row_sequences),
        *(pages.lengths, out, partial_outs, partial_logs, arrivals),
        *(pages.tables.shape[1], least_split_keys, heads, dim, width, group.page_size),
        *(group.num_layers * group.block_items, dot_dtype(pool.dtype), _BLOCK_HEADS),
        *(dot_size(width), dot_size(dim - width), 16 if is_large else 32),
        num_warps=8,
        num_stages=1 if is_large else 2,
    )
    return out
