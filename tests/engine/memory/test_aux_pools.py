"""A rank's pools for window and recurrent layers: their sizes, and what a step may touch."""

from itertools import pairwise
from unittest import mock

import pytest
import torch

from kvrelay.cache.layout import NO_PAGE, KVCacheSpec, pages_for
from kvrelay.common.config.settings import NO_COLOCATION, EngineSettings, ModelSettings
from kvrelay.common.errors import ConfigError
from kvrelay.common.model.source import open_model
from kvrelay.engine.loading import load_rank
from kvrelay.engine.memory import sizing
from kvrelay.engine.step import RequestSpan
from tests.support.models import AUX_GROUP_MODELS, random_tokens
from tests.support.oracles import model_with_oracle

TOKENS = random_tokens(150, 0)
CUTS = [0, 1, 3, 16, 17, 80, 81, 82, 149, 150]


def load(model, **settings):
    source = open_model(ModelSettings(str(model.folder)))
    settings = {"device": "cpu", "max_total_tokens": 4096, "threads": 1, **settings}
    return load_rank(source, EngineSettings(**settings))


def run(rank, start, stop, aux_groups, **wanted):
    span = RequestSpan("r", start, stop, list(range(len(TOKENS))), aux_groups=aux_groups, **wanted)
    device = rank.stage.device
    with torch.inference_mode():
        embedded = rank.embedding_and_head.embed(torch.tensor(TOKENS[start:stop], device=device))
        return rank.embedding_and_head.logits(rank.stage.run([span], embedded)).cpu()


def oracle(model):
    return model.logits(TOKENS[:1], [*TOKENS[1:], 0])


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=5e-4, rtol=0)


@pytest.mark.parametrize(
    "settings",
    [
        {"page_size": 16},
        {"page_size": 64},
        {"page_size": 5, "cpu_kernels": "torch"},
        pytest.param({"page_size": 16, "device": "cuda"}, marks=pytest.mark.gpu),
    ],
    ids=str,
)
@pytest.mark.parametrize("name", AUX_GROUP_MODELS)
def test_a_step_needs_only_its_window_or_its_last_state(tiny, tmp_path, name, settings):
    is_gpu, size = settings.get("device") == "cuda", settings["page_size"]
    model = model_with_oracle(tiny, tmp_path, name) if is_gpu else tiny(**AUX_GROUP_MODELS[name])
    rank = load(model, **settings)
    group, rows = rank.info.groups[-1], []
    pool = rank.pools[group.name].tensor.fill_(torch.nan)
    for start, stop in pairwise(CUTS):
        first = max(start + 1 - group.window if group.window else start - 1, 0) // size
        pool[:first] = torch.nan
        table = [NO_PAGE] * first + list(range(first, pages_for(stop, size)))
        rows.append(run(rank, start, stop, {group.name: table}, needs_prompt_logprobs=True))
    assert_close(torch.cat(rows), oracle(model))


@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_a_checkpoint_serves_any_number_of_forks_and_matters(tiny, kernels):
    model = tiny(**AUX_GROUP_MODELS["granite"])
    rank, expected = load(model, cpu_kernels=kernels), oracle(model)[-1:]

    def fork(target):
        table = [NO_PAGE, NO_PAGE, 7, *[NO_PAGE] * 6, target]
        return run(rank, 48, 150, {"recurrent": table}, samples=True)

    assert len(run(rank, 0, 48, {"recurrent": [NO_PAGE, NO_PAGE, 7]})) == 0
    for target in (1, 2):
        assert_close(fork(target), expected)
    rank.pools["recurrent"].tensor[7, -1] = 0  # The layer that a prefill does not finish.
    assert (fork(3) - expected).abs().max() > 0.01


@pytest.mark.parametrize(("name", "group"), [("gemma", "window"), ("granite", "recurrent")])
def test_a_span_without_a_page_that_it_needs_is_not_run(tiny, name, group):
    with pytest.raises(RuntimeError, match=r"request r (lacks a page|has no state)"):
        run(load(tiny(**AUX_GROUP_MODELS[name])), 16, 20, {group: [NO_PAGE, 1]})


