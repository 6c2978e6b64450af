"""KV that leaves the GPU and comes back: HiSparse, and the host and storage tiers."""

from functools import partial

import pytest

from tests.support.engines import generate
from tests.support.models import random_tokens
from tests.support.quest import quest_logits
from tests.support.tiered import assert_tiers_keep_logits

pytestmark = pytest.mark.gpu


def test_hisparse_equals_the_masked_oracle(gpu, tiny):
    prompt_length, length, top_k = gpu.size((300, 40, 96), (100, 2, 64))
    engine = gpu.engine(tiny(), enable_hisparse=True, hisparse_top_k=top_k)
    [output] = generate(engine, [prompt := random_tokens(prompt_length, 0)], length)
    tiny().assert_greedy(prompt, output, length, quest_logits(tiny(), prompt, output, top_k))
    assert engine.swap_stats().swapped_bytes


@pytest.mark.slow
def test_deepseek_under_hisparse_equals_transformers(gpu, model_of):
    model = model_of("deepseek")
    prompt_length, length = gpu.size((100, 20), (30, 2))
    engine = gpu.engine(model, enable_hisparse=True)
    [output] = generate(engine, [prompt := random_tokens(prompt_length, 0)], length)
    model.assert_greedy(prompt, output, length)
    assert engine.swap_stats().swapped_bytes


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "deepseek", "gemma", "granite", "mistral"])
def test_logits_keep_their_bits_through_each_tier_and_a_restart(gpu, model_of, tmp_path, name):
    prompt = random_tokens(gpu.size(150, 18), "tiers")
    assert_tiers_keep_logits(partial(gpu.engine, model_of(name)), tmp_path, prompt)
