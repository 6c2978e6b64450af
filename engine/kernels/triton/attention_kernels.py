"""Triton kernels for the KV store and for paged attention. `attention.py` launches them.

A *block* of the pool is one page, KV head and layer: K as [dim][token], then V as [token][dim].
An int8 block ends in its scales. A block takes BLOCK_ITEMS items of the pool's dtype.

A *row* is one token that the step computes, and a *query* is one row and one query head. The
queries that share a KV head are numbered row by row, so that one program serves all of them from a
single load of K and V.
"""

# mypy: disable-error-code="untyped-decorator"

import triton
import triton.language as tl

from kvrelay.engine.kernels.triton.int8_kv import hadamard, key_scales, quantize

# The items of K or V in one load, which is 16 bytes of 16-bit KV.
# Triton 3.6 fails on loads of 16 fp8 items.
_ITEMS_AT_ONCE = tl.constexpr(8)
LOG2_E = tl.constexpr(1.4426950408889634)  # Scores are multiplied by it, for exp2.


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
    """Load the heads that start at the pointers `heads`, and apply RoPE to them."""
    half: tl.constexpr = DIM // 2
    x = tl.load(heads + dims, mask, 0.0).to(tl.float32)
    partner = tl.load(heads + (dims + half) % DIM, mask, 0.0).to(tl.float32)
    angle = rows * half + dims % half
    turned = tl.where(dims < half, -partner, partner)
    return x * tl.load(cos + angle, mask, 0.0) + turned * tl.load(sin + angle, mask, 0.0)


@triton.jit
def match_stored_keys(
    q: tl.tensor, pool: tl.tensor, dims: tl.tensor, DIM: tl.constexpr
) -> tl.tensor:
    """Transform queries as an int8 pool's keys were, so that the scores stay the same."""
    if pool.dtype.element_ty == tl.int8:
        q = hadamard(q / (DIM & -DIM), dims, DIM)
    return q


