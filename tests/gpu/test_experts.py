"""The Triton kernels for routed experts against the plain torch version."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from tests.support.experts import RULES, SOFTMAX, dense_matrix, expert_layers
from tests.support.marks import quick_only_for, slow

pytestmark = pytest.mark.gpu

# Of the largest error, in units of the outputs' root mean square.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 0.15}


def compare(gpu, config, num_rows, dtype=torch.float32, logits=None, hidden=96, **layer):
    ours, reference = expert_layers(config, dtype, gpu.device, hidden, **layer)
    for rows in num_rows:
        x, residual = torch.randn(2, rows, hidden, device=gpu.device).to(dtype)
        residual = residual / 8 if rows % 2 else None
        scores = (torch.randn(rows, config.count) if logits is None else logits).to(gpu.device)
        expected = reference(x.float(), scores, residual.float().clone() if rows % 2 else None)
        out = ours(x, scores, residual)
        assert out.dtype == dtype
        limit = TOLERANCES[dtype] * float(expected.nan_to_num().square().mean().sqrt())
        torch.testing.assert_close(out.float(), expected, atol=limit, rtol=0, equal_nan=True)


@pytest.mark.parametrize("rule", quick_only_for(["gpt_oss", "deepseek"], RULES))
def test_each_routing_rule_and_activation_equals_torch(gpu, rule):
    compare(gpu, RULES[rule], gpu.size([1, 2, 7, 300], [5]), biases=rule == "gpt_oss")


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_each_tile_equals_torch_on_a_ranks_slice_of_any_width(gpu, dtype):
    config = replace(SOFTMAX, count=2, per_token=2, width=gpu.size(203, 35))
    compare(gpu, config, gpu.size([1, 9, 33, 700], [1, 9, 33]), dtype, hidden=136, biases=True)


def test_an_expert_that_every_row_chooses_takes_several_tiles(gpu):
    logits = torch.randn(gpu.size(1000, 18), 3) + torch.tensor([0, 50, 0])
    compare(gpu, replace(SOFTMAX, count=3, per_token=2), [len(logits)], logits=logits, hidden=32)


@pytest.mark.parametrize("own", [range(3, 6), slow(range(0, 1)), slow(range(7, 9))], ids=str)
def test_a_rank_adds_only_its_own_experts(gpu, own):
    compare(gpu, RULES["deepseek"], gpu.size([50, 301], [5]), own=own, hidden=32)


@pytest.mark.parametrize("scoring", ["softmax", slow("sigmoid")])
def test_a_tie_goes_to_the_lower_expert_and_a_nan_stays_in_its_row(gpu, scoring):
    config = replace(RULES["deepseek"], scoring=scoring)
    logits = torch.tensor([[0.0] * 9, [torch.nan] * 9, [0, 1, 0, 1, 0, 1, 1, 0, 1]])
    # Without a bias for the choice, equal logits tie.
    with mock.patch("tests.support.experts.choice_bias", return_value=None):
        compare(gpu, config, [3], logits=logits, hidden=32)


@pytest.mark.parametrize(
    "dtype", [torch.float32, slow(torch.float16), slow(torch.bfloat16)], ids=str
)
def test_experts_of_every_weight_format_in_one_layer_equal_torch(gpu, dtype):
    from tests.engine.quantization.quantization_checks import STORED

    names = ["int8 channel", "int4", "fp8 channel", "fp8 block", "int4 zero points", "mxfp4"]
    makers = [dense_matrix, *(STORED[name][0] for name in names)]
    # The clamp keeps the activations of large weights within float16.
    config = replace(RULES["gpt_oss"], count=len(makers), per_token=1, width=gpu.size(288, 32))
    ours, reference = expert_layers(
        config, dtype, gpu.device, gpu.size(544, 160), makers=makers, biases=True
    )
    for repeats in gpu.size([1, 20, 200], [1]):
        logits = torch.eye(len(makers), device=gpu.device).repeat(repeats, 1)
        x = (torch.randn(len(logits), gpu.size(544, 160), device=gpu.device) / 16).to(dtype)
        expected = reference(x.float(), logits, None)
        errors = (ours(x, logits, None) - expected).norm(dim=1) / expected.norm(dim=1)
        assert errors.max() < TOLERANCES[dtype] / 3, errors[: len(makers)]


@pytest.mark.slow
def test_512_experts_equal_torch(gpu):
    config = replace(SOFTMAX, count=512, per_token=10, width=16)
    compare(
        gpu,
        config,
        gpu.size([1, 64, 4097], [1]),
        gpu.size(torch.bfloat16, torch.float32),
        hidden=32,
    )
