"""Quantized models on the CPU's integer kernels."""

import logging
from unittest import mock

import gguf
import pytest
import torch

from kvrelay.common.errors import ConfigError
from kvrelay.engine.kernels.blocks import FORMATS, GGUF_FORMATS
from kvrelay.engine.kernels.choose import cpu_kernels
from kvrelay.engine.kernels.cpu.kernels import CpuKernels
from kvrelay.engine.quantization import matrix
from kvrelay.engine.quantization.cpu import CpuMethod
from kvrelay.engine.quantization.dense import DenseMethod
from tests.support.blocks import random_blocks, rounded_to_8_bits
from tests.support.engines import generate, logits_of, make_engine
from tests.support.gguf_files import WIDE, tiny_gguf, write_gguf
from tests.support.marks import quick_only_for
from tests.support.models import Model, random_tokens
from tests.support.needs import need_compiler

PROMPTS = [random_tokens(length, length) for length in (1, 18, 70)]


@pytest.fixture(autouse=True)
def compiler():
    need_compiler()


def stacked_logits(engine, prompts=PROMPTS):
    return torch.stack([torch.stack(rows) for rows in logits_of(engine, prompts, 5)[1]])


def without_dense_matrices():
    return mock.patch.object(CpuKernels, "linear", side_effect=AssertionError("dequantized"))


def assert_near_oracle(model, engine):
    """Rounding the activations to 8 bits moves these random models' logits by 2% to 5%."""
    outputs, logits = logits_of(engine, PROMPTS, 5)
    expected = torch.cat([model.logits(*pair) for pair in zip(PROMPTS, outputs, strict=True)])
    found = torch.stack([row for rows in logits for row in rows])
    assert (found - expected).norm() < 0.08 * expected.norm()


def with_rounded_weights(model, name, dtype):
    """The model whose weights are rounded to `dtype`, and then to the format `name`."""
    rounded = Model(model.folder)
    for key, parameter in rounded.oracle.named_parameters():
        if parameter.dim() == 2:
            kind = gguf.GGMLQuantizationType[name.upper() if "proj" in key else "Q8_0"]
            data = gguf.quantize(parameter.detach().to(dtype).float().numpy(), kind)
            parameter.data = torch.from_numpy(gguf.dequantize(data, kind))
    return rounded


@pytest.mark.parametrize("name", quick_only_for(["Q4_K", "Q8_0"], GGUF_FORMATS))
def test_a_gguf_stays_quantized_and_gives_transformers_logits(tiny, tmp_path, name):
    model = tiny_gguf(tiny, tmp_path / "m.gguf", name)
    with without_dense_matrices():
        assert_near_oracle(model, make_engine(model))


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "int8"])
@pytest.mark.parametrize("tp_size", [1, 2])
def test_logits_have_the_same_bits_however_a_request_is_run(
    tiny, tmp_path, kv_cache_dtype, tp_size
):
    model = tiny_gguf(tiny, tmp_path / "m.gguf", GGUF_FORMATS)
    same = {"kv_cache_dtype": kv_cache_dtype, "tp_size": tp_size}
    with without_dense_matrices():
        whole = make_engine(model, **same)
        cut = make_engine(model, chunked_prefill_size=7, page_size=5, threads=3, pp_size=2, **same)
    alone = torch.cat([stacked_logits(whole, [prompt]) for prompt in PROMPTS])
    assert torch.equal(stacked_logits(cut), alone)
    assert torch.equal(stacked_logits(whole), alone)  # Now from the prefix cache.
    assert_near_oracle(model, cut)


@pytest.mark.parametrize("name", ["q8_0", "q4_0"])
def test_quantization_at_load_rounds_as_llama_cpp_does(tiny, name):
    model = with_rounded_weights(tiny(**WIDE), name, torch.float32)
    exact = make_engine(model, quantization=name, dtype="float32")
    for prompt, output in zip(PROMPTS, generate(exact, PROMPTS, 8), strict=True):
        model.assert_greedy(prompt, output, 8)
    model = with_rounded_weights(tiny(**WIDE), name, torch.bfloat16)
    with without_dense_matrices():  # Although this checkpoint is float32.
        assert_near_oracle(model, make_engine(model, quantization=name))