@triton.jit(do_not_specialize=["max_pages"])
def locate_rows(
    query_starts: tl.tensor,
    lengths: tl.tensor,
    page_tables: tl.tensor,
    locations: tl.tensor,
    max_pages: int,
    PAGE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    """Sets each row's location in the pool, page * PAGE + token. One program for each sequence."""
    sequence = tl.program_id(0)
    first_row, stop_row = tl.load(query_starts + sequence), tl.load(query_starts + sequence + 1)
    length = tl.load(lengths + sequence)
    for block_start in range(first_row, stop_row, BLOCK_ROWS):
        rows = block_start + tl.arange(0, BLOCK_ROWS)
        positions = length - (stop_row - rows)
        pages = tl.load(page_tables + sequence * max_pages + positions // PAGE, rows < stop_row, 0)
        tl.store(locations + rows, pages.to(tl.int64) * PAGE + positions % PAGE, rows < stop_row)


@triton.jit(do_not_specialize=["num_rows", "layer"])
def store_kv(
    qkv: tl.tensor,
    pool: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    locations: tl.tensor,
    num_rows: int,
    layer: int,
    LARGEST: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    LAYERS: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_ITEMS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """Applies RoPE to K, and stores K and V. One program for each run of rows and KV head.

    If an item overflows the pool's dtype, that token's head gets NaN as K and zeros as V. A request
    that sees the token then ends with an error, where clamped values would give wrong tokens. In an
    int8 pool, the NaN is the key's scale.
    """
    rows = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    kv_head, dims = tl.program_id(1), tl.arange(0, BLOCK_DIM)[None, :]
    mask = (rows < num_rows) & (dims < DIM)
    location = tl.load(locations + rows, rows < num_rows, 0)
    key_heads = qkv + (rows * (HEADS + 2 * KV_HEADS) + HEADS + kv_head) * DIM
    keys = load_rotated(key_heads, cos, sin, rows, dims, mask, DIM)
    values = tl.load(key_heads + KV_HEADS * DIM + dims, mask, 0.0).to(tl.float32)
    is_int8: tl.constexpr = pool.dtype.element_ty == tl.int8
    if is_int8:
        keys = hadamard(keys, dims, DIM)
    fits = (tl.abs(keys) <= LARGEST) & (tl.abs(values) <= LARGEST)
    head_fits = tl.min(fits.to(tl.int32), 1, keep_dims=True) == 1
    blocks = ((location // PAGE * KV_HEADS + kv_head) * LAYERS + layer) * BLOCK_ITEMS
    values = tl.where(head_fits, values, 0.0)
    if is_int8:
        keys, key_scale = quantize(tl.where(head_fits, keys, 0.0))
        values, value_scale = quantize(values)
        scale_at = key_scales(pool + blocks, DIM, PAGE) + location % PAGE
        tl.store(scale_at, tl.where(head_fits, key_scale, float("nan")), rows < num_rows)
        tl.store(scale_at + PAGE, tl.where(head_fits, value_scale, 0.0), rows < num_rows)
    else:
        keys = tl.where(head_fits, keys, float("nan"))
    tl.store(pool + blocks + (PAGE + location % PAGE) * DIM + dims, values, mask)
    # Transposed, neighbouring threads hold neighbouring tokens, which are adjacent in K.
    key_at = tl.trans(blocks + location % PAGE) + tl.trans(dims) * PAGE
    tl.store(pool + key_at, tl.trans(keys), tl.trans(mask))


@triton.jit
def start_softmax(
    sinks: tl.tensor | None, heads: tl.tensor, has_sink: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The `top` and `total` of `attend_to_keys` before any key. A sink is a key of value zero."""
    top = tl.full(heads.shape, -1e30, tl.float32)  # Finite, so that top - top is never NaN.
    total = tl.zeros(heads.shape, tl.float32)
    if sinks is not None:
        top = tl.maximum(top, tl.load(sinks + heads, has_sink, -1e30) * LOG2_E)
        total = has_sink.to(tl.float32)
    return top, total


@triton.jit
def attend_to_keys(
    q: tl.tensor,
    positions: tl.tensor,
    top: tl.tensor,
    total: tl.tensor,
    sums: tl.tensor,
    first_block: tl.tensor,
    page_table: tl.tensor,
    oldest: int,
    start: int,
    stop: int,
    WINDOW: tl.constexpr,
    MASKED: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    PAGE_ITEMS: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Adds the keys from `start` up to `stop` to an online softmax, and returns its new state.

    For each query, `top` is the best score so far, `total` is the sum of the weights, and `sums` is
    the weighted sum of the values. `start` is a multiple of BLOCK_KEYS. Tokens before `oldest` may
    hold anything. Without MASKED, `stop` is a multiple too, and every query sees every key.
    """
    scale: tl.constexpr = LOG2_E / DIM**0.5
    dims = tl.arange(0, BLOCK_DIM)
    for block_start in range(start, stop, BLOCK_KEYS):
        tokens = tl.multiple_of(block_start, BLOCK_KEYS) + tl.arange(0, BLOCK_KEYS)
        pages = tl.load(page_table + tl.minimum(tokens // PAGE, (stop - 1) // PAGE))
        blocks = first_block + pages.to(tl.int64) * PAGE_ITEMS
        # K's tokens are adjacent in memory, so a mask on tokens would forbid 16-byte loads. K is
        # read in whole pages instead, and the scores of unwritten tokens are masked below.
        key_at = (blocks + tokens % PAGE)[None, :] + dims[:, None] * PAGE
        if PAGE % _ITEMS_AT_ONCE.value == 0:
            key_at = tl.max_contiguous(key_at, [1, _ITEMS_AT_ONCE])
        k = tl.load(key_at, (dims < DIM)[:, None], 0.0)
        value_mask = (dims < DIM)[None, :]
        if MASKED:
            written = (tokens >= oldest) & (tokens < stop)
            value_mask &= written[:, None]  # A weight of 0 would not cancel a stray NaN.
        value_at = (blocks + (PAGE + tokens % PAGE) * DIM)[:, None] + dims
        v = tl.load(tl.max_contiguous(value_at, [1, _ITEMS_AT_ONCE]), value_mask, 0.0)
        scores = tl.dot(q, k.to(q.dtype), input_precision="ieee")
        if first_block.dtype.element_ty == tl.int8:
            scale_at = key_scales(blocks, DIM, PAGE) + tokens % PAGE
            scores *= tl.load(scale_at)[None, :]
            value_scales = tl.load(scale_at + PAGE)
            if MASKED:
                value_scales = tl.where(written, value_scales, 0.0)
            v = v.to(tl.float32) * value_scales[:, None]
        if MASKED:
            age = positions[:, None] - tokens[None, :]
            visible = (age >= 0) & written[None, :]
            if WINDOW:
                visible &= age < WINDOW
            scores = tl.where(visible, scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1) * scale)
        weights, shrink = tl.exp2(scores * scale - new_top[:, None]), tl.exp2(top - new_top)
        total = total * shrink + tl.sum(weights, 1)
        sums *= shrink[:, None]
        sums = tl.dot(weights.to(q.dtype), v.to(q.dtype), sums, input_precision="ieee")
        top = new_top
    return top, total, sums


@triton.jit(do_not_specialize=["first_sequence", "num_sequences", "max_pages", "layer"])
def attend_prefill(
    qkv: tl.tensor,
    pool: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    query_starts: tl.tensor,
    lengths: tl.tensor,
    page_tables: tl.tensor,
    sinks: tl.tensor | None,
    out: tl.tensor,
    first_sequence: int,
    num_sequences: int,
    max_pages: int,
    layer: int,
    WINDOW: tl.constexpr,
    DOT: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    LAYERS: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_ITEMS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """Attention for the sequences from `first_sequence` on. Earlier ones have one row each.

    One program for each tile of queries and KV head. Counted from `first_sequence`, sequence i
    starts at tile (queries before it) // BLOCK_QUERIES + i. A program finds its sequence by
    bisection.
    """
    group: tl.constexpr = HEADS // KV_HEADS
    kv_head = tl.program_id(0) % KV_HEADS
    # A sequence's last tiles see the most keys, so they start first.
    tile = (tl.num_programs(0) - 1 - tl.program_id(0)) // KV_HEADS
    sequence, beyond, first_tile = first_sequence, num_sequences, 0
    while beyond - sequence > 1:
        middle = (sequence + beyond) // 2
        earlier_rows = tl.load(query_starts + middle) - first_sequence
        middle_tile = earlier_rows * group // BLOCK_QUERIES + middle - first_sequence
        if middle_tile <= tile:
            sequence, first_tile = middle, middle_tile
        else:
            beyond = middle
    first_row = tl.load(query_starts + sequence)
    num_rows = tl.load(query_starts + sequence + 1) - first_row
    first_query = (tile - first_tile) * BLOCK_QUERIES
    if first_query >= num_rows * group:
        return
    length = tl.load(lengths + sequence)

    queries = first_query + tl.arange(0, BLOCK_QUERIES)
    rows = (first_row + queries // group).to(tl.int64)[:, None]
    heads = (kv_head * group + queries % group)[:, None]
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    mask = (queries < num_rows * group)[:, None] & (dims < DIM)
    # A row of `qkv` has its query heads, then a key and a value for each KV head.
    query_heads = qkv + (rows * (HEADS + 2 * KV_HEADS) + heads) * DIM
    q = load_rotated(query_heads, cos, sin, rows, dims, mask, DIM)
    q = match_stored_keys(q, pool, dims, DIM).to(DOT)

    positions = length - num_rows + queries // group
    first_position = length - num_rows + first_query // group
    stop = tl.minimum(length - num_rows + (first_query + BLOCK_QUERIES - 1) // group + 1, length)
    first_block = pool + (kv_head * LAYERS + layer) * BLOCK_ITEMS
    page_table = page_tables + sequence * max_pages
    page_items: tl.constexpr = KV_HEADS * LAYERS * BLOCK_ITEMS
    top, total = start_softmax(sinks, kv_head * group + queries % group, queries < num_rows * group)
    sums = tl.zeros([BLOCK_QUERIES, BLOCK_DIM], tl.float32)
    if WINDOW:
        oldest = tl.maximum(first_position + 1 - WINDOW, 0)
        first_masked = oldest // BLOCK_KEYS * BLOCK_KEYS
    else:
        oldest, first_masked = 0, first_position // BLOCK_KEYS * BLOCK_KEYS
        top, total, sums = attend_to_keys(
            q, positions, top, total, sums, first_block, page_table, 0, 0, first_masked,
            WINDOW, False, BLOCK_KEYS, page_items, DIM, PAGE, BLOCK_DIM,
        )  # fmt: skip
    top, total, sums = attend_to_keys(
        q, positions, top, total, sums, first_block, page_table, oldest, first_masked, stop,
        WINDOW, True, BLOCK_KEYS, page_items, DIM, PAGE, BLOCK_DIM,
    )  # fmt: skip
    total = tl.maximum(total, 1e-30)  # A query that only pads the tile may see no key.
    tl.store(out + (rows * HEADS + heads) * DIM + dims, sums / total[:, None], mask)


@triton.jit(do_not_specialize=["max_pages", "layer", "least_split_keys"])
def attend_decode(
    qkv: tl.tensor,
    pool: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    lengths: tl.tensor,
    page_tables: tl.tensor,
    sinks: tl.tensor | None,
    out: tl.tensor,
    partial_outs: tl.tensor,
    partial_logs: tl.tensor,
    arrivals: tl.tensor,
    max_pages: int,
    layer: int,
    least_split_keys: int,
    WINDOW: tl.constexpr,
    DOT: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_GROUP: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    LAYERS: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_ITEMS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """Attention for sequences of one row. One program for each KV head, sequence and split of keys.

    A short sequence uses only the first few splits. Each split leaves its output and the log2 of
    its softmax's total in the partial tensors, [row][head][split], and counts itself in `arrivals`,
    [row][KV head]. The last split to finish merges all of them, and resets the count to zero. Only
    the first split counts the sinks.
    """
    group: tl.constexpr = HEADS // KV_HEADS
    kv_head, row, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    max_splits = tl.num_programs(2)
    length = tl.load(lengths + row)
    oldest = tl.maximum(length - WINDOW, 0) if WINDOW else 0
    first_key = oldest // BLOCK_KEYS * BLOCK_KEYS
    split_keys = tl.maximum(tl.cdiv(length - first_key, max_splits), least_split_keys)
    split_keys = tl.cdiv(split_keys, BLOCK_KEYS) * BLOCK_KEYS
    num_splits = tl.cdiv(length - first_key, split_keys)
    if split >= num_splits:
        return

    queries, dims = tl.arange(0, BLOCK_QUERIES), tl.arange(0, BLOCK_DIM)[None, :]
    heads = kv_head * group + queries
    mask = (queries < group)[:, None] & (dims < DIM)
    # A row of `qkv` has its query heads, then a key and a value for each KV head.
    query_heads = qkv + (row * (HEADS + 2 * KV_HEADS) + heads[:, None]) * DIM
    q = load_rotated(query_heads, cos, sin, row, dims, mask, DIM)
    q = match_stored_keys(q, pool, dims, DIM).to(DOT)
    start = first_key + split * split_keys
    top, total = start_softmax(sinks, heads, queries < tl.where(split == 0, group, 0))
    top, total, sums = attend_to_keys(
        q,
        tl.zeros([BLOCK_QUERIES], tl.int32) + length - 1,
        top, total, tl.zeros([BLOCK_QUERIES, BLOCK_DIM], tl.float32),
        pool + (kv_head * LAYERS + layer) * BLOCK_ITEMS,
        page_tables + row * max_pages,
        oldest, start, tl.minimum(start + split_keys, length),
        WINDOW, True, BLOCK_KEYS, KV_HEADS * LAYERS * BLOCK_ITEMS, DIM, PAGE, BLOCK_DIM,
    )  # fmt: skip
    if num_splits == 1:
        tl.store(out + (row * HEADS + heads[:, None]) * DIM + dims, sums / total[:, None], mask)
        return

    at = (row * HEADS + heads) * max_splits + split
    tl.store(partial_outs + at[:, None] * DIM + dims, sums / total[:, None], mask)
    tl.store(partial_logs + at, top + tl.log2(total), queries < group)
    tl.debug_barrier()  # All threads must have stored before one of them counts the arrival.
    arrival = arrivals + row * KV_HEADS + kv_head
    if tl.atomic_add(arrival, 1, sem="acq_rel") == num_splits - 1:
        tl.store(arrival, 0)
        merge_splits(
            partial_outs, partial_logs, out, row * HEADS + kv_head * group, num_splits, max_splits,
            group, DIM, BLOCK_GROUP, BLOCK_SPLITS, BLOCK_DIM,
        )  # fmt: skip


@triton.jit
def merge_splits(
    partial_outs: tl.tensor,
    partial_logs: tl.tensor,
    out: tl.tensor,
    first_query: int,
    num_splits: int,
    max_splits: int,
    group: int,
    DIM: tl.constexpr,
    BLOCK_GROUP: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """Combines the splits of one row and KV head, weighting each by its share of the softmax."""
    queries, dims = tl.arange(0, BLOCK_GROUP), tl.arange(0, BLOCK_DIM)
    top = tl.full([BLOCK_GROUP], -1e30, tl.float32)
    total = tl.zeros([BLOCK_GROUP], tl.float32)
    sums = tl.zeros([BLOCK_GROUP, BLOCK_DIM], tl.float32)
    for first_split in range(0, num_splits, BLOCK_SPLITS):
        splits = first_split + tl.arange(0, BLOCK_SPLITS)
        at = (first_query + queries[:, None]) * max_splits + splits
        mask = (queries < group)[:, None] & (splits < num_splits)
        # Other multiprocessors wrote the partial results, so ".cg" bypasses the L1 cache.
        logs = tl.load(partial_logs + at, mask, -1e30, cache_modifier=".cg")
        outs_at, outs_mask = at[:, :, None] * DIM + dims, mask[:, :, None] & (dims < DIM)
        outs = tl.load(partial_outs + outs_at, outs_mask, 0.0, cache_modifier=".cg")
        new_top = tl.maximum(top, tl.max(logs, 1))
        weights, shrink = tl.exp2(logs - new_top[:, None]), tl.exp2(top - new_top)
        total = total * shrink + tl.sum(weights, 1)
        sums = sums * shrink[:, None] + tl.sum(outs * weights[:, :, None], 1)
        top = new_top
    out_at = (first_query + queries[:, None]) * DIM + dims
    tl.store(out + out_at, sums / total[:, None], (queries < group)[:, None] & (dims < DIM))
