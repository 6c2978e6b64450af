"""The Triton matmul for every quantized format: `x @ weights.T + bias + residual`, in one launch.

The kernel computes the transposed product, so that the weights are the tensor cores' left operand.
The weights are then dequantized in registers, and a small batch need not be padded to the 64 rows
of a left operand.

A *row* is one token of `x`. *Inputs* and *outputs* are the layer's input and output features (K and
N). A *code* is one weight's 4 or 8 stored bits, and codes are packed into int32 *words*. A *pair*
is the codes of two adjacent inputs, one in each 16-bit *half* of a word. A *block* is 32 inputs
that share a scale, and a *chunk* is two blocks. The *thread* axis is the four GPU threads among
which the tensor cores divide one output's weights. `packing.py` has the layout.

A format supplies `DECODE(words, scales, zero_points, PAIR, BF16, PACKED)`, which dequantizes pair
number `PAIR` of each word. The result is two floats along a new last axis, multiplied by `scales`
if the format has blocks. A format without zero points ignores `zero_points`. `BF16` chooses
bfloat16 over float16, and `PACKED` computes both floats in one instruction: see `pairs.py`.
"""

# mypy: disable-error-code="untyped-decorator"

import triton
import triton.language as tl

from kvrelay.engine.quantization.cuda.pairs import halves


@triton.jit
def _decode_tile(
    words: tl.tensor,
    scales: tl.tensor,
    zero_points: tl.tensor,
    DECODE: tl.constexpr,
    BF16: tl.constexpr,
    PACKED: tl.constexpr,
) -> tl.tensor:
    """Decodes `words` [chunk][output][thread][block][word] into weights [output][input].

    `packing.py` chose its layout so that these joins and permutations move no data on a GPU.
    """
    CHUNKS: tl.constexpr = words.shape[0]
    OUTPUTS: tl.constexpr = words.shape[1]
    first = DECODE(words, scales, zero_points, 0, BF16, PACKED)
    second = DECODE(words, scales, zero_points, 1, BF16, PACKED)
    if words.shape[4] == 1:  # A word has four pairs of 4-bit codes.
        third = DECODE(words, scales, zero_points, 2, BF16, PACKED)
        fourth = DECODE(words, scales, zero_points, 3, BF16, PACKED)
        pairs = tl.join(tl.join(first, third), tl.join(second, fourth))
        pairs = pairs.reshape(CHUNKS, OUTPUTS, 4, 2, 2, 4)
    else:
        pairs = tl.join(first, second).reshape(CHUNKS, OUTPUTS, 4, 4, 2, 2)
    # The reshape has merged the [block] axis into [word].
    # From [chunk][output][thread][word][half][pair] to [output][chunk][word][pair][thread][half].
    return pairs.permute(1, 0, 3, 5, 2, 4).reshape(OUTPUTS, CHUNKS * 64)


