"""Triton kernels for Gated DeltaNet. `Recurrence.delta_net` has the rule; `recurrence.py` launches.

A *row* is one token that the step computes. `states` is one layer of the pool. A page of it has the
convolution's last inputs as [TAPS - 1][channel], and then each head's state as [KEY][VALUE].
`mixed` is the convolution's result, [row][queries, keys, values].

A sequence of several rows is cut into *chunks*. With S as a head's state before a chunk, the rule
for the chunk's tokens becomes matrix products (Yang et al., "Gated Delta Networks"):

    writes = solution @ (values - since_start * (keys @ S))
    out = since_start * (queries @ S) + attention @ writes
    S = since_start[last token] * S + (until_end * keys).T @ writes

For token i, `since_start` is the product of the decays from the chunk's start through i, and
`until_end` is the product of the later ones. `writes` are the values that the tokens add to the
state. With D[i][j] as the decay from token j to token i, and beta as the write strengths:

    attention = lower(queries @ keys.T * D)
    solution = inverse(I + strictly_lower(beta * (keys @ keys.T) * D)) @ diag(beta)

Neither those nor the decays depend on S, so `prepare_chunks` computes them for all chunks at once.

Sequences after `last_sequence` only pad a CUDA graph's batch, and must not touch the state.
"""

# mypy: disable-error-code="untyped-decorator"

import triton
import triton.language as tl

_PAGE_LISTS = ["sources", "targets"]  # Their alignment varies with the number of sequences.


