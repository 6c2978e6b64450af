"""Batches of logits and sampling parameters, for the samplers' tests."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from kvrelay.engine.device.copies import wait_for_queued_work
from kvrelay.engine.sampling.params import SamplingParams, SamplingState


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
