"""HiSparse and DeepSeek in one engine. `decode/test_ways_in.py` has the ways into decoding."""

import pytest
import torch

from kvrelay.common.errors import ConfigError
from kvrelay.engine.kernels.reference.kernels import TorchKernels
from kvrelay.engine.step import RequestSpan
from tests.support.engines import generate, logits_of, make_engine
from tests.support.marks import slow
from tests.support.models import NEAR_TIE, random_tokens
from tests.support.needs import need_compiler
from tests.support.quest import quest_logits

# With 70 outputs: within the selection, past it, past a buffer, and past both from the start.
PROMPTS = [random_tokens(length, 0) for length in (1, 17, 81, 130, 290)]
YARN = {
    "rope_type": "yarn",
    "rope_theta": 10000.0,
    "factor": 4.0,
    "original_max_position_embeddings": 512,
    "mscale": 1.0,
    "mscale_all_dim": 0.7,
}


def sparse_engine(model, top_k=None, buffer=None, **settings):
    sizes = {"hisparse_top_k": top_k, "hisparse_device_buffer_size": buffer}
    settings = {"chunked_prefill_size": 48, "hisparse_host_tokens": 4096, **sizes, **settings}
    return make_engine(model, enable_hisparse=True, **settings)


def assert_same_bits(rows, other_rows):
    for one, other in zip(rows, other_rows, strict=True):
        assert torch.equal(torch.stack(one), torch.stack(other))


def assert_clean(engine, *, retracted):
    allocator = engine.scheduler.kv_cache.residency.allocator
    assert (allocator.num_free, engine.scheduler.totals.handed_back) == (allocator.num_pages, 0)
    assert bool(engine.scheduler.totals.retractions) == retracted
    assert min(engine.swap_stats()) > 0


@pytest.mark.parametrize("shape", [{}, {"pp_size": 2, "max_total_tokens": 480}], ids=str)
def test_with_a_top_k_over_the_context_it_has_the_bits_of_dense(tiny, shape):
    need_compiler()
    engine = sparse_engine(tiny(), 400, 400, dtype="bfloat16", **shape)
    dense = make_engine(tiny(), dtype="bfloat16")
    assert_same_bits(logits_of(engine, PROMPTS, 70)[1], logits_of(dense, PROMPTS, 70)[1])
    assert_clean(engine, retracted=bool(shape))


@pytest.mark.parametrize(
    ("top_k", "buffer", "settings"),
    [
        (96, 96, {}),
        (96, 144, {"cpu_kernels": "torch"}),
        (160, 1024, {}),
        (96, 192, {"max_total_tokens": 320}),
        slow(96, 192, {"max_total_tokens": 320, "pp_size": 3}),
        slow(96, 96, {"tp_size": 2, "pp_size": 2}),
        (35, 40, {"page_size": 5}),
    ],
    ids=str,
)
def test_a_smaller_top_k_equals_masked_attention(tiny, top_k, buffer, settings):
    engine, size = sparse_engine(tiny(), top_k, buffer, **settings), settings.get("page_size", 16)
    for prompt, output, rows in zip(PROMPTS, *logits_of(engine, PROMPTS, 70), strict=True):
        masked = quest_logits(tiny(), prompt, output, top_k, size)
        tiny().assert_greedy(prompt, output, 70, masked)
        torch.testing.assert_close(torch.stack(rows), masked, atol=NEAR_TIE, rtol=0)
    assert (masked - tiny().logits(prompt, output)).abs().max() > 0.1, "the mask changed nothing"
    assert_clean(engine, retracted="max_total_tokens" in settings)


@pytest.mark.parametrize(
    ("top_k", "cuts"), [(48, [9]), slow(48, [1, 8, 9, 120]), slow(160, [1, 8, 9, 120])], ids=str
)
def test_a_replay_has_the_bits_of_the_uninterrupted_run_and_caches_no_lossy_page(tiny, top_k, cuts):
    need_compiler()
    prompt, same = random_tokens(200, 1), {"dtype": "bfloat16"}
    first = sparse_engine(tiny(), top_k, top_k, **same)
    [output], [rows] = logits_of(first, [prompt], 150)
    for done in cuts:
        second = sparse_engine(tiny(), top_k, 2 * top_k, pp_size=2, **same)
        # The other stream's steps run the last layer, which steps of a replay alone leave out.
        [again, _], [later, _] = logits_of(second, [prompt, [1]], 150, output[:done])
        assert again == output
        assert_same_bits([later], [rows[done:]])
        for engine in (first, second):
            assert engine.scheduler.kv_cache.cache.cached_length(prompt + output, None) == 192


@pytest.mark.parametrize("kernels", ["auto", "torch"])
@pytest.mark.parametrize("changes", [{}, {"rope_parameters": YARN, "attention_bias": True}])
def test_deepseek_equals_transformers(tiny, kernels, changes):
    model = tiny("deepseek_v32", **changes)
    engine = make_engine(model, cpu_kernels=kernels, chunked_prefill_size=48)
    for prompt, output in zip(PROMPTS, generate(engine, PROMPTS, 12), strict=True):
        model.assert_greedy(prompt, output, 12)


@pytest.mark.parametrize(
    ("buffer", "settings"),
    [(24, {}), slow(60, {"pp_size": 2, "page_size": 4, "max_total_tokens": 132})],
    ids=str,
)
def test_with_its_own_indexer_deepseek_loses_nothing(tiny, buffer, settings):
    need_compiler()
    model, prompts = tiny("deepseek_v32"), PROMPTS[:4]
    engine = sparse_engine(model, None, buffer, dtype="bfloat16", **settings)
    dense = make_engine(model, dtype="bfloat16")
    outputs, rows = logits_of(engine, prompts, 70)
    assert_same_bits(rows, logits_of(dense, prompts, 70)[1])
    assert_clean(engine, retracted=bool(settings))
    assert engine.scheduler.kv_cache.cache.cached_length(prompts[3] + outputs[3], None) >= 192


def test_a_rank_never_decodes_without_a_hot_buffer(tiny):
    with pytest.raises(RuntimeError, match="has no hot buffer"):
        sparse_engine(tiny(), 96).runner._stage.run([RequestSpan("stray", 5, 6, [0], samples=True)])


@pytest.mark.parametrize(
    ("family", "changes", "settings", "message"),
    [
        ("llama", {}, {"top_k": 32}, "at least 3 pages"),
        ("llama", {}, {"top_k": 96, "buffer": 64}, "less than the top k"),
        ("mistral", {"sliding_window": 20}, {}, "sliding windows"),
        ("deepseek_v32", {}, {"top_k": 96}, "its own top 24"),
    ],
)
def test_what_cannot_work_is_refused_by_name(tiny, family, changes, settings, message):
    with pytest.raises(ConfigError, match=message):
        sparse_engine(tiny(family, **changes), **settings)


def test_a_float32_gate_stays_float32_among_bfloat16_activations():
    x, gate = torch.randn(3, 64).bfloat16(), torch.randn(5, 64)
    assert torch.equal(TorchKernels(torch.bfloat16).linear(gate, None)(x), x.float() @ gate.T)
