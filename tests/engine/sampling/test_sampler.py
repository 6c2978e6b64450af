import math
from dataclasses import replace

import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from kvrelay.engine.kernels.choose import cpu_kernels
from kvrelay.engine.sampling import draw as reference
from kvrelay.engine.sampling.cpu import CpuSampler
from kvrelay.engine.sampling.cpu_kernel import draw_for
from kvrelay.engine.sampling.params import SamplingParams
from tests.support.needs import need_compiler
from tests.support.sampling import (
    assert_chi_squared_fits,
    assert_each_row_gets_only_what_it_asked_for,
    assert_extreme_noise_is_exact,
    assert_only_rows_of_numbers_give_a_token,
    varied_rows,
)


@pytest.fixture
def kernel():
    need_compiler()
    return draw_for(cpu_kernels("auto", 1))


@pytest.fixture(params=["reference", "kernel"])
def sample(request):
    return request.getfixturevalue("kernel") if request.param == "kernel" else reference.sample


def logits_for(vocab_size, spread):
    return torch.randn(1, vocab_size, generator=torch.Generator().manual_seed(0)) * spread


@pytest.mark.parametrize(
    ("vocab_size", "temperature", "top_k", "top_p", "min_p"),
    [
        (50, 1.0, 0, 1.0, 0),
        (50, 0.5, 0, 1.0, 0),
        (50, 1.5, 5, 1.0, 0),
        (50, 1.0, 0, 0.7, 0),
        (50, 2.0, 10, 0.6, 0),
        (50, 1.0, 999, 1e-6, 0),
        (1000, 8.0, 0, 0.6, 0),  # Its cut lies past the tokens that are sorted first.
        (50, 2.0, 0, 1.0, 0.2),
        (50, 2.0, 20, 0.9, 0.3),
    ],
)
def test_tokens_follow_the_distribution_of_transformers(
    sample, vocab_size, temperature, top_k, top_p, min_p
):
    logits, draws = logits_for(vocab_size, 2), 4000
    scores = TopKLogitsWarper(top_k or vocab_size)(None, logits / temperature)
    expected = MinPLogitsWarper(min_p)(None, TopPLogitsWarper(top_p)(None, scores)).softmax(-1)[0]
    params = SamplingParams(1, temperature, top_k, top_p, seed=3, min_p=min_p)
    tokens = sample(logits.expand(draws, -1), [params] * draws, list(range(draws)))
    counts = torch.tensor(tokens).bincount(minlength=vocab_size)
    assert counts[expected == 0].sum() == 0
    assert (counts[expected * draws > 15] > 0).all()
    assert_chi_squared_fits(counts.numpy(), expected.numpy() * draws)


def test_the_unlikely_tokens_of_a_large_vocabulary_get_their_share(kernel):
    """Each token but the first has a probability of about a millionth."""
    logits, draws = torch.zeros(1, 250_001), 1500
    logits[0, 0] = math.log(750_000)
    params = [SamplingParams(1, 1.0)]
    tokens = torch.tensor([kernel(logits, params, [position])[0] for position in range(draws)])
    counts = ((tokens + 49_999) // 50_000).bincount(minlength=6)
    assert_chi_squared_fits(counts.numpy(), torch.tensor([0.75, *[0.05] * 5]).numpy() * draws)


def test_the_smallest_and_the_largest_noise_are_exact(monkeypatch):
    def draw(logits, all_params):
        return reference.sample(logits, all_params, [0, 0])

    assert_extreme_noise_is_exact(draw, reference, monkeypatch)


def test_similar_distributions_agree_far_more_often_than_through_the_inverse_cdf(sample):
    generator, draws = torch.Generator().manual_seed(0), 400
    target = torch.randn(draws, 2000, generator=generator) * 2
    draft = target + torch.randn(draws, 2000, generator=generator) * 0.5
    padded = torch.nn.functional.pad(draft, (0, 48), value=-math.inf)
    params, positions = [SamplingParams(1, 1.0)] * draws, list(range(draws))
    ours = [torch.tensor(sample(logits, params, positions)) for logits in (target, draft, padded)]
    assert ours[1].equal(ours[2])
    points = torch.rand(draws, 1, generator=generator)
    by_cdf = [torch.searchsorted(x.softmax(-1).cumsum(-1), points) for x in (target, draft)]
    assert (ours[0] == ours[1]).sum() > 0.65 * draws > 2 * (by_cdf[0] == by_cdf[1]).sum()


def test_a_token_does_not_depend_on_the_rest_of_the_batch(sample):
    logits = torch.randn(40, 3000, generator=torch.Generator().manual_seed(1)) * 2
    ways = [(0, 0, 1), (1, 0, 1), (0.7, 500, 1), (3, 0, 0.95), (1, 20, 0.5)]
    all_params = [SamplingParams(1, *ways[row % 5], seed=row) for row in range(40)]
    alone = [sample(logits[row : row + 1], [all_params[row]], [row])[0] for row in range(40)]
    assert sample(logits, all_params, list(range(40))) == alone


def test_a_seed_keeps_giving_the_same_tokens(sample):
    """If these tokens change, the changelog needs an upgrade step."""
    logits, all_params = varied_rows(12, 300)
    expected = [27, 193, 123, 69, 260, 276, 51, 299, 262, 200, 228, 180]
    assert sample(logits, all_params, [7] * 12) == expected


def test_a_forbidden_token_is_never_drawn(sample):
    logits, all_params = varied_rows(200, 5000)
    all_params = [
        replace(params, min_p=[0, 0.05, 1][row % 3]) for row, params in enumerate(all_params)
    ]
    logits[:50, 1::2] = logits[50:100, 3:] = -math.inf
    tokens = sample(logits, all_params, [7] * 200)
    assert logits[range(200), tokens].isfinite().all()


def test_each_row_of_a_mixed_batch_gets_only_what_it_asked_for(sample):
    assert_each_row_gets_only_what_it_asked_for(CpuSampler(sample), torch.arange(8.0))


def test_only_rows_of_numbers_give_a_token():
    assert_only_rows_of_numbers_give_a_token(reference.sample)


@pytest.mark.parametrize("temperature", [0, 1e-300, 1e-5])
def test_a_vanishing_temperature_is_greedy(sample, temperature):
    logits = logits_for(100, 30)
    assert sample(logits, [SamplingParams(1, temperature)], [0]) == [int(logits.argmax())]
