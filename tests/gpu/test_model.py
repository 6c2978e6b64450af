"""Whole models on the CUDA path, against transformers."""

from unittest import mock

import pytest
import torch
import transformers

from kvrelay.engine.runner.cuda_graphs import DecodeGraphs
from tests.engine.models.test_published_forms import mxfp4 as mxfp4  # A fixture.
from tests.support.engines import check_logits, generate, logits_of
from tests.support.marks import slow
from tests.support.models import CURRENT_MODELS, random_tokens
from tests.support.oracles import FAMILIES, save_without_transformers

pytestmark = pytest.mark.gpu


def assert_equals_oracle(gpu, model, rehearsed_lengths=(2, 34), **settings):
    engine = gpu.engine(model, chunked_prefill_size=32, **settings)
    prompts = [
        random_tokens(n, 0) for n in gpu.size((1, 2, 16, 17, 34, 90, 200), rehearsed_lengths)
    ]
    length = gpu.size(40, 2)
    for prompt, output in zip(prompts, generate(engine, prompts, length), strict=True):
        model.assert_greedy(prompt, output, length)
    assert engine.info.kernels == "triton"


@pytest.mark.parametrize(
    ("graphs", "overlap"), [(True, "on"), slow(True, "off"), slow(False, "on"), slow(False, "off")]
)
def test_llama_equals_transformers_with_graphs_and_overlap_on_and_off(gpu, tiny, graphs, overlap):
    assert_equals_oracle(gpu, tiny(), disable_cuda_graph=not graphs, overlap_schedule=overlap)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "llama"])
def test_each_family_equals_transformers(gpu, model_of, name):
    # The interpreter is slow on experts, so most of those models rehearse one short prompt.
    lengths = (2, 34) if name not in CURRENT_MODELS else (23,) if name == "gpt_oss" else (3,)
    assert_equals_oracle(gpu, model_of(name), lengths, overlap_schedule="on")


@pytest.mark.slow
def test_a_padded_graph_of_delta_net_and_experts_gives_transformers_logits(gpu, tiny):
    """Three streams run in the graph for four. The second round resumes from cached states."""
    if "qwen3_5_moe_text" not in transformers.CONFIG_MAPPING:
        pytest.skip("needs a transformers that has Qwen3.5")
    kinds = ["linear_attention", "full_attention"]
    model = tiny(
        "qwen3_5_moe_text", num_hidden_layers=2, layer_types=kinds, linear_num_value_heads=2
    )
    engine = gpu.engine(model, max_running_requests=4, page_size=gpu.size(16, 4))
    prompts = [random_tokens(n, 0) for n in gpu.size((1, 40, 90), (1, 2, 6))]
    with mock.patch.object(
        DecodeGraphs, "replay", autospec=True, side_effect=DecodeGraphs.replay
    ) as replay:
        check_logits(engine, model, prompts, gpu.size(20, 3))
    assert 3 in [len(call.args[1]) for call in replay.call_args_list]
    assert check_logits(engine, model, prompts[-1:], 1)[1] > 0


@pytest.mark.slow
def test_gpt_oss_keeps_mxfp4_experts_at_4_bits_and_equals_transformers(gpu, mxfp4):
    from kvrelay.engine.quantization.cuda.linear import QuantizedLinear
    from kvrelay.engine.quantization.cuda.method import cuda_linear_method

    packed, decoded = mxfp4
    with (
        mock.patch("kvrelay.engine.model_parts.linear_method", cuda_linear_method),
        mock.patch.object(
            QuantizedLinear, "as_expert", autospec=True, side_effect=QuantizedLinear.as_expert
        ) as as_expert,
    ):
        engine = gpu.engine(packed, dtype="float32")
    assert as_expert.call_count == 3 * 6 * 2  # Layers, experts and matrices.
    check_logits(engine, decoded, [random_tokens(gpu.size(70, 2), 0)], gpu.size(20, 2))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["deepseek", "granite"])
def test_a_family_that_transformers_lacks_is_checked_against_the_reference(gpu, tmp_path, name):
    assert_equals_oracle(gpu, save_without_transformers(tmp_path / name, **FAMILIES[name]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "kv_dtype", "mean_error"),
    [("float16", "auto", 0.02), ("bfloat16", "auto", 0.1), ("bfloat16", "fp8_e4m3", 0.35)],
)
def test_narrow_dtypes_stay_close_to_transformers(gpu, tiny, dtype, kv_dtype, mean_error):
    """The tiny model's logits have a standard deviation of 1.5."""
    prompt = random_tokens(gpu.size(100, 20), 0)
    engine = gpu.engine(tiny(), dtype=dtype, kv_cache_dtype=kv_dtype)
    [output], [rows] = logits_of(engine, [prompt], gpu.size(8, 2))
    error = (torch.stack(rows) - tiny().logits(prompt, output)).abs().mean()
    assert error < mean_error * gpu.size(1, 2)  # The interpreter truncates where a GPU rounds.
    assert engine.memory.tensor.itemsize == (2 if kv_dtype == "auto" else 1)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3", "granite"])
def test_overlap_changes_no_token_under_stops_penalties_and_retraction(gpu, model_of, name):
    prompts = [random_tokens(n, "overlap") for n in gpu.size((1, 16, 34, 70, 90), (12, 13))]
    pool_tokens, length = gpu.size((416, 150), (48, 7))
    params = {"temperature": 0.8, "frequency_penalty": 0.7, "stop_token_ids": frozenset([9])}
    params["min_tokens"] = length * 4 // 5  # The pool overflows whichever tokens are drawn.
    sizes = {"max_total_tokens": pool_tokens, "chunked_prefill_size": 32}
    plain, overlapped = (
        gpu.engine(model_of(name), overlap_schedule=mode, **sizes) for mode in ("off", "on")
    )
    expected = generate(plain, prompts, length, **params)
    assert generate(overlapped, prompts, length, **params) == expected
    assert overlapped.scheduler.totals.retractions > 0


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3", "gemma", "gpt_oss", "qwen3_5_moe", "deepseek_v3"])
def test_serving_compiles_nothing_and_waits_for_the_gpu_only_at_the_end_of_a_step(
    gpu, model_of, name
):
    import triton

    if name in CURRENT_MODELS and not gpu.is_real:
        pytest.skip("the interpreter compiles nothing, so a rehearsal of two families is enough")
    engine = gpu.engine(model_of(name), dtype="bfloat16", overlap_schedule="on")
    prompts = [random_tokens(n, 0) for n in gpu.size(range(1, 400, 23), (1, 5))]
    params = {"temperature": 1, "top_p": 0.9, "presence_penalty": 1, "top_logprobs": 2}
    compiled = []
    hook = lambda **details: compiled.append(details["repr"])  # noqa: E731
    with mock.patch.object(triton.knobs.runtime, "jit_post_compile_hook", hook):
        if gpu.is_real:
            torch.cuda.set_sync_debug_mode("error")  # It lets a wait for an event pass.
        try:
            outputs = generate(engine, prompts, gpu.size(30, 2), **params)
        finally:
            if gpu.is_real:
                torch.cuda.set_sync_debug_mode("default")
    assert all(outputs)
    assert compiled == []