def test_a_window_as_long_as_the_context_needs_no_pool_but_keeps_its_rope(tiny):
    model = tiny(**AUX_GROUP_MODELS["gemma"], max_position_embeddings=21)
    rank = load(model)
    assert [(group.name, group.num_layers) for group in rank.info.groups] == [("full", 4)]
    assert_close(run(rank, 0, 21, {}, needs_prompt_logprobs=True), oracle(model)[:21])


@pytest.mark.parametrize(
    ("name", "settings", "pages"),
    [
        ("mistral", {}, {"window": 256}),
        ("gemma", {"chunked_prefill_size": 16}, {"full": 256, "window": 64}),
        ("gemma", {"chunked_prefill_size": 256}, {"full": 256, "window": 4 * 37}),
        ("gemma", {"max_total_tokens": 160}, {"full": 10, "window": 10}),
        ("granite", {}, {"full": 256, "recurrent": 64}),
        ("granite", {"max_total_tokens": 160}, {"full": 10, "recurrent": 4 * 5}),
        ("granite", {"max_mamba_cache_size": 5}, {"full": 256, "recurrent": 5}),
    ],
    ids=str,
)
def test_auxiliary_pools_are_sized_from_the_first(tiny, name, settings, pages):
    rank = load(tiny(**AUX_GROUP_MODELS[name]), **settings)
    assert [group.name for group in rank.info.groups] == list(pages)
    assert rank.num_pages == pages == {n: len(pool.tensor) for n, pool in rank.pools.items()}


@pytest.mark.parametrize("name", ["gemma", "granite"])
def test_by_default_all_pools_together_take_a_quarter_of_the_memory(tiny, name):
    with mock.patch.object(sizing, "available_memory_bytes", return_value=64 << 20):
        rank = load(tiny(**AUX_GROUP_MODELS[name]), max_total_tokens=None)
    assert 15.9 < sum(pool.num_bytes for pool in rank.pools.values()) / (1 << 20) <= 16


def qwen3_5_27b_pages(free_bytes):
    """The default pools of one of two CPU workers. A state is as large as 2,400 tokens' KV."""
    groups = [
        KVCacheSpec("full", 16, 4, 256, 16, "bfloat16"),
        KVCacheSpec("recurrent", 48, 1, 3 * 10240 + 48 * 128 * 128, 16, "float32"),
    ]
    proportions = sizing.PoolProportions(tuple(groups), EngineSettings(), torch.device("cpu"))
    with mock.patch.object(sizing, "available_memory_bytes", return_value=free_bytes // 2):
        pages = sizing.count_device_pages(proportions, groups, NO_COLOCATION)
    return proportions.pages_by_group(pages)


@pytest.mark.parametrize("free_gib", [12, 24])
def test_large_states_leave_room_for_kv_in_a_small_budget(free_gib):
    pages = qwen3_5_27b_pages(free_gib << 30)
    assert pages["recurrent"] >= 5
    assert pages["full"] * 16 > 4096


def test_a_budget_below_one_requests_states_names_the_flag_that_lifts_it():
    with pytest.raises(ConfigError, match=r"need at least 7\d\d MiB.* --max-total-tokens"):
        qwen3_5_27b_pages(4 << 30)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("granite", {"max_mamba_cache_size": 4}, "less than the 5 states"),
        ("granite", {"max_mamba_cache_size": 10**10}, "in all pools"),
        ("granite", {"max_mamba_cache_size": 10**10, "max_total_tokens": None}, "size 10+ needs"),
        ("granite", {"enable_hisparse": True}, "recurrent layers"),
        ("gemma", {"enable_hisparse": True}, "sliding windows"),
        ("gemma", {"dtype": "float16", "cpu_kernels": "torch"}, "overflow float16"),
    ],
)
def test_what_cannot_work_is_refused_by_name(tiny, name, settings, message):
    with pytest.raises(ConfigError, match=message):
        load(tiny(**AUX_GROUP_MODELS[name]), **settings)
