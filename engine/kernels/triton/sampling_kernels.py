"""The Triton kernel that chooses a step's tokens. `sampling/cuda.py` launches it.

One program takes one row of logits, so a token never depends on the rest of the batch. The kernel
follows `sampling/draw.py`, the CPU's sampler, but applies top-k and top-p without a sort.

A token's *weight* is its probability divided by the largest probability. A *threshold* is the
smallest weight that the filters keep. `sampling/noise.py` defines a token's *noise*.
"""

# mypy: disable-error-code="untyped-decorator"

import triton
import triton.language as tl

# The columns of a row's float64 parameters.
TEMPERATURE = tl.constexpr(0)  # 0 for greedy.
TOP_K = tl.constexpr(1)  # 0 keeps every token.
TOP_P = tl.constexpr(2)
MIN_P = tl.constexpr(3)
REPETITION = tl.constexpr(4)
FREQUENCY = tl.constexpr(5)
PRESENCE = tl.constexpr(6)
COUNTS_ROW = tl.constexpr(7)  # The row of `counts`, or -1 for a request without penalties.
MASK_ROW = tl.constexpr(8)  # The row of `masks`, or -1 for a request without a grammar.
NOISE_KEY = tl.constexpr(9)  # The first of three columns, each with a 32-bit word.
NUM_PARAMETERS = tl.constexpr(12)

# A token's entry in `counts` is IN_PROMPT if the prompt has the token, plus PER_OUTPUT for each
# time that the token has been generated.
IN_PROMPT = tl.constexpr(1)
PER_OUTPUT = tl.constexpr(2)

_ONE_BITS = tl.constexpr(0x3F800000)  # 1.0 as a float32.


@triton.jit
def penalize_and_mask(
    scores: tl.tensor,
    parameters: tl.tensor,
    counts: tl.tensor,
    masks: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Applies the penalties and the grammar's mask to one row of `scores`, in place.

    Returns the best score and its token. If any score is NaN, the best score is infinity.
    """
    counts_row = tl.load(parameters + COUNTS_ROW).to(tl.int64)
    mask_row = tl.load(parameters + MASK_ROW).to(tl.int64)
    repetition = tl.load(parameters + REPETITION).to(tl.float32)
    frequency = tl.load(parameters + FREQUENCY).to(tl.float32)
    presence = tl.load(parameters + PRESENCE).to(tl.float32)
    best = tl.full([BLOCK], -float("inf"), tl.float32)
    best_tokens = tl.zeros([BLOCK], tl.int32)
    for start in tl.range(0, VOCAB, BLOCK, num_stages=2):
        tokens = start + tl.arange(0, BLOCK)
        x = tl.load(scores + tokens, tokens < VOCAB, -float("inf"))
        if counts_row >= 0:
            seen = tl.load(counts + counts_row * VOCAB + tokens, tokens < VOCAB, 0)
            x = tl.where(seen > 0, tl.where(x < 0, x * repetition, tl.div_rn(x, repetition)), x)
            x -= tl.where(seen >= PER_OUTPUT, seen // PER_OUTPUT * frequency + presence, 0.0)
        if mask_row >= 0:
            bits = tl.load(masks + mask_row * tl.cdiv(VOCAB, 8) + tokens // 8, tokens < VOCAB, 0)
            x = tl.where((bits.to(tl.int32) >> (tokens % 8)) & 1 == 1, x, -float("inf"))
        tl.store(scores + tokens, x, tokens < VOCAB)
        x = tl.where(x == x, x, float("inf"))
        best_tokens = tl.where(x > best, tokens, best_tokens)
        best = tl.maximum(x, best)
    top = tl.max(best)
    return top, tl.min(tl.where(best == top, best_tokens, VOCAB))


@triton.jit
def find_threshold(
    weights: tl.tensor,
    wanted: tl.tensor,
    BY_WEIGHT: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Returns the largest threshold that keeps `wanted` weights, for top-k or top-p.

    With BY_WEIGHT, `wanted` is the sum of the kept weights. Otherwise it is their number.

    Weights lie between 0 and 1, where float32s order as their bits do. Each pass over the row
    tries four values and so settles two more of the result's 30 bits.
    """
    threshold = tl.zeros([], tl.int32)
    for shift in range(28, -1, -2):
        tried = threshold + (tl.arange(0, 4) << shift)
        limits = tried.to(tl.float32, bitcast=True)[:, None]
        reached = tl.zeros([4, BLOCK], tl.float32)
        for start in tl.range(0, VOCAB, BLOCK, num_stages=3):
            tokens = start + tl.arange(0, BLOCK)[None, :]
            x = tl.load(weights + tokens, tokens < VOCAB, 0.0)
            reached += tl.where(x >= limits, x if BY_WEIGHT else 1.0, 0.0)
        threshold = tl.max(
            tl.where((tl.sum(reached, 1) >= wanted) & (tried <= _ONE_BITS), tried, threshold)
        )
    return threshold.to(tl.float32, bitcast=True)


@triton.jit
def sum_of_largest(
    weights: tl.tensor,
    count: tl.tensor,
    threshold: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The sum of the `count` largest weights, of which the smallest is `threshold`."""
    excess = tl.zeros([BLOCK], tl.float32)
    for start in tl.range(0, VOCAB, BLOCK, num_stages=3):
        tokens = start + tl.arange(0, BLOCK)
        excess += tl.maximum(tl.load(weights + tokens, tokens < VOCAB, 0.0) - threshold, 0.0)
    return tl.sum(excess) + count * threshold


@triton.jit
def mix(words: tl.tensor) -> tl.tensor:
    """MurmurHash3's finalizer, on uint32s."""
    words = (words ^ (words >> 16)) * 0x85EBCA6B
    words = (words ^ (words >> 13)) * 0xC2B2AE35
    return words ^ (words >> 16)


@triton.jit
def token_noise(key: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """The noise of each of `tokens`, in float32, since most GPUs are slow at float64.

    The noise is -log(1 - u) for a uniform number u. Subtracting in float32 would lose the digits of
    a u near 0 or 1. So a small u goes through a series, and 1 - u comes from the complement of the
    bits of u.
    """
    high = mix(tokens.to(tl.uint32) + tl.load(key).to(tl.int64).to(tl.uint32))
    high = mix(high ^ tl.load(key + 1).to(tl.int64).to(tl.uint32))
    low = mix(high ^ tl.load(key + 2).to(tl.int64).to(tl.uint32)) >> 12
    fraction = (low.to(tl.float32) + 0.5) * 2.0**-20
    u = (high.to(tl.float32) + fraction) * 2.0**-32
    complement = ((high ^ 0xFFFFFFFF).to(tl.float32) + (1 - fraction)) * 2.0**-32
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5 + u * (1 / 6))))))
    return tl.where(u < 0.1, series, -tl.log(complement))


