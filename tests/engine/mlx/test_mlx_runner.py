"""The MLX runner alone, against transformers and against the CPU's runner."""

import random
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from kvrelay.engine.sampling.cpu import CpuSampler
from kvrelay.engine.sampling.params import SamplingParams
from kvrelay.engine.scheduler import scheduler
from kvrelay.engine.scheduler.batch import ForwardMode, classify
from kvrelay.engine.scheduler.request import Request
from kvrelay.engine.step import RequestSpan
from tests.support.engines import generate, make_engine
from tests.support.marks import quick_only_for
from tests.support.models import VOCAB_SIZE, random_tokens, retrained

LOOPS = pytest.mark.parametrize("overlap", ["off", "on"])
CHUNK = 16
PROMPTS = [random_tokens(length, "mlx") for length in (1, 2, 17, 18, 45)]
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
MODELS = {
    "llama": {},
    "mistral": {"family": "mistral", "sliding_window": 21},
    "qwen2": {"family": "qwen2"},
    "qwen3": {"family": "qwen3"},
    "tied": {"tie_word_embeddings": True},
    "yarn": {"rope_parameters": YARN | {"rope_theta": 10000.0}},
    "two groups": {
        "family": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 21,
        "max_window_layers": 1,
    },
}


def on_mlx(model, overlap="auto", **settings):
    settings = {"chunked_prefill_size": CHUNK, **settings}
    return make_engine(model, device="mlx", overlap_schedule=overlap, **settings)


def assert_greedy(model, engine, prompts, length):
    for prompt, output in zip(prompts, generate(engine, prompts, length), strict=True):
        model.assert_greedy(prompt, output, length)


def run(engine, *requests):
    for request in requests:
        engine.scheduler.add(request)
    while not all(request.finish_reason for request in requests):
        engine.scheduler.start_queued_requests()
        assert engine.run_batch() is not None
    return requests


@pytest.mark.parametrize("name", MODELS)
def test_greedy_output_equals_transformers_and_again_from_the_prefix_cache(tiny, name):
    engine = on_mlx(model := tiny(**MODELS[name]))
    assert (engine.info.device, engine.overlapped) == ("mlx", True)
    assert_greedy(model, engine, PROMPTS, 10)
    assert_greedy(model, engine, PROMPTS[-1:], 10)
    assert engine.scheduler.totals.hit_tokens == 32


@pytest.mark.parametrize("name", quick_only_for(["mistral"], ["mistral", "llama", "two groups"]))
def test_a_request_outgrows_its_copy_of_the_kv(tiny, name):
    model = tiny(**MODELS[name])
    assert_greedy(model, on_mlx(model, chunked_prefill_size=90), [random_tokens(340, 0)], 20)


def serve_last_chunks_of_one_token(model, overlap):
    """Prefill leaves out a prompt's last token, so a prefill or a continuation has one token."""
    engine = on_mlx(model, overlap)
    for length in (CHUNK + 1, CHUNK + 2, 2 * CHUNK + 2):
        assert_greedy(model, engine, [random_tokens(length, "one")], 4)


@LOOPS
def test_a_last_chunk_of_one_token_is_not_a_decode_step(tiny, overlap):
    serve_last_chunks_of_one_token(tiny(), overlap)


@LOOPS
def test_a_classifier_that_looks_at_the_length_fails_that_test(tiny, overlap, monkeypatch):
    def by_length(request):
        mode = classify(request)
        has_one_token_left = request.prefill_length - request.num_launched == 1
        return ForwardMode.DECODE if mode is ForwardMode.PREFILL and has_one_token_left else mode

    monkeypatch.setattr(scheduler, "classify", by_length)
    with pytest.raises(AssertionError):
        serve_last_chunks_of_one_token(tiny(), overlap)


@LOOPS
@pytest.mark.parametrize("name", quick_only_for(["llama"], ["llama", "mistral", "two groups"]))
def test_retracted_requests_resume_with_the_same_tokens(tiny, name, overlap):
    engine = on_mlx(model := tiny(**MODELS[name]), overlap, max_total_tokens=112)
    assert_greedy(model, engine, PROMPTS[:4], 36)
    assert engine.scheduler.totals.retractions > 0


@LOOPS
def test_copies_of_a_shared_prefix_hold_no_more_than_the_pool(tiny, overlap):
    engine, prefix = on_mlx(tiny(), overlap, max_total_tokens=160), random_tokens(64, "shared")
    copies, peaks = engine.runner._copies, []
    prepare = copies.prepare

    def counted(part, step):
        prepared = prepare(part, step)
        peaks.append(len(copies._by_slot))
        return prepared

    copies.prepare = counted
    assert_greedy(tiny(), engine, [[*prefix, last] for last in range(5)], 8)
    assert engine.scheduler.totals.retractions == 0
    assert max(peaks) == 160 // 64


