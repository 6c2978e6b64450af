"""Random Gated DeltaNet problems, for comparing a kernel with the torch version."""

from itertools import accumulate

import torch

from kvrelay.common.model.config import RecurrentConfig
from kvrelay.engine.kernels.base import DeltaNetWeights, RecurrenceInputs

LAYER = 1
QWEN3_5 = RecurrentConfig((0,), 32, 128, 16, 128, 4, kind="delta_net")


def delta_net_step(shape, sequences, dtype, device):
    """The inputs of a step of `sequences`, (rows, source, target), and `delta_net`'s arguments.

    All of the pool but the sources' states in `LAYER` holds NaN.
    """
    torch.manual_seed(0)
    counts, sources, targets = zip(*sequences, strict=True)
    items = shape.conv_state_items + shape.width * shape.state_size
    pool = torch.full((max(sources + targets) + 2, 2, items), torch.nan, device=device)
    for source in {source for source in sources if source >= 0}:
        pool[source, LAYER].normal_()
    lists = [0, *accumulate(counts)], sources, targets
    inputs = RecurrenceInputs(pool, *(torch.tensor(x, device=device).int() for x in lists), counts)
    weights = DeltaNetWeights(
        shape,
        taps=torch.randn(shape.taps, shape.channels, device=device) / 2,
        step_bias=torch.randn(shape.heads, device=device),
        rates=-torch.logspace(-3, 2, shape.heads, device=device),  # From slow to instant decay.
        norm_weight=torch.randn(shape.head_dim, device=device),
        norm_eps=1e-4,
    )
    widths = shape.width + shape.channels, 2 * shape.heads
    projected, controls = (torch.randn(sum(counts), n, device=device).to(dtype) for n in widths)
    return inputs, (LAYER, weights, projected, controls)
