"""The GPU's sampler against the CPU's, which tests/engine checks against transformers."""

import math
import random
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from kvrelay.engine.sampling.cpu import CpuSampler
from kvrelay.engine.sampling.params import NO_TOKEN, SamplingParams, SamplingState
from tests.support.sampling import (
    assert_each_row_gets_only_what_it_asked_for,
    assert_extreme_noise_is_exact,
    sample_now,
    states_of,
    varied_rows,
)

pytestmark = pytest.mark.gpu


def cuda_sampler(gpu, vocab_size, num_slots):
    from kvrelay.engine.sampling.cuda import CudaSampler

    return CudaSampler(vocab_size, num_slots, gpu.device)


def test_each_row_of_a_mixed_batch_gets_only_what_it_asked_for(gpu):
    logits = torch.arange(8, dtype=torch.bfloat16, device=gpu.device)
    assert_each_row_gets_only_what_it_asked_for(cuda_sampler(gpu, 8, 4), logits)


def test_a_seed_draws_the_same_token_as_on_a_cpu_and_never_a_forbidden_one(gpu):
    count, vocab_size = gpu.size(200, 16), 5000
    logits, all_params = varied_rows(count, vocab_size)
    logits[: count // 4, 1::2] = logits[count // 4 : count // 2, 3:] = -math.inf
    all_params = [replace(p, min_p=[0, 0.05, 1][row % 3]) for row, p in enumerate(all_params)]
    requests = states_of([0] * 7, all_params)
    tokens, _ = sample_now(cuda_sampler(gpu, vocab_size, count), logits.to(gpu.device), requests)
    assert tokens == sample_now(CpuSampler(), logits, requests)[0]
    assert logits[range(count), tokens].isfinite().all()


@pytest.mark.slow
def test_draws_from_a_large_vocabulary_differ_from_a_cpus_only_by_rounding(gpu):
    """Rounding changes a token only if two tokens all but tie, or if one is at top-p's cut."""
    count, vocab_size = gpu.size((400, 128_256), (4, 9000))
    logits, all_params = varied_rows(count, vocab_size)
    requests = states_of([0] * 7, all_params)
    tokens, _ = sample_now(cuda_sampler(gpu, vocab_size, count), logits.to(gpu.device), requests)
    differs = np.not_equal(tokens, sample_now(CpuSampler(), logits, requests)[0])
    assert differs.sum() <= count // 200


def test_the_smallest_and_the_largest_noise_are_exact(gpu, monkeypatch):
    from kvrelay.engine.sampling import cuda

    sampler = cuda_sampler(gpu, 2, 2)

    def draw(logits, all_params):
        return sample_now(sampler, logits.to(gpu.device), states_of([0], all_params))[0]

    assert_extreme_noise_is_exact(draw, cuda, monkeypatch)


def test_penalties_bias_and_masks_follow_the_cpus_as_requests_come_and_go(gpu):
    rng, vocab_size, num_slots = random.Random(0), 90, 6
    ours, reference = cuda_sampler(gpu, vocab_size, num_slots), CpuSampler()

    def new_request(slot):
        params = SamplingParams(
            999,
            temperature=rng.choice([0, 0, 0, 0.8]),
            seed=rng.randrange(99),
            frequency_penalty=rng.choice([0, 0.7, -0.2]),
            presence_penalty=rng.choice([0, 1]),
            repetition_penalty=rng.choice([1, 1.7, 0.8]),
            logit_bias=rng.choice([(), ((5, 2.0), (89, -1.5))]),
            stop_token_ids=frozenset({88, 89}),
            min_tokens=rng.choice([0, 4]),
        )
        request = SamplingState(slot, rng.choices(range(70, vocab_size), k=9), 6, params)
        if rng.random() < 0.3:
            allowed = np.array([rng.random() < 0.5 for _ in range(vocab_size)])
            request.grammar_mask = SimpleNamespace(allowed=allowed, accepts=rng.random() < 0.5)
        return request

    def check_step(batch):
        logits = torch.linspace(-2, rng.choice([-1, 2]), vocab_size).repeat(len(batch), 1)
        expected = sample_now(reference, logits, batch)
        assert sample_now(ours, logits.to(gpu.device), batch) == expected
        for request, token in zip(batch, expected[0], strict=True):
            request.tokens += [token] * rng.randrange(3)  # None: a step that is run again.

    requests = [new_request(slot) for slot in range(num_slots)]
    for _ in range(gpu.size(400, 20)):
        slot = rng.randrange(num_slots)
        requests[slot] = new_request(slot)
        batch = rng.sample(requests, rng.randint(1, num_slots))
        check_step(batch)
        if rng.random() < 0.3:  # The sampler reuses what it knows of an unchanged batch.
            check_step(batch)


@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_numbers_give_no_token(gpu, temperature):
    logits = torch.arange(8.0).repeat(4, 1)
    logits[0, 3], logits[1, 3], logits[2], logits[3, 7] = math.nan, math.inf, -math.inf, 1e4
    requests = states_of([0], [SamplingParams(9, temperature)] * len(logits))
    tokens, _ = sample_now(cuda_sampler(gpu, 8, 4), logits.to(gpu.device), requests)
    assert tokens == [NO_TOKEN, NO_TOKEN, NO_TOKEN, 7]