@LOOPS
def test_a_shared_prefix_is_not_read_from_the_pool_again_at_every_step(tiny, overlap, monkeypatch):
    from kvrelay.engine.mlx import kv_copies

    engine, prefix = on_mlx(tiny(), overlap, max_total_tokens=160), random_tokens(64, "shared")
    read_pages, num_read = kv_copies._read_pages, []

    def counted(pool, pages, layer):
        num_read.append(len(pages))
        return read_pages(pool, pages, layer)

    monkeypatch.setattr(kv_copies, "_read_pages", counted)
    assert_greedy(tiny(), engine, [[*prefix, last] for last in range(5)], 8)
    assert len(num_read) > 5 * 6, "the copies fitted, so none was made again"
    assert num_read.count(1) > 0.8 * len(num_read)


def test_only_a_request_in_the_step_lends_its_copy(tiny):
    """A request outside the step may have lost its page to another request with other tokens."""
    from kvrelay.engine.mlx.kv_copies import KVCopies

    pool = on_mlx(tiny()).memory
    copies = KVCopies({"full": pool})
    idle, new, third = (RequestSpan("", 16, 17, [0, 1 + n], True, {}, n) for n in range(3))
    copies.prepare([idle], [idle])
    pool.tensor[0] = 1
    [own] = copies.prepare([new], [new])
    assert (own["full"].arrays[0][0][:, :, :16] == 1).all()
    pool.tensor[0] = 2
    [lent] = copies.prepare([third], [new, third])
    assert (lent["full"].arrays[0][0][:, :, :16] == 1).all()


def test_the_copies_of_many_short_requests_take_little_spare_room(tiny):
    engine = on_mlx(tiny(), max_total_tokens=512)
    for token in range(16):
        engine.scheduler.add(Request("", [token], 1, SamplingParams(8)))
    engine.scheduler.start_queued_requests()
    engine.run_batch()
    copies = [each["full"] for each in engine.runner._copies._by_slot.values()]
    assert len(copies) == 16
    assert sum(a.nbytes for c in copies for kv in c.arrays for a in kv) <= engine.memory.num_bytes


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_no_mix_of_arrivals_aborts_and_cache_hits_changes_a_token(tiny, seed):
    dice, model = random.Random(seed), tiny(**MODELS[["llama", "mistral", "two groups"][seed % 3]])
    sizes = {"page_size": dice.choice([4, 16]), "chunked_prefill_size": dice.choice([7, 16, 40])}
    engine = on_mlx(model, "on" if seed % 4 else "off", max_total_tokens=128, **sizes)
    requests, aborted = [], set()
    while engine.run_batch() is not None or len(requests) < 16 or engine.scheduler.waiting:
        if len(requests) < 16 and dice.random() < 0.7:
            prefix = random_tokens(50, dice.randrange(2))[: dice.choice([1, 17, 33, 48, 50])]
            prompt = prefix + random_tokens(dice.randrange(3), len(requests))
            wants = dice.choice([{}, {}, {}, {"top_logprobs": 1}, {"prompt_logprobs": 1}])
            params = SamplingParams(dice.randrange(1, 40), **wants)
            requests.append(Request("", prompt, len(prompt), params))
            engine.scheduler.add(requests[-1])
        live = [r for r in requests if not r.finish_reason and r not in aborted]
        if live and dice.random() < 0.03:
            aborted.add(victim := dice.choice(live))
            engine.scheduler.remove(victim)
        engine.scheduler.start_queued_requests()
    for request in set(requests) - aborted:
        prompt, length = request.tokens[: request.num_prompt_tokens], len(request.output_ids)
        assert request.finish_reason == "length"
        model.assert_greedy(prompt, request.output_ids, length)
    assert not engine.runner._copies._by_slot


def test_greedy_steps_are_chained_without_reading_a_token(tiny, monkeypatch):
    engine, calls = on_mlx(tiny()), []
    for name in ("launch", "collect", "_sample"):
        method = getattr(engine.runner, name)
        monkeypatch.setattr(
            engine.runner, name, lambda *a, n=name, m=method: calls.append(n) or m(*a)
        )
    monkeypatch.setattr(CpuSampler, "sample", None)
    assert_greedy(tiny(), engine, PROMPTS[:1], 6)
    assert calls[:10] == ["launch", *["launch", "collect", "_sample"] * 3]


