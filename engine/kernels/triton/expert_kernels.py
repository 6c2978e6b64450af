"""Triton kernels for routed experts. `experts.py` launches them.

A *row* is one token of the step. A *choice* assigns one row to one of its top-k experts, and is
unrelated to an API request's choices. Its number is row * PER_TOKEN + k, with k = 0 for the best
expert. An *own* expert is one that this process holds. Own experts are numbered from 0, except in
the MoE gate's logits, which cover all experts.
"""

# mypy: disable-error-code="untyped-decorator"

import triton
import triton.language as tl

from kvrelay.engine.kernels.triton.row_kernels import gelu


@triton.jit
def _first_best(choice_scores: tl.tensor, experts: tl.tensor, is_open: tl.tensor) -> tl.tensor:
    """The best-scoring expert of those that may still be chosen. The lowest index wins a tie."""
    best = tl.max(tl.where(is_open, choice_scores, -float("inf")))
    return tl.min(tl.where(is_open & (choice_scores == best), experts, 1 << 30))


@triton.jit
def _in_best_groups(
    choice_scores: tl.tensor, GROUPS: tl.constexpr, KEPT: tl.constexpr
) -> tl.tensor:
    """Whether each group is among the KEPT best, as [group][1]. Scores are [group][expert]."""
    groups, places = (
        tl.arange(0, choice_scores.shape[0]),
        tl.arange(0, choice_scores.shape[1])[None, :],
    )
    best = tl.max(choice_scores, 1)
    best_place = tl.min(tl.where(choice_scores == best[:, None], places, 1 << 30), 1)
    sums = best + tl.max(tl.where(places == best_place[:, None], -float("inf"), choice_scores), 1)
    wins_tie = (sums[None, :] == sums[:, None]) & (groups[None, :] < groups[:, None])
    is_beaten = ((sums[None, :] > sums[:, None]) | wins_tie) & (groups < GROUPS)[None, :]
    return tl.sum(is_beaten.to(tl.int32), 1, keep_dims=True) < KEPT


@triton.jit
def route(
    logits: tl.tensor,
    choice_bias: tl.tensor | None,
    expert_scales: tl.tensor | None,
    is_own: tl.tensor,
    weights: tl.tensor,
    counts: tl.tensor,
    choices: tl.tensor,
    scale: float,
    EXPERTS: tl.constexpr,
    FIRST_OWN: tl.constexpr,
    OWN: tl.constexpr,
    PER_TOKEN: tl.constexpr,
    SIGMOID: tl.constexpr,
    NORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUPS_PER_TOKEN: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    BLOCK_GROUP_SIZE: tl.constexpr,
    BLOCK_CHOICES: tl.constexpr,
) -> None:
    """Chooses each row's experts, and groups the choices by expert. One program for each row.

    Each choice gets its routing weight in `weights`, and in `is_own` whether this rank has the
    expert. An own choice is appended to its expert's list in `choices`, [own expert][rows], whose
    length is in `counts`. The order within a list varies between runs, and changes no result.
    """
    row, group_size = tl.program_id(0).to(tl.int64), EXPERTS // GROUPS
    groups, places = tl.arange(0, BLOCK_GROUPS)[:, None], tl.arange(0, BLOCK_GROUP_SIZE)[None, :]
    experts, is_open = groups * group_size + places, (groups < GROUPS) & (places < group_size)
    choice_scores = tl.load(logits + row * EXPERTS + experts, is_open, -float("inf"))
    if SIGMOID:
        scores = tl.sigmoid(choice_scores)
        choice_scores = scores
        if choice_bias is not None:
            choice_scores += tl.load(choice_bias + experts, is_open, 0.0)
    else:
        scores = tl.exp(choice_scores - tl.max(choice_scores))
        scores /= tl.sum(scores)
    # A NaN is chosen first, so that the row's result is NaN and its request ends with an error.
    choice_scores = tl.where(choice_scores == choice_scores, choice_scores, 1e30)
    if GROUPS > 1:
        choice_scores = tl.where(is_open, choice_scores, -float("inf"))
        is_open &= _in_best_groups(choice_scores, GROUPS, GROUPS_PER_TOKEN)

    ranks = tl.arange(0, BLOCK_CHOICES)
    chosen, shares = tl.zeros([BLOCK_CHOICES], tl.int32), tl.zeros([BLOCK_CHOICES], tl.float32)
    for rank in range(PER_TOKEN):
        expert = _first_best(choice_scores, experts, is_open)
        score = tl.sum(tl.where(is_open & (experts == expert), scores, 0.0))
        chosen = tl.where(ranks == rank, expert, chosen)
        shares = tl.where(ranks == rank, score, shares)
        is_open &= experts != expert
    if NORMALIZE:
        shares /= tl.sum(shares) + 1e-20
    if expert_scales is not None:
        shares *= tl.load(expert_scales + chosen, chosen < EXPERTS, 0.0)

    choice, own = row * PER_TOKEN + ranks, chosen - FIRST_OWN
    is_listed = (ranks < PER_TOKEN) & (own >= 0) & (own < OWN)
    tl.store(weights + choice, shares * scale, ranks < PER_TOKEN)
    tl.store(is_own + choice, is_listed.to(tl.int32), ranks < PER_TOKEN)
    place = tl.atomic_add(counts + own, 1, is_listed, sem="relaxed")
    tl.store(choices + own * tl.num_programs(0) + place, choice, is_listed)


