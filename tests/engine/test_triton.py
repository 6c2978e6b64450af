import pytest
import torch

from tests.support.engines import generate, logits_of, make_engine
from tests.support.models import random_tokens
from tests.support.needs import need_module
from tests.support.programs import ROOT, environment, run
from tests.support.quest import quest_logits

DTYPES = ["float32", "float16", "bfloat16"]


def check(*arguments, interpret):
    need_module("triton", "cuda")
    env = environment(TRITON_INTERPRET=str(int(interpret)))
    command = ["python", "-m", "tests.engine.triton_checks", *arguments]
    result = run(*command, env=env, cwd=ROOT, timeout=500)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("dtype", DTYPES)
def test_kernels_equal_torch_in_the_interpreter(dtype):
    check("equal_torch", "cpu", dtype, interpret=True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_kernels_compile_for_sm90(dtype):
    check("compile_for_sm90", dtype, interpret=False)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
def test_kernels_equal_torch_on_the_gpu(dtype):
    check("equal_torch", "cuda", dtype, interpret=False)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_the_engine_on_the_gpu_equals_transformers(tiny, family):
    engine = make_engine(tiny(family), device="cuda", chunked_prefill_size=32)
    prompts = [random_tokens(length, 0) for length in (1, 2, 16, 17, 34, 200)]
    for prompt, output in zip(prompts, generate(engine, prompts, 20), strict=True):
        tiny(family).assert_greedy(prompt, output, 20)
    assert engine.info.kernels == "triton"


@pytest.mark.gpu
def test_bfloat16_on_the_gpu_is_close_to_transformers(tiny):
    prompt = random_tokens(100, 0)
    [output], [rows] = logits_of(make_engine(tiny(), device="cuda", dtype="bfloat16"), [prompt], 8)
    assert (torch.stack(rows) - tiny().logits(prompt, output)).abs().mean() < 0.1


@pytest.mark.gpu
def test_hisparse_on_the_gpu_equals_the_masked_oracle(tiny):
    engine = make_engine(tiny(), device="cuda", enable_hisparse=True, hisparse_top_k=96)
    [output] = generate(engine, [prompt := random_tokens(300, 0)], 40)
    tiny().assert_greedy(prompt, output, 40, quest_logits(tiny(), prompt, output, 96))
    assert engine.swaps().swapped_bytes


@pytest.mark.gpu
@pytest.mark.parametrize("sparse", [False, True])
def test_deepseek_on_the_gpu_equals_transformers(tiny, sparse):
    engine = make_engine(tiny("deepseek_v32"), device="cuda", enable_hisparse=sparse)
    [output] = generate(engine, [prompt := random_tokens(100, 0)], 20)
    tiny("deepseek_v32").assert_greedy(prompt, output, 20)
