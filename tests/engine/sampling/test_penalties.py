import math
import random

import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor

from kvrelay.engine.sampling.params import SamplingParams, SamplingState
from kvrelay.engine.sampling.penalties import CpuPenalties

PROMPT, OUTPUT = [1, 2, 2, 9], [2, 3, 3, 3]
LOGITS = torch.linspace(-2, 2, 10).repeat(2, 1)


def penalized(**penalties):
    all_params = SamplingParams(9, **penalties), SamplingParams(9)
    requests = [SamplingState(0, PROMPT + OUTPUT, len(PROMPT), params) for params in all_params]
    row, neighbour = CpuPenalties().apply(LOGITS.clone(), requests)
    assert torch.equal(neighbour, LOGITS[1])
    return row


def test_repetition_equals_transformers():
    expected = RepetitionPenaltyLogitsProcessor(1.5)(torch.tensor([PROMPT + OUTPUT]), LOGITS[:1])
    torch.testing.assert_close(penalized(repetition_penalty=1.5), expected[0])


def test_frequency_and_presence_count_only_the_output():
    change = penalized(frequency_penalty=0.5, presence_penalty=-0.25) - LOGITS[0]
    torch.testing.assert_close(change, torch.tensor([0, 0, -0.25, -1.25, 0, 0, 0, 0, 0, 0]))


def test_counts_kept_between_steps_equal_those_that_another_worker_rebuilds():
    params = SamplingParams(999, frequency_penalty=0.3, presence_penalty=1, repetition_penalty=1.2)
    rng, penalties, logits = random.Random(0), CpuPenalties(), torch.linspace(-2, 2, 90)[None]
    request = SamplingState(0, list(PROMPT), len(PROMPT), params)
    for _ in range(60):
        request.tokens += rng.choices(range(90), k=rng.randrange(4))  # None: a step run again.
        rebuilt = CpuPenalties().apply(logits.clone(), [request])
        assert torch.equal(penalties.apply(logits.clone(), [request]), rebuilt)


@pytest.mark.parametrize("penalty", [1e-300, math.inf])
def test_no_repetition_penalty_makes_a_logit_infinite(penalty):
    assert (penalized(repetition_penalty=penalty) / 1e-5).isfinite().all()