@LOOPS
def test_sampling_and_logprobs_equal_the_cpus(tiny, overlap):
    all_params = [
        SamplingParams(12, temperature=0.8, seed=1, top_k=20),
        SamplingParams(5, top_logprobs=3),
        SamplingParams(24, prompt_logprobs=2),
        SamplingParams(14, repetition_penalty=3.0, logit_bias=((7, 4.0),)),
        SamplingParams(20, temperature=1.0, stop_token_ids=frozenset(range(99)), prompt_logprobs=0),
    ]

    def serve(engine):
        pairs = zip(PROMPTS, all_params, strict=True)
        return run(engine, *(Request("", list(p), len(p), params) for p, params in pairs))

    served = serve(on_mlx(tiny(), overlap))
    assert served[-1].finish_reason == "stop"
    assert len(served[1].new_logprobs[0].top_ids) == 3
    assert len(served[-1].prompt_logprobs) == len(PROMPTS[-1]) - 1
    for own, expected in zip(served, serve(make_engine(tiny())), strict=True):
        assert own.output_ids == expected.output_ids
        found, wanted = ([*r.new_logprobs, *r.prompt_logprobs] for r in (own, expected))
        for one, other in zip(found, wanted, strict=True):
            assert one.top_ids == other.top_ids
            assert one.logprob == pytest.approx(other.logprob, abs=1e-3)


def test_a_greedy_request_with_a_grammar_is_not_chained():
    from kvrelay.engine.mlx.runner import _is_plainly_greedy

    params, mask = SamplingParams(4, seed=3), SimpleNamespace(allowed=np.ones(VOCAB_SIZE, bool))
    assert _is_plainly_greedy(SimpleNamespace(params=params, grammar_mask=None))
    assert not _is_plainly_greedy(SimpleNamespace(params=params, grammar_mask=mask))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_kv_has_the_models_dtype_and_comes_back_from_the_pool(tiny, dtype):
    engine, prompt = on_mlx(tiny(), dtype=dtype), PROMPTS[-1]
    assert engine.info.groups[0].dtype == dtype
    for _ in range(2):
        [output] = generate(engine, [prompt], 6)
        logits = tiny().logits(prompt, output)
        assert (logits.max(-1).values - logits[range(6), output]).max() < 0.3
    assert engine.scheduler.totals.hit_tokens == 32


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_nan_ends_only_its_own_request_and_spoils_no_earlier_page(tiny, tmp_path, dtype):
    model = retrained(tiny(), tmp_path / "model")
    tensors = load_file(path := model.folder / "model.safetensors", backend="pread")
    tensors["model.embed_tokens.weight"][0] = torch.inf
    save_file(tensors, path)
    engine, prefix = on_mlx(model, dtype=dtype, chunked_prefill_size=64), PROMPTS[3]
    spoiled, other = run(
        engine, *(Request("", p, len(p), SamplingParams(4)) for p in ([*prefix, 0, 5], [5, 6]))
    )
    assert (spoiled.output_ids, len(other.output_ids)) == ([], 4)
    assert len(generate(engine, [prefix], 4)[0]) == 4
    assert engine.scheduler.totals.hit_tokens == 16


def test_a_launched_step_writes_no_page_after_synchronize(tiny):
    engine = on_mlx(tiny())
    engine.scheduler.add(Request("", list(PROMPTS[2]), 17, SamplingParams(4)))
    engine.scheduler.start_queued_requests()
    engine.run_batch()
    engine.runner.synchronize()
    assert engine.memory.raw.any()
    engine.memory.raw.zero_()
    engine.runner.collect()
    assert not engine.memory.raw.any()


def test_pages_come_back_from_the_host_tier(tiny):
    engine = on_mlx(tiny(), max_total_tokens=80, host_cache_tokens=512)
    for seed in (0, 1, 2, 0):
        request = Request("", random_tokens(50, seed), 50, SamplingParams(4))
        engine.scheduler.add(request)
        while not request.finish_reason:  # A step may wait for a copy between the tiers.
            engine.scheduler.start_queued_requests()
            engine.run_batch()
        tiny().assert_greedy(request.tokens[:50], request.output_ids, 4)
    assert engine.scheduler.totals.fetched_tokens.total() > 0


def test_one_thread_may_load_the_model_and_another_run_it(tiny):
    with ThreadPoolExecutor(1) as pool:
        engine = pool.submit(on_mlx, tiny()).result()
    assert_greedy(tiny(), engine, PROMPTS[:3], 4)


@pytest.mark.slow
def test_a_real_model_equals_transformers(smollm):
    assert_greedy(smollm, on_mlx(smollm, dtype="float32"), [random_tokens(20, 0)], 6)