@triton.jit
def load_weights(
    codes: tl.tensor,
    scales: tl.tensor,
    zero_points: tl.tensor,
    step: int,
    first_output: int,
    padded_outputs: int,
    DECODE: tl.constexpr,
    BITS: tl.constexpr,
    BLOCK_SCALES: tl.constexpr,
    ZERO_POINTS: tl.constexpr,
    BF16: tl.constexpr,
    PACKED: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
) -> tl.tensor:
    """The weights [OUTPUTS][INPUTS] from input `step * INPUTS` on, without any scale of a row."""
    CHUNKS: tl.constexpr = INPUTS // 64
    WORDS: tl.constexpr = 2 * BITS  # The int32 words that hold one output's codes in one chunk.
    chunks = tl.arange(0, CHUNKS)[:, None]
    codes_at = (chunks * padded_outputs + first_output) * WORDS + tl.arange(0, OUTPUTS * WORDS)
    scales_at = chunks * padded_outputs + first_output + tl.arange(0, OUTPUTS)[None, :]
    skipped = step * CHUNKS * padded_outputs  # The [chunk][output] entries of earlier steps.
    words = tl.load(codes + skipped * WORDS + codes_at)
    words = words.reshape(CHUNKS, OUTPUTS, 4, 2, BITS // 4)
    if BLOCK_SCALES:
        block_scales = halves(tl.load(scales + skipped + scales_at))
        block_scales = block_scales.reshape(CHUNKS, OUTPUTS, 1, 2, 1)
    else:
        block_scales = words  # The format's decoder ignores this argument.
    if ZERO_POINTS:
        block_zeros = halves(tl.load(zero_points + skipped + scales_at))
        block_zeros = block_zeros.reshape(CHUNKS, OUTPUTS, 1, 2, 1)
    else:
        block_zeros = words  # The format's decoder ignores this argument.
    return _decode_tile(words, block_scales, block_zeros, DECODE, BF16, PACKED)


# Triton would compile again whenever one of these became 1 or a multiple of 16.
@triton.jit(do_not_specialize=["num_rows", "num_splits", "has_bias", "has_residual"])
def quantized_matmul(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zero_points: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    num_rows: int,
    num_outputs: int,
    padded_outputs: int,
    num_inputs: int,
    num_splits: int,
    has_bias: int,
    has_residual: int,
    DECODE: tl.constexpr,
    BITS: tl.constexpr,
    BLOCK_SCALES: tl.constexpr,
    ZERO_POINTS: tl.constexpr,
    BF16: tl.constexpr,
    PACKED: tl.constexpr,
    NARROW: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    STAGES: tl.constexpr,
    MAY_SPLIT: tl.constexpr,
) -> None:
    """One program for a tile of ROWS by OUTPUTS, and for one split of the inputs (split-K).

    With several splits, each program leaves its sums in `partials` and counts itself in `arrivals`.
    The last to arrive adds the sums up in the order of the splits, so the result is deterministic.

    A name that ends in `_at` holds offsets into a tensor. `real` marks a mask that is false for
    padding.
    """
    first_row, first_output = tl.program_id(0) * ROWS, tl.program_id(1) * OUTPUTS
    split = tl.program_id(2)
    num_steps = tl.cdiv(num_inputs, INPUTS)
    first_step, last_step = split * num_steps // num_splits, (split + 1) * num_steps // num_splits

    rows, outputs = tl.arange(0, ROWS), first_output + tl.arange(0, OUTPUTS)
    real_rows = first_row + rows < num_rows
    inputs = tl.arange(0, INPUTS)
    x += first_row.to(tl.int64) * num_inputs
    x_at = rows[:, None] * num_inputs + inputs[None, :]

    sums = tl.zeros([OUTPUTS, ROWS], tl.float32)
    for step in tl.range(first_step, last_step, num_stages=STAGES):
        weights = load_weights(
            codes, scales, zero_points, step, first_output, padded_outputs,
            DECODE, BITS, BLOCK_SCALES, ZERO_POINTS, BF16, PACKED, OUTPUTS, INPUTS,
        )  # fmt: skip
        if NARROW:  # Without PACKED the weights are float32, but the matrix cores want 16 bits.
            weights = weights.to(x.dtype.element_ty)
        real = real_rows[:, None] & (inputs < num_inputs - step * INPUTS)[None, :]
        activations = tl.load(x + step * INPUTS + x_at, real, 0.0).to(weights.dtype)
        sums = tl.dot(weights, activations.T, sums, input_precision="ieee")

    writes_output = True
    if MAY_SPLIT:  # noqa: SIM102 (Triton evaluates this condition while compiling.)
        if num_splits > 1:
            tile = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
            partials += tile * num_splits * (ROWS * OUTPUTS)
            partials_at = rows[None, :] * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
            tl.store(partials + split * (ROWS * OUTPUTS) + partials_at, sums, real_rows[None, :])
            tl.debug_barrier()  # All threads have stored before one of them counts the arrival.
            writes_output = tl.atomic_add(arrivals + tile, 1, sem="acq_rel") == num_splits - 1
            if writes_output:
                tl.store(arrivals + tile, 0)  # Reset the count for the next launch.
                sums = _sum_splits(partials + partials_at, real_rows[None, :], num_splits)

    if writes_output:
        real_outputs = outputs < num_outputs
        if not BLOCK_SCALES:
            sums *= tl.load(scales + outputs, real_outputs, 0.0)[:, None]
        if has_bias:
            sums += tl.load(bias + outputs, real_outputs, 0.0).to(tl.float32)[:, None]
        earlier = first_row.to(tl.int64) * num_outputs  # The offset of the tile's first row.
        out_at = rows[None, :] * num_outputs + outputs[:, None]
        out_mask = real_rows[None, :] & real_outputs[:, None]
        if has_residual:
            sums += tl.load(residual + earlier + out_at, out_mask, 0.0).to(tl.float32)
        tl.store(out + earlier + out_at, sums, out_mask)


@triton.jit
def _sum_splits(first: tl.tensor, real: tl.tensor, num_splits: int) -> tl.tensor:
    """Adds up `num_splits` adjacent tiles. `first` points to the items of the first tile."""
    ITEMS: tl.constexpr = first.shape[0] * first.shape[1]
    AT_ONCE: tl.constexpr = 4 if ITEMS <= 4096 else 2  # How many loads are in flight together.
    sums = tl.zeros(first.shape, tl.float32)
    for start in range(0, num_splits, AT_ONCE):
        for offset in tl.static_range(AT_ONCE):
            split = start + offset
            # ".cg" bypasses the L1 cache, which does not see other multiprocessors' writes.
            wanted = tl.where(real, split, num_splits) < num_splits
            sums += tl.load(first + split * ITEMS, wanted, 0.0, cache_modifier=".cg")
    return sums