@triton.jit
def find_tile(
    counts: tl.tensor,
    OUTPUT_TILES: tl.constexpr,
    OWN: tl.constexpr,
    BLOCK_OWN: tl.constexpr,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's expert, the expert's number of choices, and the tile of rows and of outputs.

    The grid has enough programs for any routing. A spare program gets 0 choices. Programs that read
    the same weights are adjacent, so that the weights come from memory once and then from the L2.
    """
    experts = tl.arange(0, BLOCK_OWN)
    all_counts = tl.load(counts + experts, experts < OWN, 0)
    programs = (all_counts + ROWS - 1) // ROWS * OUTPUT_TILES
    is_earlier = tl.cumsum(programs, 0) <= tl.program_id(0)
    expert = tl.sum(is_earlier.to(tl.int32))
    within = tl.program_id(0) - tl.sum(tl.where(is_earlier, programs, 0))
    count = tl.load(counts + expert, expert < OWN, 0)
    row_tiles = tl.maximum((count + ROWS - 1) // ROWS, 1)
    return expert, count, within % row_tiles, within // row_tiles


@triton.jit
def pointer_at(address: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Turns the int64 address of a tensor that is aligned to 16 bytes into a pointer."""
    return tl.multiple_of(address.to(tl.pointer_type(DTYPE)), 16)


@triton.jit
def store_tile(
    sums: tl.tensor,
    bias_address: tl.tensor,
    out: tl.tensor,
    choice: tl.tensor,
    is_choice: tl.tensor,
    outputs: tl.tensor,
    NUM_OUTPUTS: tl.constexpr,
) -> None:
    """Adds any bias to `sums`, [output][choice], and stores them in `out`, [choice][output]."""
    is_output = outputs < NUM_OUTPUTS
    if bias_address != 0:
        bias = tl.load(pointer_at(bias_address, out.dtype.element_ty) + outputs, is_output, 0.0)
        sums += bias.to(tl.float32)[:, None]
    at = choice[None, :] * NUM_OUTPUTS + outputs[:, None]
    tl.store(out + at, sums, is_choice[None, :] & is_output[:, None])


@triton.jit(do_not_specialize=["num_rows"])
def dense_expert_matmul(
    x: tl.tensor,
    addresses: tl.tensor,
    counts: tl.tensor,
    choices: tl.tensor,
    out: tl.tensor,
    num_rows: int,
    NUM_OUTPUTS: tl.constexpr,
    NUM_INPUTS: tl.constexpr,
    CHOICES_PER_INPUT: tl.constexpr,
    OWN: tl.constexpr,
    BLOCK_OWN: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    DOT: tl.constexpr,
) -> None:
    """Multiplies each choice's input by its expert's matrix. One program for each tile.

    Choice c reads row c // CHOICES_PER_INPUT of `x`, and writes row c of `out`. `addresses` is
    [own expert][weights, bias]. An expert whose weights have the address 0 is left to the kernel of
    another format. The weights are the left operand, so that few rows need little padding.
    """
    output_tiles: tl.constexpr = (NUM_OUTPUTS + OUTPUTS - 1) // OUTPUTS
    expert, count, row_tile, output_tile = find_tile(counts, output_tiles, OWN, BLOCK_OWN, ROWS)
    address = tl.load(addresses + expert * 2, count > 0, 0)
    if address == 0:
        return
    places, inputs = row_tile * ROWS + tl.arange(0, ROWS), tl.arange(0, INPUTS)[None, :]
    choice = tl.load(choices + expert * num_rows + places, places < count, 0).to(tl.int64)
    outputs = output_tile * OUTPUTS + tl.arange(0, OUTPUTS)
    weights_at = pointer_at(address, x.dtype.element_ty) + outputs[:, None] * NUM_INPUTS + inputs
    x_at = x + (choice // CHOICES_PER_INPUT)[:, None] * NUM_INPUTS + inputs
    sums = tl.zeros([OUTPUTS, ROWS], tl.float32)
    for first in range(0, NUM_INPUTS, INPUTS):
        is_input = inputs < NUM_INPUTS - tl.multiple_of(first, INPUTS)
        weights = tl.load(weights_at + first, (outputs < NUM_OUTPUTS)[:, None] & is_input, 0.0)
        activations = tl.load(x_at + first, (places < count)[:, None] & is_input, 0.0)
        sums = tl.dot(weights.to(DOT), activations.to(DOT).T, sums, input_precision="ieee")
    bias_address = tl.load(addresses + expert * 2 + 1)
    store_tile(sums, bias_address, out, choice, places < count, outputs, NUM_OUTPUTS)


@triton.jit(do_not_specialize=["num_choices"])
def activate_choices(
    gate_up: tl.tensor,
    is_own: tl.tensor,
    out: tl.tensor,
    num_choices: int,
    alpha: float,
    limit: float,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_CHOICES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The gated activation of `ExpertsConfig`. One program for a tile of choices and columns."""
    choice = tl.program_id(0).to(tl.int64) * BLOCK_CHOICES + tl.arange(0, BLOCK_CHOICES)[:, None]
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    mask = (tl.load(is_own + choice, choice < num_choices, 0) != 0) & (columns < WIDTH)
    gates = gate_up + choice * 2 * WIDTH + columns
    gate = tl.load(gates, mask, 0.0).to(tl.float32)
    up = tl.load(gates + WIDTH, mask, 0.0).to(tl.float32)
    if ACTIVATION == "clamped_swiglu":
        # `tl.minimum` and `tl.maximum` could turn a NaN into the limit.
        gate = tl.where(gate > limit, limit, gate)
        up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
        result = gate * tl.sigmoid(gate * alpha) * (up + 1)
    elif ACTIVATION == "gelu":
        result = gelu(gate) * up
    else:
        result = gate * tl.sigmoid(gate) * up
    tl.store(out + choice * WIDTH + columns, result, mask)


@triton.jit(do_not_specialize=["has_residual"])
def sum_choices(
    results: tl.tensor,
    is_own: tl.tensor,
    weights: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    has_residual: int,
    PER_TOKEN: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_CHOICES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The weighted sum of a row's own choices, plus any residual. One program for some columns."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    ranks = tl.arange(0, BLOCK_CHOICES)[:, None]
    choice = row * PER_TOKEN + ranks
    is_summed = tl.load(is_own + choice, ranks < PER_TOKEN, 0) != 0
    terms = tl.load(results + choice * WIDTH + columns, is_summed & (columns < WIDTH), 0.0)
    sums = tl.sum(terms.to(tl.float32) * tl.load(weights + choice, is_summed, 0.0), 0)
    if has_residual:
        sums += tl.load(residual + row * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, sums, columns < WIDTH)
