"""Whatever is drafted, a real engine's tokens, logprobs and cache are those of plain decoding."""

import math
import random
import subprocess
import sys
from collections import defaultdict

import pytest

from kvrelay.common.errors import ConfigError
from kvrelay.engine.layers.embedding import EmbeddingAndHead
from kvrelay.engine.loading import TorchRank
from kvrelay.engine.sampling.params import SamplingParams
from kvrelay.engine.scheduler.batch import ForwardMode
from kvrelay.engine.scheduler.request import Request
from tests.support.drafters import CHANCES, draft_eagerly
from tests.support.engines import generate, make_engine
from tests.support.marks import slow
from tests.support.models import AUX_GROUP_MODELS, random_tokens
from tests.support.programs import environment

OFF = {"speculative_algorithm": "off"}
SHAPES = {
    "llama": ({}, {}),
    "gemma": (AUX_GROUP_MODELS["gemma"], {}),
    "gemma4": ({"family": "gemma4_text"}, {}),
    "gpt_oss": ({"family": "gpt_oss"}, {}),
    "window alone": (AUX_GROUP_MODELS["mistral"], {}),
    "int8 KV": ({}, {"kv_cache_dtype": "int8"}),
    "q8_0": ({}, {"quantization": "q8_0", "dtype": "bfloat16"}),
    "two ranks": ({}, {"tp_size": 2}),
    "deepseek": ({"family": "deepseek_v32"}, {}),
}


def random_jobs(rng):
    def params(seed):
        return SamplingParams(
            max_new_tokens=rng.choice([2, 9, 50, 70]) if seed > 2 else 70,
            temperature=rng.choice([0, 0.7, 1.3]),
            top_k=rng.choice([0, 20]),
            top_p=rng.choice([1, 0.9]),
            seed=seed,
            choice_index=rng.randrange(3),
            stop_token_ids=frozenset(rng.sample(range(256), rng.choice([0, 30]) * (seed > 2))),
            frequency_penalty=rng.choice([0, 0.6]),
            repetition_penalty=rng.choice([1, 1.3]),
            min_tokens=rng.choice([0, 6]),
            top_logprobs=rng.choice([None, 0, 3]),
            prompt_logprobs=rng.choice([None, 1]),
        )

    return [(random_tokens(rng.randint(1, 40), rng.random()), params(seed)) for seed in range(5)]


def run(engine, jobs, salt):
    """Each job's output and results. The pages must add up after every step."""
    scheduler, logprobs = engine.scheduler, defaultdict(list)
    cache = scheduler.kv_cache.cache
    requests = [Request("", [*prompt], len(prompt), params, salt) for prompt, params in jobs]
    for request in requests:
        scheduler.add(request)
    while not all(request.finish_reason for request in requests):
        scheduler.start_queued_requests()
        for entry in engine.run_batch():
            if entry.samples:
                logprobs[entry.request] += entry.request.new_logprobs
        for pages in cache.counts_by_group().values():
            assert pages.free + pages.cached + pages.held == pages.total
        for request in scheduler.started:  # No page is kept for a rejected token.
            for table in (request.table.pages, *request.table.aux_groups.values()):
                assert (len(table) - 1) * cache.page_size < len(request.tokens)
    assert not any(pages.held for pages in cache.counts_by_group().values())
    return [(r.output_ids, r.finish_reason, logprobs[r], r.prompt_logprobs) for r in requests]


@pytest.mark.parametrize(
    ("shape", "seed"),
    [
        pytest.param(shape, seed, marks=[pytest.mark.slow] * (seed > 0 or index > 1))
        for index, shape in enumerate(SHAPES)
        for seed in range(4)
    ],
)
def test_no_draft_changes_a_token_a_logprob_or_the_cached_kv(tiny, shape, seed):
    rng, (config, settings) = random.Random(f"{shape} {seed}"), SHAPES[shape]
    sizes = {"max_total_tokens": 192, "chunked_prefill_size": 24, "page_size": (4, 16, 1, 8)[seed]}
    engine, jobs = make_engine(tiny(**config), **OFF, **sizes, **settings), random_jobs(rng)
    totals, expected = engine.scheduler.totals, run(engine, jobs, "plain")
    outputs = [output for output, *_ in expected]
    # These go on from the cached KV of a prompt and its output.
    follow_ups = [
        ([*prompt, *output], SamplingParams(1, top_logprobs=3))
        for (prompt, _), output in zip(jobs, outputs, strict=True)
    ]
    expected_follow_ups = run(engine, follow_ups, "not cached")
    for kind in CHANCES:
        totals.draft_tokens = totals.accepted_tokens = totals.retractions = 0
        drafter = draft_eagerly(engine, outputs, kind, rng.choice([3, 7, 20]), seed)
        assert run(engine, jobs, kind) == expected
        assert totals.draft_tokens > 0
        assert (totals.accepted_tokens > 0) == (kind != "wrong")
        assert (totals.accepted_tokens == totals.draft_tokens) == (kind == "right")
        assert not drafter.known
        if (shape, seed) == ("llama", 0):
            assert totals.retractions > 0
        run(engine, jobs[:1], kind)  # In so small a pool, only the last job is sure to be cached.
        hit_tokens = totals.hit_tokens
        assert run(engine, follow_ups[:1], kind) == expected_follow_ups[:1]
        assert totals.hit_tokens - hit_tokens > len(jobs[0][0])


