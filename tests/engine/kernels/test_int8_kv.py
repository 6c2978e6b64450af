"""Whole models with `--kv-cache-dtype int8`."""

import struct
from functools import partial

import pytest
import torch

from kvrelay.common.errors import ConfigError
from kvrelay.engine.kernels.reference.kernels import TorchAttention
from tests.support.attention import LAYER, Problem
from tests.support.engines import logits_of, make_engine
from tests.support.models import AUX_GROUP_MODELS, random_tokens
from tests.support.needs import need_compiler
from tests.support.tiered import assert_tiers_keep_logits, serve

MODELS = {
    "llama": {},
    "odd sizes": {"family": "mistral", "hidden_size": 51, "head_dim": 10, "sliding_window": None},
    **{name: AUX_GROUP_MODELS[name] for name in ("gemma", "granite", "mistral")},
}
int8_engine = partial(make_engine, kv_cache_dtype="int8")


@pytest.mark.parametrize("kernels", ["auto", "torch"])
@pytest.mark.parametrize("name", MODELS)
def test_logits_are_close_to_transformers(tiny, name, kernels):
    model, prompts = tiny(**MODELS[name]), [random_tokens(n, 0) for n in (1, 33, 150)]
    engine = int8_engine(model, cpu_kernels=kernels, chunked_prefill_size=40)
    assert engine.memory.tensor.dtype == torch.int8
    for prompt, output, rows in zip(prompts, *logits_of(engine, prompts, 6), strict=True):
        expected = model.logits(prompt, output)
        assert (torch.stack(rows) - expected).norm() < 0.04 * expected.norm()


def test_the_bytes_of_a_block_stay_as_they_are():
    """Stored pages outlive a release, and CPUs and GPUs exchange them."""
    problem = Problem([2], 1, 1, 2, 2, "int8")
    problem.angles.zero_()
    # Each row has a query, a key and a value. The keys are stored as (127, 3) and (10, -254).
    problem.qkv[0] = torch.tensor([[0, 0, 65, 62, 4, -508], [0, 0, -122, 132, 63.5, 3]])
    inputs, qkv = problem.step([(0, 0, 2)])
    TorchAttention(inputs).store(LAYER, qkv)
    keys, values, scales = (127, 5, 3, -127), (1, -127, 127, 6), (1, 2, 4, 0.5)
    expected = struct.pack("<8b4f", *keys, *values, *scales)
    assert problem.pool[0, 0, LAYER].numpy().tobytes() == expected


def test_one_huge_channel_in_the_keys_costs_little_precision():
    """One scale for a key that is not transformed would round the other channels to 0 or 1 step."""
    outputs = []
    for dtype in ("float32", "int8"):
        problem = Problem([200], 1, 1, 128, 16, dtype)
        problem.angles[:, 5] = 0  # Real models keep such channels where RoPE turns slowly.
        problem.qkv[0][:, 5], problem.qkv[0][:, 128 + 5] = 0, 200
        inputs, qkv = problem.step([(0, 0, 200)])
        attention = TorchAttention(inputs)
        attention.store(LAYER, qkv)
        outputs.append(attention.attend(LAYER, qkv, 0))
    assert (outputs[1] - outputs[0]).norm() < 0.06 * outputs[0].norm()


@pytest.mark.parametrize("name", MODELS)
def test_logits_keep_their_bits_when_chunked_batched_cached_and_retracted(tiny, name):
    need_compiler()
    model, prompts = tiny(**MODELS[name]), [random_tokens(n, 2) for n in (1, 17, 34, 140)]
    alone = int8_engine(model, chunked_prefill_size=512, page_size=5)
    expected = [torch.stack(logits_of(alone, [prompt], 60)[1][0]) for prompt in prompts]
    crowded = int8_engine(model, chunked_prefill_size=32, max_total_tokens=320, threads=2)
    for _ in ("cold", "warm"):
        for rows, wanted in zip(logits_of(crowded, prompts, 60)[1], expected, strict=True):
            assert torch.equal(torch.stack(rows), wanted)
    if name not in AUX_GROUP_MODELS:
        assert crowded.scheduler.totals.retractions > 0
        assert crowded.scheduler.totals.hit_tokens > 0


@pytest.mark.parametrize("name", ["llama", "gemma", "granite"])
def test_logits_keep_their_bits_through_each_tier_and_a_restart(tiny, tmp_path, name):
    assert_tiers_keep_logits(partial(int8_engine, tiny(**MODELS[name])), tmp_path)


def test_stored_pages_are_shared_only_when_both_dtypes_and_the_quantization_match(tiny, tmp_path):
    variants = [
        {"dtype": dtype, "kv_cache_dtype": kv_dtype, "quantization": quantization}
        for dtype in ("bfloat16", "float32")
        for kv_dtype, quantization in (("auto", None), ("int8", None), ("int8", "q8_0"))
    ]
    for cached in (0, 144):
        for settings in variants:
            engine = make_engine(tiny(), storage_cache=str(tmp_path), **settings)
            assert serve(engine)[0] == cached, settings


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("deepseek_v32", {}, "this model's latent attention"),
        ("llama", {"enable_hisparse": True}, "--enable-hisparse"),
    ],
)
def test_int8_is_refused_where_no_kernel_reads_it(tiny, family, settings, cause):
    with pytest.raises(ConfigError, match=f"--kv-cache-dtype int8 does not work with {cause}"):
        int8_engine(tiny(family), **settings)
