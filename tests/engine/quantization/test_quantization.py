import importlib
import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from kvrelay.common.config.settings import EngineSettings
from kvrelay.engine import model_parts
from kvrelay.engine.quantization.matrix import to_dense
from kvrelay.engine.tiers.assembly import storage_key_origin
from tests.support.engines import make_engine
from tests.support.needs import need_module
from tests.support.programs import ROOT, environment, run

NAMES = ["fp8", "q8_0", "q4_0"]
DTYPES = ["float32", "float16", "bfloat16"]


@pytest.fixture
def checks():
    need_module("triton", "cuda")
    return importlib.import_module("tests.engine.quantization.quantization_checks")


def run_module(*arguments, interpret):
    need_module("triton", "cuda")
    env = environment(TRITON_INTERPRET=str(int(interpret)))
    result = run("python", "-m", *arguments, env=env, cwd=ROOT, timeout=500)
    assert result.returncode == 0, result.stderr
    return result.stdout


def check(*arguments, interpret):
    run_module("tests.engine.quantization.quantization_checks", *arguments, interpret=interpret)


def llama_cpp_block(name, block):
    """A block's weights after the format's round trip, one float32 operation at a time."""
    largest = max(block, key=abs)
    scale = abs(largest) / np.float32(127) if name == "q8_0" else largest / np.float32(-8)
    ratios = [weight * (1 / scale if scale else scale) for weight in block]
    if name == "q8_0":
        values = [math.copysign(math.floor(abs(float(ratio)) + 0.5), ratio) for ratio in ratios]
    else:
        values = [min(int(ratio + np.float32(8.5)), 15) - 8 for ratio in ratios]
    return [value * float(np.float16(scale)) for value in values]


@pytest.mark.parametrize("name", ["q8_0", "q4_0"])
def test_block_formats_round_as_llama_cpp_does(checks, name):
    weight = torch.randn(40, 64, generator=torch.Generator().manual_seed(0)).bfloat16().float()
    weight[0] = 0
    weight[1, :6] = torch.tensor([127, 0.5, -0.5, 2.5, -2.5, -127])  # Ties of both kinds.
    expected = [llama_cpp_block(name, block) for block in weight.view(-1, 32).numpy()]
    assert checks.rounded(name, weight).view(-1, 32).tolist() == expected


def test_fp8_keeps_four_bits_of_each_weight_whatever_its_rows_size(checks):
    weight = torch.rand(4, 50, generator=torch.Generator().manual_seed(0)) + 0.01
    weight *= torch.tensor([[0], [1e-6], [-1], [1e4]])
    assert ((checks.rounded("fp8", weight) - weight).abs() <= weight.abs() / 16).all()


@pytest.mark.parametrize(("name", "bits"), [("fp8", 8.125), ("q8_0", 8.5), ("q4_0", 4.5)])
def test_packed_weights_take_the_formats_bits_and_unpack_again(checks, name, bits):
    weight = torch.randn(128, 256)
    linear = checks.method_for(name, torch.float32, "cpu").linear([weight], None)
    assert linear.nbytes * 8 == bits * weight.numel()
    for indices in (torch.tensor([5]), torch.tensor([127, 0, 64])):
        assert torch.equal(linear.rows(indices), checks.rounded(name, weight)[indices])


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("own", [range(96), range(32, 96), range(48), range(48, 96)])
def test_a_ranks_shard_has_the_weights_of_the_whole_matrix(checks, name, own):
    weight = torch.randn(10, 96)
    method = checks.method_for(name, torch.float32, "cpu")
    shard = method.row_parallel_linear(weight, own, None)
    assert torch.equal(shard.rows(torch.arange(10)), checks.rounded(name, weight)[:, own])
    assert isinstance(shard, checks.QuantizedLinear) == (name == "fp8" or len(own) != 48)


def test_a_matrix_without_whole_blocks_keeps_its_weights(checks, caplog):
    weight, method = torch.randn(10, 40), checks.method_for("q4_0", torch.float32, "cpu")
    shard = method.row_parallel_linear(weight, range(32), None)
    assert torch.equal(shard.rows(torch.arange(10)), weight[:, :32])
    assert torch.equal(method.linear([weight], None).rows(torch.arange(10)), weight)
    assert "40 inputs" in caplog.text


STORED = [
    "Q8_0",
    "Q4_0",
    "fp8 channel",
    "fp8 block",
    "int8 channel",
    "int4",
    "int4 zero points",
    "mxfp4",
]


@pytest.mark.parametrize("name", STORED)
def test_a_checkpoints_matrix_stays_quantized_and_exact(checks, name, caplog):
    torch.manual_seed(0)
    (make, bits), method = checks.STORED[name], checks.method_for(None, torch.float32, "cpu")
    matrix, indices = make(128, 256), torch.tensor([127, 0, 64])
    for linear in method.linear([matrix], None), method.vocabulary_linear(matrix):
        assert linear.nbytes * 8 == bits * 128 * 256
        assert torch.equal(linear.rows(indices), matrix.dequantize()[indices])
    assert not caplog.records
    for own in range(96, 256), range(48, 96):
        shard = method.row_parallel_linear(matrix, own, None)
        assert torch.equal(shard.rows(indices), matrix.dequantize()[indices][:, own])
        assert isinstance(shard, checks.QuantizedLinear) == (
            name == "fp8 channel" or len(own) != 48
        )


