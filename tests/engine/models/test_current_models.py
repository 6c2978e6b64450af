"""Mixtures of experts, Qwen3.5 and Gemma 4 in one engine, against transformers."""

import pytest
import torch

from kvrelay.cluster.plans import check_model_fits
from kvrelay.common.config.settings import EngineSettings, ModelSettings
from kvrelay.common.errors import ConfigError
from kvrelay.common.model.source import open_model
from tests.support.engines import check_logits, logits_of, make_engine
from tests.support.marks import slow
from tests.support.models import CURRENT_MODELS, EXPERT_MODELS, GEMMA4_MOE, random_tokens
from tests.support.needs import need_compiler

PROMPTS = [random_tokens(length, 0) for length in (1, 2, 17, 34, 100)]


@pytest.fixture(params=CURRENT_MODELS)
def model(request, tiny):
    return tiny(**CURRENT_MODELS[request.param])


@pytest.mark.parametrize(("page_size", "chunk", "kernels"), [(5, 7, "auto"), (16, 40, "torch")])
def test_logits_hold_cold_warm_and_in_the_next_turn(model, page_size, chunk, kernels):
    engine = make_engine(
        model, page_size=page_size, chunked_prefill_size=chunk, cpu_kernels=kernels
    )
    prompts = [random_tokens(n, 1) for n in (1, page_size + 1, chunk + 2, 90)]
    check_logits(engine, model, prompts)
    outputs, hits = check_logits(engine, model, prompts)
    assert hits >= 88 - page_size
    assert check_logits(engine, model, [[*prompts[-1], *outputs[-1], 5, 6]])[1] >= 88 - page_size


def test_pipeline_stages_of_two_ranks_equal_transformers(model):
    engine = make_engine(model, chunked_prefill_size=16, pp_size=2, tp_size=2)
    check_logits(engine, model, PROMPTS)
    assert check_logits(engine, model, PROMPTS)[1] > 0


@pytest.mark.parametrize("name", EXPERT_MODELS)
@pytest.mark.parametrize(
    ("tp_size", "ep_size"), [(2, 2), pytest.param(4, 2, marks=pytest.mark.slow)]
)
def test_expert_parallel_ranks_equal_transformers(tiny, name, tp_size, ep_size):
    model = tiny(**EXPERT_MODELS[name])
    check_logits(make_engine(model, tp_size=tp_size, ep_size=ep_size), model, PROMPTS[-2:])


@pytest.mark.parametrize("quantization", [None, slow("q4_0")])
def test_bfloat16_logits_have_the_same_bits_however_computed(model, quantization):
    need_compiler()
    common = {"dtype": "bfloat16", "quantization": quantization}
    whole = make_engine(model, **common)
    alone = [logits_of(whole, [prompt], 6)[1][0] for prompt in PROMPTS]
    cut = make_engine(model, chunked_prefill_size=7, page_size=5, threads=2, **common)
    for _ in ("cold", "warm"):
        for one, other in zip(alone, logits_of(cut, PROMPTS, 6)[1], strict=True):
            assert torch.equal(torch.stack(one), torch.stack(other))
    assert cut.scheduler.totals.hit_tokens > 0


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}


@pytest.mark.parametrize(
    "changes",
    [
        {"family": "qwen3_moe", "norm_topk_prob": False, "mlp_only_layers": [1]},
        {
            "family": "qwen3_moe",
            "decoder_sparse_step": 2,
            "use_sliding_window": True,
            "sliding_window": 9,
        },
        {
            "family": "qwen3_5_text",
            "rope_parameters": YARN | {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]},
        },
        {"family": "qwen3_5_text", "tie_word_embeddings": True, "attention_bias": True},
        {"family": "mixtral", "sliding_window": 9},
        {"family": "deepseek_v3", "q_lora_rank": None, "n_group": 1, "topk_group": 1},
        {"family": "deepseek_v3", "rope_parameters": YARN | {"mscale": 1, "mscale_all_dim": 1}},
        {"family": "granitemoe"},
        {"family": "granitemoeshared"},
        {"family": "gemma4_unified_text", "num_global_key_value_heads": 1},
        {"family": "gemma4_text", "sliding_window": 4096, "tie_word_embeddings": True},
        GEMMA4_MOE | {"num_kv_shared_layers": 3, "hidden_size_per_layer_input": 8},
    ],
    ids=lambda changes: " ".join(map(str, changes.values()))[:40],
)
def test_variants_equal_transformers(tiny, changes):
    model = tiny(**changes)
    check_logits(make_engine(model, chunked_prefill_size=32), model, PROMPTS[-2:])


@pytest.mark.parametrize(
    ("changes", "settings", "problem"),
    [
        ({}, {"tp_size": 2, "ep_size": 2}, "is for a model with routed experts"),
        ({"family": "mixtral"}, {"ep_size": 2}, "must divide --tp-size 1"),
        ({"family": "mixtral", "num_local_experts": 2}, {"tp_size": 4, "ep_size": 4}, "2 routed"),
        ({"family": "gemma4_text"}, {"pp_size": 4}, "last 4 of 6 layers share KV"),
        ({"family": "gemma4_text"}, {"pp_size": 2, "pp_layer_partition": "3,3"}, "share KV"),
        (GEMMA4_MOE, {"tp_size": 3}, "cannot divide both"),
        ({"family": "deepseek_v3"}, {"enable_hisparse": True}, "has no indexer"),
    ],
)
def test_flags_that_do_not_suit_the_model_are_refused(tiny, changes, settings, problem):
    source = open_model(ModelSettings(str(tiny(**changes).folder)))
    with pytest.raises(ConfigError, match=problem):
        check_model_fits(source, "decode", EngineSettings(**settings))
