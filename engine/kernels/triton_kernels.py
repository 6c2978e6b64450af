"""Triton kernels for the KV store and for paged attention. `triton_attention.py` launches them.

Loaded values become float32 before any arithmetic, since Triton's interpreter, where the tests run
without a GPU, gets bf16 arithmetic wrong. Dot products take their operands as DOT.
"""

# mypy: disable-error-code="untyped-decorator"

import triton
import triton.language as tl


@triton.jit
def load_rotated(
    heads: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    rows: tl.tensor,
    dims: tl.tensor,
    mask: tl.tensor,
    DIM: tl.constexpr,
) -> tl.tensor:
    """The heads that start at the pointers `heads`, after RoPE."""
    half = DIM // 2
    x = tl.load(heads + dims, mask, 0.0).to(tl.float32)
    partner = tl.load(heads + (dims + half) % DIM, mask, 0.0).to(tl.float32)
    angle = rows * half + dims % half
    turned = tl.where(dims < half, -partner, partner)
    return x * tl.load(cos + angle, mask, 0.0) + turned * tl.load(sin + angle, mask, 0.0)


@triton.jit(do_not_specialize=["layer"])
def store_kv(
    qkv: tl.tensor,
    pool: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    slots: tl.tensor,
    layer: int,
    LARGEST: tl.constexpr,
    LAYERS: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """One program for each row and KV head. A row's slot is page * PAGE + token."""
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    dims = tl.arange(0, BLOCK_DIM)
    mask = dims < DIM
    key_head = qkv + (row * (HEADS + 2 * KV_HEADS) + HEADS + head) * DIM
    key = load_rotated(key_head, cos, sin, row, dims, mask, DIM)
    value = tl.load(key_head + KV_HEADS * DIM + dims, mask, 0.0).to(tl.float32)
    slot = tl.load(slots + row)
    block = pool + ((slot // PAGE * KV_HEADS + head) * LAYERS + layer) * (2 * PAGE * DIM)
    tl.store(block + dims * PAGE + slot % PAGE, tl.clamp(key, -LARGEST, LARGEST), mask)
    tl.store(block + (PAGE + slot % PAGE) * DIM + dims, tl.clamp(value, -LARGEST, LARGEST), mask)


# Triton would compile again, while serving, whenever one of these became a multiple of 16.
@triton.jit(do_not_specialize=["max_pages", "layer", "window"])
def attend(
    qkv: tl.tensor,
    pool: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    query_starts: tl.tensor,
    lengths: tl.tensor,
    page_tables: tl.tensor,
    out: tl.tensor,
    log_totals: tl.tensor,
    max_pages: int,
    layer: int,
    window: int,
    scale: float,
    DOT: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    LAYERS: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """One program for a block of queries of one sequence and KV head, and one split of its keys.

    A query is a row and a head of the group, so the whole group shares each load of KV.
    `out` is [row][head][split][dim]. With several splits, `merge_splits` finishes the work.
    """
    block, split = tl.program_id(0) // SPLITS, tl.program_id(0) % SPLITS
    kv_head, sequence = tl.program_id(1), tl.program_id(2)
    group = HEADS // KV_HEADS
    first_row = tl.load(query_starts + sequence)
    num_rows = tl.load(query_starts + sequence + 1) - first_row
    if block * BLOCK_QUERIES >= num_rows * group:
        return
    length = tl.load(lengths + sequence)
    first_position = length - num_rows

    queries = block * BLOCK_QUERIES + tl.arange(0, BLOCK_QUERIES)
    rows = (first_row + queries // group).to(tl.int64)
    heads = kv_head * group + queries % group
    positions = first_position + queries // group
    dims = tl.arange(0, BLOCK_DIM)
    real = queries < num_rows * group
    mask = real[:, None] & (dims < DIM)[None, :]
    query_heads = qkv + (rows * (HEADS + 2 * KV_HEADS) + heads) * DIM
    q = load_rotated(query_heads[:, None], cos, sin, rows[:, None], dims[None, :], mask, DIM)
    q = q.to(DOT)

    first_seen = tl.maximum(first_position + block * BLOCK_QUERIES // group + 1 - window, 0)
    oldest = first_seen // BLOCK_KEYS * BLOCK_KEYS
    end = tl.minimum(first_position + ((block + 1) * BLOCK_QUERIES - 1) // group + 1, length)
    share = tl.cdiv(end - oldest, SPLITS * BLOCK_KEYS) * BLOCK_KEYS
    start = oldest + split * share
    stop = tl.minimum(start + share, end)

    top = tl.full([BLOCK_QUERIES], -1e30, tl.float32)  # Finite, so that top - top is never NaN.
    total = tl.zeros([BLOCK_QUERIES], tl.float32)
    sums = tl.zeros([BLOCK_QUERIES, BLOCK_DIM], tl.float32)
    for first_key in range(start, stop, BLOCK_KEYS):
        tokens = first_key + tl.arange(0, BLOCK_KEYS)
        written = (tokens >= first_seen) & (tokens < stop)
        pages = tl.load(page_tables + sequence * max_pages + tokens // PAGE, written, 0)
        blocks = ((pages.to(tl.int64) * KV_HEADS + kv_head) * LAYERS + layer) * (2 * PAGE * DIM)
        key_at = (blocks + tokens % PAGE)[None, :] + dims[:, None] * PAGE
        value_at = (blocks + (PAGE + tokens % PAGE) * DIM)[:, None] + dims[None, :]
        k = tl.load(pool + key_at, written[None, :] & (dims < DIM)[:, None], 0.0).to(DOT)
        v = tl.load(pool + value_at, written[:, None] & (dims < DIM)[None, :], 0.0).to(DOT)
        age = positions[:, None] - tokens[None, :]
        visible = (age >= 0) & (age < window) & written[None, :]
        scores = tl.where(visible, tl.dot(q, k, input_precision="ieee") * scale, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        total = total * shrink + tl.sum(weights, 1)
        sums = sums * shrink[:, None] + tl.dot(weights.to(DOT), v, input_precision="ieee")
        top = new_top

    total = tl.maximum(total, 1e-30)  # A split may have no key.
    at = (rows * HEADS + heads) * SPLITS + split
    tl.store(out + at[:, None] * DIM + dims[None, :], sums / total[:, None], mask)
    if SPLITS > 1:
        tl.store(log_totals + at, top + tl.log2(total), real)


@triton.jit
def merge_splits(
    parts: tl.tensor,
    log_totals: tl.tensor,
    out: tl.tensor,
    SPLITS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """One program for each row and head: weighs each split by its share of the softmax."""
    query = tl.program_id(0).to(tl.int64)
    splits, dims = query * SPLITS + tl.arange(0, SPLITS), tl.arange(0, BLOCK_DIM)
    logs = tl.load(log_totals + splits)
    weights = tl.exp2(logs - tl.max(logs, 0))
    values = tl.load(parts + splits[:, None] * DIM + dims[None, :], (dims < DIM)[None, :], 0.0)
    merged = tl.sum(values * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(out + query * DIM + dims, merged, dims < DIM)
