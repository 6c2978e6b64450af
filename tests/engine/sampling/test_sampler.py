import math
from dataclasses import replace

import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from kvrelay.engine.sampling.cpu import CpuSampler
from kvrelay.engine.sampling.draw import noise, sample
from kvrelay.engine.sampling.params import SamplingParams
from tests.support.sampling import assert_each_row_gets_only_what_it_asked_for, varied_rows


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
    vocab_size, temperature, top_k, top_p, min_p
):
    logits, draws = logits_for(vocab_size, 2), 8000
    scores = TopKLogitsWarper(top_k or vocab_size)(None, logits / temperature)
    expected = MinPLogitsWarper(min_p)(None, TopPLogitsWarper(top_p)(None, scores)).softmax(-1)[0]
    params = SamplingParams(1, temperature, top_k, top_p, seed=3, min_p=min_p)
    tokens = sample(logits.expand(draws, -1), [params] * draws, list(range(draws)))
    counts = torch.tensor(tokens).bincount(minlength=vocab_size)
    assert counts[expected == 0].sum() == 0
    assert (counts[expected * draws > 15] > 0).all()
    assert ((counts - expected * draws).abs() <= 5 * (expected * draws).sqrt() + 1).all()


def test_a_token_does_not_depend_on_the_rest_of_the_batch():
    logits = torch.randn(40, 3000, generator=torch.Generator().manual_seed(1)) * 2
    ways = [(0, 0, 1), (1, 0, 1), (0.7, 500, 1), (3, 0, 0.95), (1, 20, 0.5)]
    all_params = [SamplingParams(1, *ways[row % 5], seed=row) for row in range(40)]
    alone = [sample(logits[row : row + 1], [all_params[row]], [row])[0] for row in range(40)]
    assert sample(logits, all_params, list(range(40))) == alone


def test_a_seed_gives_the_tokens_that_it_gave_in_earlier_releases():
    logits, all_params = varied_rows(12, 300)
    assert sample(logits, all_params, [7] * 12) == [
        27,
        181,
        86,
        69,
        299,
        84,
        51,
        219,
        11,
        77,
        228,
        77,
    ]


def test_a_forbidden_token_is_never_drawn():
    logits, all_params = varied_rows(200, 5000)
    all_params = [
        replace(params, min_p=[0, 0.05, 1][row % 3]) for row, params in enumerate(all_params)
    ]
    logits[:50, 1::2] = logits[50:100, 3:] = -math.inf
    tokens = sample(logits, all_params, [7] * 200)
    assert logits[range(200), tokens].isfinite().all()


def test_each_row_of_a_mixed_batch_gets_only_what_it_asked_for():
    assert_each_row_gets_only_what_it_asked_for(CpuSampler(), torch.arange(8.0))


def test_noise_depends_on_each_of_seed_choice_and_position():
    assert len(set(noise([(1, 0, 0), (0, 1, 0), (0, 0, 1), (0, 0, 0)]))) == 4


@pytest.mark.parametrize("temperature", [0, 1e-300, 1e-5])
def test_a_vanishing_temperature_is_greedy(temperature):
    logits = logits_for(100, 30)
    assert sample(logits, [SamplingParams(1, temperature)], [0]) == [int(logits.argmax())]
