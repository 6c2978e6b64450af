"""The product of routed experts whose matrices are quantized, for every format of `matmul.py`."""

# mypy: disable-error-code="untyped-decorator"

import triton
import triton.language as tl

from kvrelay.engine.kernels.triton.expert_kernels import find_tile, pointer_at, store_tile
from kvrelay.engine.quantization.cuda.matmul import load_weights
from kvrelay.engine.quantization.cuda.packing import OUTPUT_MULTIPLE

_OUTPUT_MULTIPLE = tl.constexpr(OUTPUT_MULTIPLE)


@triton.jit(do_not_specialize=["num_rows"])
def quantized_expert_matmul(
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
    DECODE: tl.constexpr,
    BITS: tl.constexpr,
    BLOCK_SCALES: tl.constexpr,
    ZERO_POINTS: tl.constexpr,
    BF16: tl.constexpr,
    PACKED: tl.constexpr,
    NARROW: tl.constexpr,
) -> None:
    """Like `dense_expert_matmul`, with `addresses` as [own expert][codes, scales, zeros, bias]."""
    output_tiles: tl.constexpr = (NUM_OUTPUTS + OUTPUTS - 1) // OUTPUTS
    padded_outputs: tl.constexpr = NUM_OUTPUTS + -NUM_OUTPUTS % _OUTPUT_MULTIPLE.value
    expert, count, row_tile, output_tile = find_tile(counts, output_tiles, OWN, BLOCK_OWN, ROWS)
    addresses += expert * 4
    address = tl.load(addresses, count > 0, 0)
    if address == 0:
        return
    codes, zero_points = pointer_at(address, tl.int32), pointer_at(tl.load(addresses + 2), tl.int32)
    scales = pointer_at(tl.load(addresses + 1), tl.int32 if BLOCK_SCALES else tl.float32)
    places, inputs = row_tile * ROWS + tl.arange(0, ROWS), tl.arange(0, INPUTS)[None, :]
    choice = tl.load(choices + expert * num_rows + places, places < count, 0).to(tl.int64)
    x_at = x + (choice // CHOICES_PER_INPUT)[:, None] * NUM_INPUTS + inputs
    sums = tl.zeros([OUTPUTS, ROWS], tl.float32)
    for step in range((NUM_INPUTS + INPUTS - 1) // INPUTS):
        weights = load_weights(
            codes, scales, zero_points, step, output_tile * OUTPUTS, padded_outputs,
            DECODE, BITS, BLOCK_SCALES, ZERO_POINTS, BF16, PACKED, OUTPUTS, INPUTS,
        )  # fmt: skip
        if NARROW:  # Without PACKED the weights are float32, but the matrix cores want 16 bits.
            weights = weights.to(x.dtype.element_ty)
        mask = (places < count)[:, None] & (inputs < NUM_INPUTS - step * INPUTS)
        activations = tl.load(x_at + step * INPUTS, mask, 0.0).to(weights.dtype)
        sums = tl.dot(weights, activations.T, sums, input_precision="ieee")
    outputs = output_tile * OUTPUTS + tl.arange(0, OUTPUTS)
    if not BLOCK_SCALES:
        sums *= tl.load(scales + outputs, outputs < NUM_OUTPUTS, 0.0)[:, None]
    store_tile(sums, tl.load(addresses + 3), out, choice, places < count, outputs, NUM_OUTPUTS)
