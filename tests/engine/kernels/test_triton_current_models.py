"""The kernels of experts, DeltaNet, sinks and latent attention, compiled for GPUs at real sizes."""

import re
from dataclasses import replace

import pytest
import torch

from kvrelay.cache.layout import KVCacheSpec
from kvrelay.engine.kernels.base import LatentPages
from tests.engine.kernels.test_triton import one_decode_step, triton_kernels
from tests.support.attention import LAYER, Problem
from tests.support.delta_net import QWEN3_5, delta_net_step
from tests.support.experts import RULES, dense_matrix, expert_layers
from tests.support.marks import quick_only_for, slow
from tests.support.models import CURRENT_MODELS
from tests.support.needs import need_module

# Triton's target, and the shared memory that a kernel must fit. Kernels for an H100 are held to the
# 99 KiB of the smallest NVIDIA GPUs.
TARGETS = {"sm_90": (("cuda", 90, 32), 99 << 10), "gfx942": (("hip", "gfx942", 64), 64 << 10)}


@pytest.fixture
def compiled(target, monkeypatch):
    """The kernels that the test launches, by name, compiled with the options of a real GPU."""
    need_module("triton", "cuda")
    from triton.backends.compiler import GPUTarget

    from kvrelay.engine.kernels.triton import attention
    from kvrelay.engine.quantization.cuda import linear
    from tests.support.triton_backend import compiled_for

    (description, shared_bytes), options = TARGETS[target], linear.format_options
    monkeypatch.setattr(torch.version, "hip", "7.2.0" if target == "gfx942" else None)
    monkeypatch.setattr(attention, "describe_gpu", lambda _: attention.Gpu(132, shared_bytes))
    monkeypatch.setattr(linear, "format_options", lambda *a: options(*a[:2], torch.device("cuda")))
    with compiled_for(GPUTarget(*description)) as kernels:
        yield kernels


def assert_fit(kernels, target, matrix_kernels):
    """All kernels fit the shared memory, and the `matrix_kernels` use tensor or matrix cores."""
    for name, kernel in kernels.items():
        assert kernel.metadata.shared <= TARGETS[target][1], name
    for name in matrix_kernels:
        assembly = kernels[name].asm
        assert re.search(r"mma\.sync|wgmma|v_mfma", assembly.get("ptx") or assembly["amdgcn"]), name


@pytest.mark.parametrize(
    ("target", "format", "rule", "all_rows"),
    [
        ("sm_90", "mxfp4", "gpt_oss", [1]),
        slow("sm_90", "mxfp4", "gpt_oss", [40, 400]),
        slow("sm_90", "dense", "deepseek", [1, 40, 400]),
        slow("sm_90", "fp8 channel", "gemma4", [1]),
        slow("sm_90", "int4 zero points", "qwen3_moe", [1]),
        slow("gfx942", "dense", "deepseek", [1, 400]),
        slow("gfx942", "mxfp4", "gpt_oss", [1]),
    ],
    ids=str,
)
def test_experts_compile_to_wide_loads_and_tensor_cores(compiled, target, format, rule, all_rows):
    from tests.engine.quantization.quantization_checks import STORED

    config, is_dense = replace(RULES[rule], width=2880), format == "dense"
    name = "dense_expert_matmul" if is_dense else "quantized_expert_matmul"
    makers = [dense_matrix if is_dense else STORED[format][0]]
    experts, _ = expert_layers(config, torch.bfloat16, torch.device("cpu"), 2880, range(1), makers)
    for rows in all_rows:
        experts(torch.zeros(rows, 2880), torch.zeros(rows, config.count), None)
        assert set(compiled) == {"route", name, "activate_choices", "sum_choices"}
        assert_fit(compiled, target, [name])
        if ptx := compiled[name].asm.get("ptx"):
            # Only a quantized format's scales are copied to shared memory in 4 bytes.
            copies = set(re.findall(r"cp\.async\.c\w\.shared\.global.*?], (0x\w+)", ptx))
            assert copies == ({"0x10"} if is_dense or format == "fp8 channel" else {"0x10", "0x4"})


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_delta_net_compiles_for_the_heads_of_qwen3_5(compiled, target):
    inputs, arguments = delta_net_step(QWEN3_5, [(1, 0, 0), (40, 1, 1)], torch.bfloat16, "cpu")
    triton_kernels("bfloat16").recurrence(inputs).delta_net(*arguments)
    assert len(compiled) == 5
    assert_fit(compiled, target, ["prepare_chunks", "advance_chunks"])


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_attention_with_sinks_and_the_512_item_heads_of_gemma_4_compiles(compiled, target):
    problem = Problem([40, 40], 32, 4, 512, 16, "bfloat16")
    inputs, qkv = problem.step([(0, 39, 40), (1, 0, 40)], torch.bfloat16)
    triton_kernels("bfloat16").attention(inputs).attend(LAYER, qkv, 0, torch.zeros(32))
    assert_fit(compiled, target, ["attend_decode", "attend_prefill"])


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_latent_attention_and_the_output_gate_compile(compiled, target):
    group, zero = KVCacheSpec("latent", 2, 1, 576, 16, "bfloat16"), torch.zeros(1).long()
    kernels, x = triton_kernels("bfloat16"), torch.zeros(1, 4096).bfloat16()
    pages = LatentPages(x[0], group, zero[None].int(), zero, zero)
    kernels.sparse.attend_pages(torch.zeros(1, 128, 576), pages, 512)
    kernels.sigmoid_mul(x, x)
    assert set(compiled) == {"attend_latent", "sigmoid_mul"}
    assert_fit(compiled, target, ["attend_latent"])


GRAPHED_MODELS = [name for name in CURRENT_MODELS if name != "granite_moe"]  # It has Mamba-2.


@pytest.mark.parametrize("name", quick_only_for(["qwen3_5_moe", "deepseek_v3"], GRAPHED_MODELS))
def test_a_decode_step_is_a_graph_that_neither_reads_back_nor_uploads(tiny, name, monkeypatch):
    """A CUDA graph would repeat an upload's first values for ever."""
    need_module("triton", "cuda")
    from kvrelay.engine.runner.cuda_graphs import DecodeGraphs

    graphs, uploads, build, from_numpy = [], [], DecodeGraphs.__init__, torch.from_numpy

    def build_watched(self, forward, *arguments):
        def watched(inputs, x):
            before = len(uploads)
            out = forward(inputs, x)
            graphs.append((len(x), uploads[before:]))
            return out

        build(self, watched, *arguments)

    monkeypatch.setattr(DecodeGraphs, "__init__", build_watched)
    monkeypatch.setattr(torch, "from_numpy", lambda x: uploads.append(x) or from_numpy(x))
    _, reads = one_decode_step(tiny(**CURRENT_MODELS[name]), 3)
    assert reads == ["numpy"]  # The sampled tokens.
    assert graphs[-1] == (4, [])


def test_a_layer_takes_six_launches_for_its_experts_however_many_it_has(tiny):
    few, many = (one_decode_step(tiny("qwen3_moe", num_experts=n), 2)[0] for n in (6, 24))
    assert few == many
    deeper = one_decode_step(tiny("qwen3_moe", num_hidden_layers=4), 2)[0] - few
    assert deeper["dense_expert_matmul"] == 2
    assert deeper.total() <= 7 + 2 + 6  # Attention with both norms, the router, and the experts.
