"""PP and TP, with a thread for each rank. `cluster/test_shapes.py` has the processes."""

from unittest import mock

import pytest
import torch

from kvrelay.common.config.settings import EngineSettings
from kvrelay.common.errors import ConfigError
from kvrelay.common.model.sharding import shard_for_rank
from kvrelay.common.model.source import read_config
from kvrelay.engine.kernels.reference.kernels import TorchKernels
from tests.support.engines import generate, logits_of, make_engine
from tests.support.marks import slow
from tests.support.models import random_tokens
from tests.support.needs import need_compiler

PROMPTS = [random_tokens(length, 0) for length in (1, 2, 17, 34, 100)]


@pytest.mark.parametrize(
    ("family", "changes", "shape"),
    [
        ("llama", {}, {"pp_size": 3}),
        ("llama", {}, {"pp_size": 2, "pp_layer_partition": "2,1", "tp_size": 2}),
        slow("llama", {"attention_bias": True, "mlp_bias": True}, {"tp_size": 4}),
        ("llama", {"num_key_value_heads": 3, "tie_word_embeddings": True}, {"tp_size": 2}),
        ("mistral", {"sliding_window": 70}, {"pp_size": 2, "cpu_kernels": "torch"}),
        slow("qwen2", {}, {"tp_size": 2, "cpu_kernels": "torch"}),
        slow("qwen3", {}, {"pp_size": 2, "tp_size": 2}),
        slow("deepseek_v32", {}, {"pp_size": 2, "tp_size": 4}),
    ],
    ids=str,
)
def test_any_shape_equals_transformers_also_under_retraction(tiny, family, changes, shape):
    model = tiny(family, **changes)
    engine = make_engine(model, chunked_prefill_size=16, max_total_tokens=256, **shape)
    for prompt, output in zip(PROMPTS, generate(engine, PROMPTS, 60), strict=True):
        model.assert_greedy(prompt, output, 60)
    assert engine.scheduler.totals.retractions


@pytest.mark.parametrize(
    ("family", "tp_size"), [("llama", 1), slow("llama", 4), ("deepseek_v32", 2)]
)
def test_bfloat16_logits_keep_their_bits_at_one_tp_size(tiny, family, tp_size):
    need_compiler()
    same = {"dtype": "bfloat16", "tp_size": tp_size}
    whole = make_engine(tiny(family), **same)
    alone = [logits_of(whole, [prompt], 6)[1][0] for prompt in PROMPTS]
    staged = make_engine(tiny(family), pp_size=2, chunked_prefill_size=7, page_size=5, **same)
    for one, other in zip(alone, logits_of(staged, PROMPTS, 6)[1], strict=True):
        assert torch.equal(torch.stack(one), torch.stack(other))


def test_the_ranks_together_hold_each_large_weight_once(tiny):
    linear, counts = TorchKernels.linear, []

    def counting(kernels, weight, bias):
        counts.append(weight.untyped_storage().nbytes() // weight.itemsize)
        return linear(kernels, weight, bias)

    with mock.patch.object(TorchKernels, "linear", counting):
        generate(make_engine(tiny(), pp_size=3, tp_size=2, cpu_kernels="torch"), PROMPTS[:1], 1)
    assert sum(counts) == sum(p.numel() for p in tiny().oracle.parameters() if p.dim() > 1)


def test_chunks_and_streams_fill_the_stages(tiny):
    engine = make_engine(tiny(), pp_size=3, chunked_prefill_size=10)
    launch, seen = engine.runner.launch, []

    def watched_launch(scheduled):
        seen.append((len(engine.scheduler.in_flight), len(scheduled.slots)))
        launch(scheduled)

    engine.runner.launch = watched_launch
    generate(engine, [random_tokens(101, 1)], 1)
    assert seen == [(1, 1), (2, 1), *[(3, 1)] * 8, (1, 1)]
    seen.clear()
    generate(engine, [[token] for token in range(6)], 5)
    assert seen[:12] == [(1, 2), (2, 2), *[(3, 2)] * 10]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"pp_size": 4}, "more than the model's 3 layers"),
        ({"tp_size": 3}, "2 KV heads, or a multiple"),
        ({"tp_size": 8}, "up to its 6 query heads"),
        ({"pp_size": 2, "pp_layer_partition": "3,0"}, "2 positive numbers"),
        ({"pp_size": 2, "pp_layer_partition": "1,one"}, "2 positive numbers"),
    ],
)
def test_a_shape_that_the_model_cannot_take_is_refused(tiny, settings, message):
    with pytest.raises(ConfigError, match=message):
        shard_for_rank(read_config(tiny().folder / "config.json"), EngineSettings(**settings), 0)
