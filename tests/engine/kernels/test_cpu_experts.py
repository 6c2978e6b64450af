"""Every build of the C++ kernel for routed experts, against the torch reference."""

from dataclasses import replace

import pytest
import torch

from kvrelay.common.model.config import ExpertsConfig
from kvrelay.engine.kernels.base import ExpertRouting
from kvrelay.engine.kernels.cpu.quantized import PackedMatrix, PaddedLinear, QuantizedLinear
from kvrelay.engine.kernels.reference.experts import TorchExperts
from tests.support.blocks import random_blocks

HIDDEN, WIDTH, COUNT = 64, 21, 12
PLAIN = ExpertsConfig((), COUNT, 4, WIDTH)
RULES = {
    "softmax": PLAIN,
    "unnormalized": replace(PLAIN, normalize=False, activation="gelu", per_token=1),
    "groups": replace(PLAIN, scoring="sigmoid", groups=4, groups_per_token=2, scale=2.5),
    "sigmoid": replace(PLAIN, scoring="sigmoid", normalize=False),
    "clamped": replace(PLAIN, activation="clamped_swiglu", swiglu_alpha=1.7, swiglu_limit=1.0),
}


def experts_of(kernels, config, own=range(COUNT)):
    """The kernel and the reference, on the same matrices. Every third expert is quantized."""
    torch.manual_seed(1)
    routing = ExpertRouting(config, own, HIDDEN, WIDTH, torch.randn(COUNT) / 4, torch.rand(COUNT))
    gate_ups = [
        kernels.linear(torch.randn(2 * WIDTH, HIDDEN) / 6, torch.randn(2 * WIDTH)) for _ in own
    ]
    downs = [kernels.linear(torch.randn(HIDDEN, WIDTH), torch.randn(HIDDEN)) for _ in own]
    for at in range(0, len(own), 3):
        matrix = PackedMatrix(kernels, HIDDEN, [random_blocks("Q4_0", HIDDEN, 32)[0]])
        downs[at] = PaddedLinear(QuantizedLinear(kernels, [matrix], None), 5, 32 - 5 - WIDTH)
    return kernels.experts(routing, gate_ups, downs), TorchExperts(routing, gate_ups, downs)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("own", [range(COUNT), range(7, 9)], ids=str)
def test_the_experts_equal_torch(make_kernels, rule, own):
    ours, reference = experts_of(make_kernels(), RULES[rule], own)
    for rows in (1, 3, 70):
        x, residual = torch.randn(2, rows, HIDDEN)
        logits = torch.randn(rows, COUNT).round(decimals=1)  # Some experts tie.
        for added in (None, residual):
            expected = reference(x, logits, None if added is None else added.clone())
            torch.testing.assert_close(ours(x, logits, added), expected, atol=1e-3, rtol=1e-4)


def test_a_row_has_the_same_bits_in_any_batch_and_with_any_threads(make_kernels):
    x, logits = torch.randn(90, HIDDEN), torch.randn(90, COUNT)
    results = []
    for chunk, threads in ((90, 1), (90, 2), (1, 2), (7, 5)):
        experts, _ = experts_of(make_kernels(threads), PLAIN)
        parts = zip(x.split(chunk), logits.split(chunk), strict=True)
        results.append(torch.cat([experts(*part, None) for part in parts]))
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.parametrize("rule", RULES)
def test_a_row_of_nan_stays_nan_and_spoils_no_other_row(make_kernels, rule):
    experts, _ = experts_of(make_kernels(), RULES[rule])
    x, logits = torch.randn(3, HIDDEN), torch.randn(3, COUNT)
    x[1] = logits[1] = torch.nan
    assert experts(x, logits, None).isnan().sum(1).tolist() == [0, HIDDEN, 0]