def test_drafts_cause_no_retraction_in_a_pool_that_plain_decoding_just_fits(tiny):
    engine = make_engine(tiny(), **OFF, max_total_tokens=128, page_size=4)
    prompts = [random_tokens(5, seed) for seed in range(2)]
    expected = generate(engine, prompts, 60)
    draft_eagerly(engine, expected, "wrong", 32)
    assert generate(engine, prompts, 60) == expected
    assert (engine.scheduler.totals.retractions, engine.scheduler.totals.accepted_tokens) == (0, 0)


def test_one_step_decodes_verifies_and_prefills(tiny):
    engine = make_engine(tiny(), **OFF)
    draft_eagerly(engine, [[]], "wrong", 3)
    for length, num_steps in ((9, 0), (3, 3), (9, 1)):
        request = Request("", random_tokens(5, num_steps), 5, SamplingParams(length))
        engine.scheduler.add(request)
        for _ in range(num_steps):
            engine.scheduler.start_queued_requests()
            batch = engine.run_batch()
    assert [(entry.mode, entry.stop - entry.start) for entry in batch] == [
        (ForwardMode.DECODE, 1),  # Its last token, which needs no draft.
        (ForwardMode.VERIFY, 4),
        (ForwardMode.PREFILL, 4),
    ]


@pytest.mark.parametrize(
    ("config", "settings", "reason"),
    [
        (AUX_GROUP_MODELS["granite"], {}, "recurrent layers"),
        ({}, {"overlap_schedule": "on"}, "overlap"),
        ({}, {"enable_hisparse": True, "hisparse_host_tokens": 4096}, "--enable-hisparse"),
        slow({}, {"pp_size": 2}, "--pp-size"),
    ],
)
def test_where_it_cannot_work_auto_says_so_and_naming_it_is_refused(
    tiny, caplog, config, settings, reason
):
    with caplog.at_level("INFO", "kvrelay.engine.speculation.choose"):
        assert make_engine(tiny(**config), **settings).scheduler.speculator is None
    assert any("speculative decoding is off" in m and reason in m for m in caplog.messages)
    with pytest.raises(ConfigError, match=reason):
        make_engine(tiny(**config), speculative_algorithm="ngram", **settings)


def test_a_rank_whose_runner_cannot_verify_gets_no_drafts(tiny, monkeypatch):
    assert make_engine(tiny()).scheduler.speculator
    monkeypatch.setattr(TorchRank, "verifies_drafts", False)
    assert make_engine(tiny()).scheduler.speculator is None
    with pytest.raises(ConfigError, match="samples one token for each request"):
        make_engine(tiny(), speculative_algorithm="ngram")


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["llama", "gemma"])
def test_the_cuda_backend_verifies_drafts_with_and_without_graphs(tiny, shape):
    """Triton reads TRITON_INTERPRET on import, so the check runs in a process of its own."""
    module, folder = "tests.engine.speculation.cuda_check", tiny(**SHAPES[shape][0]).folder
    env = environment(TRITON_INTERPRET="1")
    subprocess.run([sys.executable, "-m", module, folder], env=env, check=True, timeout=600)


@pytest.mark.parametrize(
    ("config", "settings"),
    [
        ({}, {}),
        ({}, {"kv_cache_dtype": "int8"}),
        ({}, {"cpu_kernels": "torch"}),
        slow(AUX_GROUP_MODELS["gemma"], {}),
        slow({"family": "deepseek_v32"}, {}),
    ],
)
def test_a_rejected_token_whose_kv_is_nan_changes_nothing(tiny, monkeypatch, config, settings):
    engine, prompts = make_engine(tiny(**config), **OFF, **settings), [random_tokens(5, 0)]
    expected = generate(engine, prompts, 30)
    drafter = draft_eagerly(engine, expected, "right")
    unused = min(set(range(256)) - {*prompts[0], *expected[0]})
    right, embed = drafter._draft, EmbeddingAndHead.embed

    def embed_with_nan(self, token_ids):
        return embed(self, token_ids).masked_fill((token_ids == unused)[:, None], math.nan)

    monkeypatch.setattr(EmbeddingAndHead, "embed", embed_with_nan)
    drafter._draft = lambda request, limit: [*right(request, 1), *[unused] * (limit - 1)]
    assert generate(engine, prompts, 30) == expected
    assert engine.scheduler.totals.draft_tokens > engine.scheduler.totals.accepted_tokens > 0
    assert generate(engine, [[unused]], 3) == [[]]  # The token does make the logits NaN.