@triton.jit
def draw(
    weights: tl.tensor,
    threshold: tl.tensor,
    key: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Of the tokens that reach `threshold`, the one with the largest weight over its noise."""
    best, best_tokens = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.int32)
    for start in tl.range(0, VOCAB, BLOCK, num_stages=3):
        tokens = start + tl.arange(0, BLOCK)
        x = tl.load(weights + tokens, tokens < VOCAB, 0.0)
        ratios = tl.where(x >= threshold, x, 0.0) / token_noise(key, tokens)
        best_tokens = tl.where(ratios > best, tokens, best_tokens)
        best = tl.maximum(ratios, best)
    return tl.min(tl.where(best == tl.max(best), best_tokens, VOCAB))


@triton.jit
def sample(
    all_scores: tl.tensor,
    all_parameters: tl.tensor,
    counts: tl.tensor,
    masks: tl.tensor,
    out: tl.tensor,
    NO_TOKEN: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Sets `out[row]` from the float32 logits in `all_scores`, which it uses as scratch space.

    `masks` has a bit for each token, set if a grammar allows the token.
    """
    row = tl.program_id(0).to(tl.int64)
    scores, parameters = all_scores + row * VOCAB, all_parameters + row * NUM_PARAMETERS
    top, token = penalize_and_mask(scores, parameters, counts, masks, VOCAB, BLOCK)
    temperature = tl.load(parameters + TEMPERATURE).to(tl.float32)
    if tl.abs(top) == float("inf"):
        token = NO_TOKEN
    elif temperature > 0:
        tl.debug_barrier()  # A thread may load scores that another thread has stored.
        # The row becomes weights: probabilities, divided by the largest of them.
        totals = tl.zeros([BLOCK], tl.float32)
        for start in tl.range(0, VOCAB, BLOCK, num_stages=3):
            tokens = start + tl.arange(0, BLOCK)
            x = tl.load(scores + tokens, tokens < VOCAB, -float("inf"))
            weights = tl.exp((x - top) / temperature)
            tl.store(scores + tokens, weights, tokens < VOCAB)
            totals += weights
        tl.debug_barrier()
        total = tl.sum(totals)
        top_k = tl.load(parameters + TOP_K).to(tl.float32)
        top_p = tl.load(parameters + TOP_P).to(tl.float32)
        threshold = tl.load(parameters + MIN_P).to(tl.float32)
        if top_k > 0:
            top_k_threshold = find_threshold(scores, top_k, False, VOCAB, BLOCK)
            total = sum_of_largest(scores, top_k, top_k_threshold, VOCAB, BLOCK)
            threshold = tl.maximum(threshold, top_k_threshold)
        if top_p < 1:
            threshold = tl.maximum(
                threshold, find_threshold(scores, top_p * total, True, VOCAB, BLOCK)
            )
        token = draw(scores, threshold, parameters + NOISE_KEY, VOCAB, BLOCK)
    tl.store(out + row, token)
