"""Batches of logits and sampling parameters, for the samplers' tests."""

import math
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from kvrelay.engine.device.copies import wait_for_queued_work
from kvrelay.engine.sampling.noise import token_noise
from kvrelay.engine.sampling.params import NO_TOKEN, SamplingParams, SamplingState


def varied_rows(count, vocab_size):
    rng = random.Random(2)
    logits = torch.randn(count, vocab_size, generator=torch.Generator().manual_seed(2)) * 3
    ways = [0.3, 1, 4, 1e300], [0, 0, 1, 40, 700], [1, 1, 0.5, 0.97]
    with_ties = logits.bfloat16().float()
    return with_ties, [SamplingParams(1, *map(rng.choice, ways), seed=row) for row in range(count)]


def states_of(tokens, all_params):
    """A request for each of `all_params`, with `tokens` as its prompt and a slot of its own."""
    return [SamplingState(slot, tokens, len(tokens), p) for slot, p in enumerate(all_params)]


def sample_now(sampler, logits, requests):
    """The tokens, and the logprobs by row."""
    with torch.inference_mode():
        sampled = sampler.sample(logits.clone(), requests)
    wait_for_queued_work(logits.device)
    return sampled.read()


def assert_each_row_gets_only_what_it_asked_for(sampler, logits):
    """`logits` is one row of 0 to 7."""
    all_params = [
        SamplingParams(9),
        SamplingParams(9, stop_token_ids=frozenset({6, 7}), min_tokens=1, top_logprobs=2),
        SamplingParams(9, logit_bias=((2, 9.0),), top_logprobs=0),
        SamplingParams(9, temperature=5, min_p=1, top_logprobs=2),
    ]
    requests = states_of([0], all_params)
    requests[3].grammar_mask = SimpleNamespace(allowed=np.arange(8) < 4, accepts=False)
    tokens, logprobs = sample_now(sampler, logits.repeat(4, 1), requests)
    assert tokens == [7, 5, 2, 3]
    expected = torch.arange(8.0).log_softmax(-1)[[5, 2, 3]].tolist()
    assert set(logprobs) == {1, 2, 3}
    assert [logprobs[row].logprob for row in (1, 2, 3)] == pytest.approx(expected)
    assert [logprobs[row].top_ids for row in (1, 2, 3)] == [[7, 6], [], [7, 6]]


def key_that_gives(token, high, low):
    """A noise key under which the two words of the uniform number of `token` are these."""

    def unmix(word):
        word = (word ^ word >> 16) * pow(0xC2B2AE35, -1, 2**32) % 2**32
        word = (word ^ word >> 13 ^ word >> 26) * pow(0x85EBCA6B, -1, 2**32) % 2**32
        return word ^ word >> 16

    return np.array([-token % 2**32, unmix(high), unmix(low) ^ high], np.uint32)


def assert_extreme_noise_is_exact(draw, module, monkeypatch):
    """`draw(logits, all_params)` gives tokens, and takes its keys from `module.noise_keys`.

    Token 1 gets a chosen noise, and a logit just over or just under the one that it needs to win.
    """
    last = 2**32 - 1
    cases = [(0, 0), (0, 2**31), (1, 0), (2**28, 0), (2**29, 0), (last, 0), (last, last)]
    for high, low in cases:
        key = key_that_gives(1, high, low)
        monkeypatch.setattr(module, "noise_keys", lambda rows, key=key: np.stack([key] * len(rows)))
        noise = -math.log1p(-(high * 2**20 + (low >> 12) + 0.5) / 2**52)
        needed = math.log(noise / token_noise(key, np.zeros(1, np.uint32))[0])
        logits = torch.tensor([[0, needed - 1e-4], [0, needed + 1e-4]])
        assert draw(logits, [SamplingParams(1, 1.0)] * 2) == [0, 1], (high, low)


def assert_only_rows_of_numbers_give_a_token(draw):
    logits = torch.arange(600.0).repeat(6, 1) * 100
    logits[0, 3] = logits[1, -1] = math.nan
    logits[2, 300], logits[3], logits[4, 7:] = math.inf, -math.inf, -math.inf
    for temperature in (0, 1):
        tokens = draw(logits, [SamplingParams(1, temperature, top_k=9, top_p=0.9)] * 6, [0] * 6)
        assert tokens == [*[NO_TOKEN] * 4, 6, 599]


def assert_chi_squared_fits(counts, expected):
    """Pearson's test, at a significance of 1e-5. Bins that expect under five are merged."""
    rare = expected < 5
    counts, expected = (np.append(each[~rare], each[rare].sum()) for each in (counts, expected))
    counts, expected = counts[expected > 0], expected[expected > 0]
    statistic = ((counts - expected) ** 2 / expected).sum()
    halves = torch.tensor([max(len(counts) - 1, 1), statistic], dtype=torch.float64) / 2
    assert torch.special.gammaincc(*halves) > 1e-5
