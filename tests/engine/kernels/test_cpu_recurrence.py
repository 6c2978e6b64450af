"""Every build of the C++ kernels for Mamba-2 and Gated DeltaNet, against the torch reference."""

from itertools import accumulate

import pytest
import torch

from kvrelay.cache.layout import NO_PAGE
from kvrelay.common.model.config import RecurrentConfig
from kvrelay.engine.kernels.base import DeltaNetWeights, MambaWeights, RecurrenceInputs
from kvrelay.engine.kernels.reference.kernels import TorchKernels

LAYER = 1


def mamba_weights(heads, dim, groups, state_size, taps, limit=(0, torch.inf)):
    shape = RecurrentConfig((), heads, dim, groups, state_size, taps, limit)
    convolution = torch.randn(taps, shape.channels) / 2, torch.randn(shape.channels)
    rates = -torch.logspace(-3, 3, heads)
    return MambaWeights(shape, *convolution, torch.randn(heads), rates, torch.randn(heads))


def delta_net_weights(heads, dim, groups, state_size, taps, interleaved=False):
    sizes = heads, dim, groups, state_size, taps
    shape = RecurrentConfig((), *sizes, kind="delta_net", has_interleaved_groups=interleaved)
    taps, rates = torch.randn(taps, shape.channels) / 2, -torch.logspace(-3, 3, heads)
    return DeltaNetWeights(shape, taps, torch.randn(heads), rates, torch.randn(dim), 1e-3)


def scan(kernels, weights, pool, projected, *sequences):
    """Each sequence is its number of rows, its source and its target."""
    counts, *pages = zip(*sequences, strict=True)
    tables = (torch.tensor(x, dtype=torch.int32) for x in ([0, *accumulate(counts)], *pages))
    recurrence = kernels.recurrence(RecurrenceInputs(pool, *tables, counts))
    if isinstance(weights, MambaWeights):
        return recurrence.mamba(LAYER, weights, projected)
    parts = projected.tensor_split([-2 * weights.shape.heads], 1)
    return recurrence.delta_net(LAYER, weights, *(part.contiguous() for part in parts))


def projection(shape, rows):
    controls = shape.heads * (1 if shape.kind == "mamba2" else 2)
    return torch.randn(rows, shape.width + shape.channels + controls)


@pytest.mark.parametrize(
    ("make_weights", "sizes"),
    [
        (mamba_weights, (6, 103, 2, 5, 4)),
        (mamba_weights, (2, 64, 1, 16, 2, (0.3, 0.9))),
        (mamba_weights, (3, 1, 3, 1, 1)),
        (delta_net_weights, (6, 103, 2, 5, 4)),
        (delta_net_weights, (4, 64, 2, 16, 2, True)),
        (delta_net_weights, (3, 1, 3, 1, 1)),
    ],
)
def test_the_scan_equals_torch_and_writes_only_its_targets(make_kernels, make_weights, sizes):
    weights = make_weights(*sizes)
    before = torch.randn(7, 3, weights.shape.state_items)
    before[[1, 3, 4, 5, 6]] = torch.nan
    sequences = [(1, 0, 0), (140, 2, 1), (2, NO_PAGE, 3), (1, 2, 4), (1, NO_PAGE, 5)]
    projected, pools = projection(weights.shape, 145), [before.clone(), before.clone()]
    outputs = [
        scan(kernels, weights, pool, projected, *sequences)
        for kernels, pool in zip((make_kernels(), TorchKernels(torch.float32)), pools, strict=True)
    ]
    torch.testing.assert_close(*outputs, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(*pools, atol=1e-4, rtol=1e-4, equal_nan=True)
    changed = (pools[0].view(torch.int32) != before.view(torch.int32)).any(-1)
    assert changed.nonzero().tolist() == [[page, LAYER] for page in (0, 1, 3, 4, 5)]


@pytest.mark.parametrize("make_weights", [mamba_weights, delta_net_weights])
def test_the_scan_has_the_same_bits_for_any_chunks_and_threads(make_kernels, make_weights):
    weights = make_weights(4, 72, 2, 8, 4)
    projected, results = projection(weights.shape, 40), []
    for chunk, threads in ((40, 1), (1, 2), (2, 3), (17, 2)):
        kernels, pool = make_kernels(threads), torch.zeros(41, 2, weights.shape.state_items)
        parts = [
            scan(kernels, weights, pool, rows, (len(rows), turn - 1, turn))
            for turn, rows in enumerate(projected.split(chunk))
        ]
        results.append(torch.cat([*map(torch.flatten, parts), pool[len(parts) - 1, LAYER]]))
    assert all(torch.equal(result, results[0]) for result in results)