WITHOUT_A_FORMAT = {
    "8 bits with zero points": lambda c: [c.integer_matrix(8, 64, 8, 32, False)],
    "small groups": lambda c: [c.integer_matrix(8, 64, 4, 16, True)],
    "small FP8 blocks": lambda c: [c.fp8_matrix(8, 64, 16)],
    "scales below float16's range": lambda c: [c.integer_matrix(8, 64, 8, 32, True, 2**-20)],
    "activation order": lambda c: [
        replace(c.integer_matrix(8, 64, 4, 32, True), group_indices=torch.arange(64) % 2)
    ],
    "another GGUF type": lambda c: [c.QuantizedAtLoad("Q5_1", torch.randn(8, 64))],
    "two formats": lambda c: [c.fp8_matrix(4, 64, 32), c.fp8_matrix(4, 64, 64)],
    "partly dense": lambda c: [c.fp8_matrix(4, 64, 32), torch.randn(4, 64).half()],
}


@pytest.mark.parametrize("name", WITHOUT_A_FORMAT)
def test_other_matrices_are_dequantized_with_one_warning(checks, name, caplog):
    torch.manual_seed(0)
    weights, method = WITHOUT_A_FORMAT[name](checks), checks.method_for(None, torch.float16, "cpu")
    expected = torch.cat([to_dense(part, torch.float16, torch.device("cpu")) for part in weights])
    for _ in range(2):
        assert torch.equal(method.linear(weights, None).rows(torch.arange(8)), expected)
    [warning] = caplog.messages
    assert "dequantized to torch.float16, and take 2 GB for each billion weights" in warning


def test_each_format_has_its_own_identity_and_stored_pages(tiny, monkeypatch):
    # The names do not depend on the products, so a CPU's unquantized ones can stand in.
    monkeypatch.setattr(model_parts, "linear_method", lambda _, dense: dense)
    infos = [make_engine(tiny(), quantization=name).info for name in [None, *NAMES]]
    assert len({info.identity for info in infos}) == 4
    assert len({storage_key_origin(info, EngineSettings()) for info in infos}) == 4
    assert infos[-1].weights_revision == f"{infos[0].weights_revision}+q4_0"


def test_a_split_product_equals_torch_in_the_interpreter():
    check("equal_torch", "cpu", "bfloat16", "1", interpret=True)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
def test_products_equal_torch_in_the_interpreter(dtype):
    check("equal_torch", "cpu", dtype, interpret=True)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "family"), [("fp8", "llama"), ("q4_0", "qwen2")])
def test_a_model_in_the_interpreter_equals_transformers_on_the_dequantized_weights(name, family):
    check("model_equals_transformers", "cpu", name, family, interpret=True)


@pytest.mark.parametrize(
    "dtype", ["bfloat16", *(pytest.param(name, marks=pytest.mark.slow) for name in DTYPES[:2])]
)
def test_products_with_a_checkpoints_matrices_equal_torch_in_the_interpreter(dtype):
    check("stored_equal_torch", "cpu", dtype, interpret=True)


@pytest.mark.slow
def test_an_awq_model_in_the_interpreter_equals_transformers():
    check("checkpoint_equals_transformers", "cpu", "awq", interpret=True)


def test_a_decode_tile_compiles_to_wide_loads_and_tensor_cores():
    check("compile_for_sm90", "q4_0", "bfloat16", "16", interpret=False)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", [*NAMES, "fp8_blocks", "int4", "mxfp4"])
def test_every_tile_compiles_to_wide_loads_and_tensor_cores(name, dtype):
    check("compile_for_sm90", name, dtype, interpret=False)


@pytest.mark.slow
def test_the_benchmark_runs_in_the_interpreter():
    arguments = ["--device", "cpu", "--hidden", "64", "--rows", "1", "--rounds", "1"]
    assert "q4_0" in run_module("benchmarks.gpu_matmul", *arguments, interpret=True)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
def test_products_equal_torch_on_the_gpu(dtype):
    check("equal_torch", "cuda", dtype, interpret=False)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
def test_products_with_a_checkpoints_matrices_equal_torch_on_the_gpu(dtype):
    check("stored_equal_torch", "cuda", dtype, interpret=False)


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["awq", "gptq"])
def test_a_quantized_checkpoint_on_the_gpu_equals_transformers(case):
    check("checkpoint_equals_transformers", "cuda", case, interpret=False)


@pytest.mark.gpu
def test_products_replay_in_a_graph_and_compile_only_at_load():
    check("replays_in_a_graph_without_compiling", "q4_0", interpret=False)


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
def test_a_model_on_the_gpu_equals_transformers_on_the_dequantized_weights(name):
    check("model_equals_transformers", "cuda", name, "qwen2", interpret=False)


def test_a_large_matrix_is_rounded_a_few_rows_at_a_time(checks, monkeypatch):
    """Gemma 4 E4B's per-layer embeddings would take 11 GB for each float32 temporary."""
    from kvrelay.engine.quantization.cuda.formats import FORMATS

    weight, sizes, format = torch.randn(40, 64).bfloat16().float(), [], FORMATS["q8_0"]
    expected = checks.rounded("q8_0", weight)

    def noted(rows):
        sizes.append(rows.numel())
        return format.quantize(rows)

    monkeypatch.setitem(FORMATS, "q8_0", replace(format, quantize=noted))
    monkeypatch.setattr("kvrelay.engine.quantization.matrix._WEIGHTS_AT_ONCE", 1000)
    table = checks.method_for("q8_0", torch.float32, "cpu").vocabulary_linear(weight)
    assert torch.equal(table.rows(torch.arange(40)), expected)
    assert max(sizes) <= 1000