@triton.jit
def _load_inputs(
    inputs: tl.tensor,
    history: tl.tensor,
    tokens: tl.tensor,
    num_tokens: tl.tensor,
    is_channel: tl.tensor,
    oldest: tl.tensor,
    ROW_ITEMS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    """Loads the convolution's inputs at the positions `tokens`, where 0 is the step's first token.

    Positions from `oldest` to -1 come from the stored state, whose end `history` points to.
    """
    is_new = (tokens >= 0) & (tokens < num_tokens)
    new = tl.load(inputs + tokens.to(tl.int64) * ROW_ITEMS, is_new & is_channel, 0.0)
    is_old = (tokens < 0) & (tokens >= oldest)
    old = tl.load(history + tokens * CHANNELS, is_old & is_channel, 0.0)
    return new.to(tl.float32) + old


@triton.jit(do_not_specialize=["first_sequence"], do_not_specialize_on_alignment=_PAGE_LISTS)
def convolve(
    projected: tl.tensor,
    taps: tl.tensor,
    mixed: tl.tensor,
    states: tl.tensor,
    query_starts: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    last_sequence: tl.tensor,
    first_sequence: int,
    PAGE_ITEMS: tl.constexpr,
    TAPS: tl.constexpr,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_TAPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The causal convolution and SiLU, and then the scaling of queries and keys.

    One program for a run of a sequence's rows, and for one query, key or value. Only a sequence's
    first run reads and writes the state, so several runs need a BLOCK_ROWS of at least TAPS - 1.
    """
    channels: tl.constexpr = 2 * GROUPS * KEY + HEADS * VALUE
    row_items: tl.constexpr = HEADS * VALUE + channels
    first_token, vector = tl.program_id(0) * BLOCK_ROWS, tl.program_id(1)
    sequence = first_sequence + tl.program_id(2)
    first_row = tl.load(query_starts + sequence).to(tl.int64)
    num_tokens = tl.load(query_starts + sequence + 1) - tl.load(query_starts + sequence)
    if (first_token >= num_tokens) | (sequence > tl.load(last_sequence)):
        return
    is_value, items = vector >= 2 * GROUPS, tl.arange(0, BLOCK)[None, :]
    channel = vector * KEY + tl.maximum(vector - 2 * GROUPS, 0) * (VALUE - KEY) + items
    is_channel = items < tl.where(is_value, VALUE, KEY)
    source = tl.load(sources + sequence).to(tl.int64)
    inputs = projected + first_row * row_items + HEADS * VALUE + channel
    history = states + source * PAGE_ITEMS + (TAPS - 1) * channels + channel
    oldest = tl.where(source >= 0, 1 - TAPS, 0)

    tokens = first_token + tl.arange(0, BLOCK_ROWS)[:, None]
    sums = tl.zeros([BLOCK_ROWS, BLOCK], tl.float32)
    for tap in tl.static_range(TAPS):
        sums += tl.load(taps + tap * channels + channel, is_channel, 0.0) * _load_inputs(
            inputs, history, tokens + tap + 1 - TAPS, num_tokens, is_channel, oldest,
            row_items, channels,
        )  # fmt: skip
    sums *= tl.sigmoid(sums)
    to_unit_length = tl.rsqrt(tl.sum(sums * sums, 1, keep_dims=True) + 1e-6)
    sums *= tl.where(is_value, 1.0, to_unit_length * tl.where(vector < GROUPS, KEY**-0.5, 1.0))
    mixed_at = (first_row + tokens) * channels + channel
    tl.store(mixed + mixed_at, sums, (tokens < num_tokens) & is_channel)

    if first_token == 0:
        places = tl.arange(0, BLOCK_TAPS)[:, None]
        kept = _load_inputs(
            inputs, history, num_tokens + 1 - TAPS + places, num_tokens, is_channel, oldest,
            row_items, channels,
        )  # fmt: skip
        tl.debug_barrier()  # The target may be the source, which all threads must have read.
        target = states + tl.load(targets + sequence).to(tl.int64) * PAGE_ITEMS
        tl.store(target + places * channels + channel, kept, (places < TAPS - 1) & is_channel)


@triton.jit
def _load_state(
    in_first_page: tl.tensor, mask: tl.tensor, source: tl.tensor, PAGE_ITEMS: tl.constexpr
) -> tl.tensor:
    """A part of a head's state in the page `source`, or zeros if the sequence has no state yet."""
    state = tl.zeros(mask.shape, tl.float32)
    if source >= 0:
        state = tl.load(in_first_page + source.to(tl.int64) * PAGE_ITEMS, mask, 0.0)
    return state


@triton.jit
def _load_controls(
    controls: tl.tensor,
    step_bias: tl.tensor,
    rates: tl.tensor,
    rows: tl.tensor,
    is_row: tl.tensor,
    head: tl.tensor,
    HEADS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Each row's write strength, and the log of its decay. Both are 0 unless `is_row`."""
    at = controls + rows * 2 * HEADS + head
    strengths = tl.sigmoid(tl.load(at, is_row, 0.0).to(tl.float32))
    steps = tl.load(at + HEADS, is_row, 0.0).to(tl.float32) + tl.load(step_bias + head)
    softplus = tl.maximum(steps, 0.0) + tl.log(1 + tl.exp(-tl.abs(steps)))
    return tl.where(is_row, strengths, 0.0), tl.where(is_row, softplus * tl.load(rates + head), 0.0)


@triton.jit
def _load_queries_and_keys(
    rows_at: tl.tensor,
    mask: tl.tensor,
    head: tl.tensor,
    dims: tl.tensor,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    KEY: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A head's float32 queries and keys, from the rows of `mixed` that start at `rows_at`."""
    at = rows_at + (head % GROUPS if INTERLEAVED else head // (HEADS // GROUPS)) * KEY + dims
    queries, keys = tl.load(at, mask, 0.0), tl.load(at + GROUPS * KEY, mask, 0.0)
    return queries.to(tl.float32), keys.to(tl.float32)


@triton.jit(do_not_specialize_on_alignment=_PAGE_LISTS)
def advance_one_token(
    mixed: tl.tensor,
    controls: tl.tensor,
    step_bias: tl.tensor,
    rates: tl.tensor,
    out: tl.tensor,
    states: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    last_sequence: tl.tensor,
    PAGE_ITEMS: tl.constexpr,
    TAPS: tl.constexpr,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BLOCK_KEY: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
) -> None:
    """Applies the gated delta rule to the batch's first sequences, which have one token each.

    One program updates BLOCK_VALUE columns of one head's state for one sequence.
    """
    channels: tl.constexpr = 2 * GROUPS * KEY + HEADS * VALUE
    head, row = tl.program_id(1), tl.program_id(2).to(tl.int64)
    if row > tl.load(last_sequence):
        return
    dims = tl.arange(0, BLOCK_KEY)[:, None]
    columns = tl.program_id(0) * BLOCK_VALUE + tl.arange(0, BLOCK_VALUE)[None, :]
    state_at = states + (TAPS - 1) * channels + (head * KEY + dims) * VALUE + columns
    is_state = (dims < KEY) & (columns < VALUE)
    state = _load_state(state_at, is_state, tl.load(sources + row), PAGE_ITEMS)
    mixed += row * channels
    query, key = _load_queries_and_keys(
        mixed, dims < KEY, head, dims, HEADS, GROUPS, KEY, INTERLEAVED
    )
    value = tl.load(mixed + 2 * GROUPS * KEY + head * VALUE + columns, columns < VALUE, 0.0)
    strength, log_decay = _load_controls(controls, step_bias, rates, row, row >= 0, head, HEADS)
    state *= tl.exp(log_decay)
    state += key * ((value.to(tl.float32) - tl.sum(key * state, 0, keep_dims=True)) * strength)
    tl.store(state_at + tl.load(targets + row).to(tl.int64) * PAGE_ITEMS, state, is_state)
    result = tl.sum(query * state, 0, keep_dims=True)
    tl.store(out + (row * HEADS + head) * VALUE + columns, result, columns < VALUE)


@triton.jit
def _invert_unit_lower(lower: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """The inverse of I + `lower`, reading only below the diagonal.

    Each round joins the inverses of two diagonal blocks into the inverse of one of twice the size.
    """
    SIZE: tl.constexpr = lower.shape[0]
    i, j = tl.arange(0, SIZE)[:, None], tl.arange(0, SIZE)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where((i > j) & (i ^ j == 1), -lower, 0.0))
    block = 2
    while block < SIZE:
        corners = tl.where((i > j) & (i ^ j >= block) & (i ^ j < 2 * block), lower, 0.0)
        half = tl.dot(inverse, corners, input_precision=PRECISION)
        inverse -= tl.dot(half, inverse, input_precision=PRECISION)
        block *= 2
    return inverse


@triton.jit(do_not_specialize=["first_sequence"])
def prepare_chunks(
    mixed: tl.tensor,
    controls: tl.tensor,
    step_bias: tl.tensor,
    rates: tl.tensor,
    matrices: tl.tensor,
    decays: tl.tensor,
    query_starts: tl.tensor,
    first_sequence: int,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BLOCK_KEY: tl.constexpr,
    CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """One program for each chunk and head.

    It fills `matrices`, [row][head][solution, attention][CHUNK], and `decays`,
    [row][head][since_start, until_end].
    """
    channels: tl.constexpr = 2 * GROUPS * KEY + HEADS * VALUE
    head, sequence = tl.program_id(1), first_sequence + tl.program_id(2)
    first_row = tl.load(query_starts + sequence).to(tl.int64) + tl.program_id(0) * CHUNK
    stop_row = tl.load(query_starts + sequence + 1)
    if first_row >= stop_row:
        return
    tokens, dims = tl.arange(0, CHUNK), tl.arange(0, BLOCK_KEY)[None, :]
    rows, i, j = first_row + tokens, tokens[:, None], tokens[None, :]
    is_row = rows < stop_row
    queries, keys = _load_queries_and_keys(
        mixed + rows[:, None] * channels, is_row[:, None] & (dims < KEY), head, dims,
        HEADS, GROUPS, KEY, INTERLEAVED,
    )  # fmt: skip
    strengths, log_decays = _load_controls(controls, step_bias, rates, rows, is_row, head, HEADS)
    # In float32, the difference of two long sums would lose the last few terms.
    totals = tl.cumsum(log_decays.to(tl.float64), 0)
    log_between = (totals[:, None] - totals[None, :]).to(tl.float32)
    between = tl.exp(tl.where(i >= j, log_between, -float("inf")))  # From token j to token i.
    overlaps = tl.dot(keys, keys.T, input_precision=PRECISION) * between * strengths[:, None]
    attention = tl.dot(queries, keys.T, input_precision=PRECISION) * between
    at = (rows * HEADS + head) * 2
    tl.store(matrices + (at[:, None] + 1) * CHUNK + j, attention, is_row[:, None])
    tl.store(decays + at, tl.exp(totals.to(tl.float32)), is_row)
    tl.store(decays + at + 1, tl.exp((tl.min(totals) - totals).to(tl.float32)), is_row)
    solution = _invert_unit_lower(overlaps, PRECISION) * strengths[None, :]
    tl.store(matrices + at[:, None] * CHUNK + j, solution, is_row[:, None])


@triton.jit(do_not_specialize=["first_sequence"], do_not_specialize_on_alignment=_PAGE_LISTS)
def advance_chunks(
    mixed: tl.tensor,
    matrices: tl.tensor,
    decays: tl.tensor,
    out: tl.tensor,
    states: tl.tensor,
    query_starts: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    first_sequence: int,
    PAGE_ITEMS: tl.constexpr,
    TAPS: tl.constexpr,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BLOCK_KEY: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
    CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """The rule for a sequence's chunks, in order. One program for some of a state's columns."""
    channels: tl.constexpr = 2 * GROUPS * KEY + HEADS * VALUE
    head, sequence = tl.program_id(1), first_sequence + tl.program_id(2)
    tokens, dims = tl.arange(0, CHUNK), tl.arange(0, BLOCK_KEY)
    columns = tl.program_id(0) * BLOCK_VALUE + tl.arange(0, BLOCK_VALUE)[None, :]
    state_at = states + (TAPS - 1) * channels + (head * KEY + dims[:, None]) * VALUE + columns
    is_state = (dims < KEY)[:, None] & (columns < VALUE)
    state = _load_state(state_at, is_state, tl.load(sources + sequence), PAGE_ITEMS)
    stop_row = tl.load(query_starts + sequence + 1)
    for first_row in range(tl.load(query_starts + sequence), stop_row, CHUNK):
        rows = (first_row + tokens).to(tl.int64)[:, None]
        is_row, rows_at, at = rows < stop_row, mixed + rows * channels, (rows * HEADS + head) * 2
        queries, keys = _load_queries_and_keys(
            rows_at, is_row & (dims < KEY)[None, :], head, dims[None, :],
            HEADS, GROUPS, KEY, INTERLEAVED,
        )  # fmt: skip
        is_item = is_row & (columns < VALUE)
        values = tl.load(rows_at + 2 * GROUPS * KEY + head * VALUE + columns, is_item, 0.0)
        solution = tl.load(matrices + at * CHUNK + tokens[None, :], is_row, 0.0)
        attention = tl.load(matrices + (at + 1) * CHUNK + tokens[None, :], is_row, 0.0)
        since_start = tl.load(decays + at, is_row, 0.0)
        until_end = tl.load(decays + at + 1, is_row, 0.0)
        last_row = tl.minimum(first_row + CHUNK, stop_row).to(tl.int64) - 1

        known = since_start * tl.dot(keys, state, input_precision=PRECISION)
        writes = tl.dot(solution, values.to(tl.float32) - known, input_precision=PRECISION)
        result = since_start * tl.dot(queries, state, input_precision=PRECISION)
        result = tl.dot(attention, writes, result, input_precision=PRECISION)
        tl.store(out + (rows * HEADS + head) * VALUE + columns, result, is_item)
        state *= tl.load(decays + (last_row * HEADS + head) * 2)
        state = tl.dot(keys.T, until_end * writes, state, input_precision=PRECISION)
    tl.store(state_at + tl.load(targets + sequence).to(tl.int64) * PAGE_ITEMS, state, is_state)


@triton.jit
def norm_and_gate(
    scanned: tl.tensor,
    projected: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    query_starts: tl.tensor,
    last_sequence: tl.tensor,
    eps: float,
    ROW_ITEMS: tl.constexpr,
    HEADS: tl.constexpr,
    VALUE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """rms_norm(scanned) * silu(gate). One program for a run of one row's heads.

    A CUDA graph's batch is padded with copies of the last sequence. Later attention layers write a
    copy's KV to the same address as the original's, so each copy must get the original's output.
    """
    row = tl.program_id(0).to(tl.int64)
    real_row = tl.minimum(row, tl.load(query_starts + tl.load(last_sequence) + 1) - 1)
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    dims = tl.arange(0, BLOCK)[None, :]
    columns, mask = heads * VALUE + dims, (heads < HEADS) & (dims < VALUE)
    values = tl.load(scanned + real_row * HEADS * VALUE + columns, mask, 0.0)
    gates = tl.load(projected + real_row * ROW_ITEMS + columns, mask, 0.0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / VALUE + eps)
    values *= tl.load(weight + dims, dims < VALUE, 0.0) * gates * tl.sigmoid(gates)
    tl.store(out + row * HEADS * VALUE + columns, values, mask)