def test_a_matrix_without_whole_blocks_is_not_quantized_at_load(tiny, caplog):
    make_engine(tiny(**WIDE | {"intermediate_size": 40}), quantization="q4_0")
    assert caplog.text.count("matrices with 40 inputs stay in") == 1


@pytest.mark.parametrize(
    ("types", "settings", "named"),
    [(["Q4_K", "Q3_K", "F16"], {}, "Q3_K"), ("Q8_0", {"cpu_kernels": "torch"}, "Q8_0")],
)
def test_a_format_without_a_kernel_loads_with_one_warning(
    tiny, tmp_path, caplog, types, settings, named
):
    model = tiny_gguf(tiny, tmp_path / "m.gguf", types)
    with caplog.at_level(logging.WARNING):
        assert_near_oracle(model, make_engine(model, **settings))
    assert caplog.text.count("cannot multiply by") == 1
    assert f"cannot multiply by {named} weights" in caplog.text


def test_dequantizing_for_an_unquantized_part_of_a_fused_matrix_warns(tiny, tmp_path, caplog):
    make_engine(tiny_gguf(tiny, tmp_path / "m.gguf", ["Q8_0", "F16"]))
    assert caplog.text.count("as one matrix with unquantized ones") == 1


def test_a_large_float32_embedding_does_not_dequantize_a_gguf(tiny, tmp_path):
    source = tiny(**WIDE, vocab_size=2000, tie_word_embeddings=True)
    model = write_gguf(source, tmp_path / "m.gguf", ["F32", *["Q4_0"] * 14])
    with mock.patch.object(DenseMethod, "dense", autospec=True, side_effect=DenseMethod.dense) as f:
        make_engine(model)
    assert [call.args[1].shape for call in f.call_args_list] == [(2000, 256)]


def test_what_cannot_be_quantized_is_refused(tiny, tmp_path):
    with pytest.raises(ConfigError, match="--quantization fp8 needs a CUDA GPU"):
        make_engine(tiny(), quantization="fp8")
    with pytest.raises(ConfigError, match="is already quantized"):
        make_engine(tiny_gguf(tiny, tmp_path / "m.gguf", "Q8_0"), quantization="q4_0")


class StoredBlocks:
    format_name = "test"

    def __init__(self, blocks):
        self._blocks, self.shape = blocks, blocks.shape

    def take_rows(self, rows):
        whole = self._blocks
        return StoredBlocks(type(whole)(whole.format_name, whole.block_inputs, whole.data[rows]))

    def blocks(self):
        return self._blocks


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("own", [range(256, 512), range(288), range(100, 700)])
def test_a_shard_keeps_only_the_blocks_that_hold_its_columns(monkeypatch, name, own):
    monkeypatch.setattr(matrix, "_WEIGHTS_AT_ONCE", 5000)
    blocks, weights = random_blocks(name, 37, 1024, group=1024)
    kernels, x = cpu_kernels("auto", 1), torch.zeros(3, 1024)
    method = CpuMethod(None, DenseMethod(kernels, torch.bfloat16, torch.device("cpu")))
    with mock.patch.object(kernels.arena, "zeros", wraps=kernels.arena.zeros) as zeros:
        shard = method.row_parallel_linear(StoredBlocks(blocks), own, None)
    _, num_blocks, strip_block_bytes = zeros.call_args.args[0]
    row_bytes = num_blocks * strip_block_bytes / kernels.library.kv_strip_outputs()
    assert row_bytes < 0.85 * blocks.data[0].numel()
    x[:, own] = torch.randn(3, len(own))
    expected = rounded_to_8_bits(x) @ weights.double().T
    assert (shard(x[:, own].contiguous()) - expected).norm() < 1e-5 * expected.norm()
    assert (shard.rows(torch.arange(37)) - weights[:, own]).norm() < 1e-6 * weights.norm()
