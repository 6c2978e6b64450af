"""Each Triton kernel against the plain torch version of it."""

import pytest
import torch

from kvrelay.cache.layout import KVCacheSpec, pages_for
from kvrelay.engine.kernels.base import LatentPages
from kvrelay.engine.kernels.reference.kernels import TorchKernels
from tests.support import sparse
from tests.support.attention import LAYER, Problem, usual_steps
from tests.support.marks import quick_only_for, slow

pytestmark = pytest.mark.gpu

TOLERANCES = {"float32": 1e-5, "float16": 4e-3, "bfloat16": 3e-2}
# Rehearsed, the 16-bit cases take long and add little: the interpreter computes in float32.
DTYPES = quick_only_for(["float32"], TOLERANCES)
# Query heads, KV heads, head size, page size and window.
SHAPES = [(6, 2, 16, 16, 0), (3, 1, 24, 5, 0), (2, 2, 64, 16, 20), (20, 1, 8, 1, 0)]
REAL_SHAPES = [(32, 8, 128, 16, 0), (8, 4, 256, 16, 1024), (14, 2, 64, 64, 0), (8, 1, 512, 16, 0)]


def triton_kernels(dtype):
    from kvrelay.engine.kernels.triton.kernels import TritonKernels

    return TritonKernels(getattr(torch, dtype))


def compare_attention(gpu, dtype, shape, lengths, steps=usual_steps):
    *shape, window = shape
    problem = Problem(lengths, *shape, dtype, gpu.device)
    attention = triton_kernels(dtype).attention
    problem.compare(attention, steps(lengths), window, TOLERANCES[dtype], getattr(torch, dtype))


@pytest.mark.parametrize("shape", quick_only_for(SHAPES[1:3], SHAPES), ids=str)
@pytest.mark.parametrize("dtype", DTYPES)
def test_attention_equals_torch(gpu, dtype, shape):
    compare_attention(gpu, dtype, shape, gpu.size([1, 2, 17, 150, 1500], [1, 2, 17, 80]))


@pytest.mark.slow
@pytest.mark.parametrize("shape", REAL_SHAPES, ids=str)
def test_attention_equals_torch_in_the_shapes_of_real_models(gpu, shape):
    compare_attention(gpu, "bfloat16", shape, gpu.size([3, 130, 700, 4100], [3]))


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 70])
def test_decode_equals_torch_when_one_sequence_is_split_many_ways(gpu, count):
    def prefill_then_decode(lengths):
        prefills = [[(i, 0, length - 1)] for i, length in enumerate(lengths)]
        return [*prefills, [(i, length - 1, length) for i, length in enumerate(lengths)]]

    lengths = gpu.size([20_000] + [40] * (count - 1), [300] + [2] * min(count - 1, 2))
    compare_attention(gpu, "float16", (4, 2, 64, 16, 0), lengths, prefill_then_decode)


@pytest.mark.parametrize(
    ("dtype", "kv_dtype", "window"),
    [
        ("float32", "float32", 0),
        slow("float32", "int8", 20),
        slow("bfloat16", "bfloat16", 128),
    ],
)
def test_attention_counts_each_sink_once_however_the_keys_are_split(gpu, dtype, kv_dtype, window):
    lengths = gpu.size([2, 150, 1500], [2, 70])
    steps = [[(i, 0, n - 1) for i, n in enumerate(lengths)], usual_steps(lengths)[-1]]
    sinks = torch.tensor([5, -torch.inf, 0, 200], device=gpu.device)
    problem, attention = Problem(lengths, 4, 2, 16, 16, kv_dtype, gpu.device), triton_kernels(dtype)
    tolerance = TOLERANCES[dtype]
    problem.compare(attention.attention, steps, window, tolerance, getattr(torch, dtype), sinks)


@pytest.mark.parametrize(
    ("dtype", "heads", "dim", "width"),
    [("float32", 18, 32, 24), slow("float16", 3, 32, 24), slow("bfloat16", 16, 576, 512)],
)
def test_latent_attention_equals_torch(gpu, dtype, heads, dim, width):
    lengths = gpu.size([1, 17, 3000], [1, 17, 90])
    group = KVCacheSpec("latent", 2, 1, dim, 5, dtype)
    tables = torch.randperm(3 * pages_for(max(lengths), 5), device=gpu.device).view(3, -1).int()
    pool = sparse.noise(tables.numel(), 2, 5, dim, device=gpu.device, dtype=dtype)
    for table, length in zip(tables, lengths, strict=True):
        unwritten = torch.arange(length, len(table) * 5, device=gpu.device)
        pool[table[unwritten // 5], :, unwritten % 5] = torch.nan
    memory, close = pool.view(-1)[5 * dim :], dict.fromkeys(["atol", "rtol"], TOLERANCES[dtype])
    # A single row's keys are split among programs. The rows of a long prefill are never split.
    batches = [[(2, lengths[2])], [(0, 1), (1, 16), (1, 17), (2, 70)]]
    for rows in batches + gpu.size([[(2, n) for n in range(1, 600)]], []):
        pages = LatentPages(
            memory, group, tables, *torch.tensor(rows, device=gpu.device).T.contiguous()
        )
        queries = sparse.noise(len(rows), heads, dim, device=gpu.device) * dim**-0.5
        both = triton_kernels(dtype), TorchKernels(torch.float32)
        results = (kernels.sparse.attend_pages(queries, pages, width) for kernels in both)
        torch.testing.assert_close(*results, **close)


@pytest.mark.parametrize("shape", [SHAPES[0], slow(REAL_SHAPES[0])])
def test_attention_on_fp8_kv_equals_torch_on_the_same_bytes(gpu, shape):
    *shape, window = shape
    lengths = gpu.size([2, 17, 150, 1500], [2, 9])
    problem = Problem(lengths, *shape, "float8_e4m3fn", gpu.device)
    exact = Problem(lengths, *shape, "float16", gpu.device)
    ours, reference = triton_kernels("float16"), TorchKernels(torch.float16)
    for spans in usual_steps(lengths):
        (inputs, qkv), (exact_inputs, _) = (p.step(spans, torch.float16) for p in (problem, exact))
        attention, oracle = ours.attention(inputs), reference.attention(exact_inputs)
        attention.store(LAYER, qkv)
        oracle.store(LAYER, qkv)
        stored = problem.pool.to(torch.float16)
        # e4m3 keeps three bits after the leading one. The interpreter does not round to nearest.
        rounding = gpu.size(1 / 16 + 1e-3, 1 / 2)
        torch.testing.assert_close(stored, exact.pool, rtol=rounding, atol=2**-6, equal_nan=True)
        exact.pool.copy_(stored)
        results = attention.attend(LAYER, qkv, window), oracle.attend(LAYER, qkv, window)
        torch.testing.assert_close(*results, atol=4e-3, rtol=4e-3)


@pytest.mark.parametrize("shape", quick_only_for(SHAPES[1:3], [*SHAPES, *REAL_SHAPES]), ids=str)
@pytest.mark.parametrize("dtype", DTYPES)
def test_attention_on_int8_kv_equals_torch(gpu, dtype, shape):
    *shape, window = shape
    lengths = gpu.size([1, 2, 17, 150, 1500], [2, 40 if shape[2] < 128 else 3])
    problem, attention = (
        Problem(lengths, *shape, "int8", gpu.device),
        triton_kernels(dtype).attention,
    )
    problem.compare(
        attention, usual_steps(lengths), window, TOLERANCES[dtype], getattr(torch, dtype)
    )


@pytest.mark.parametrize("column", [2 * 16, 3 * 16], ids=["key", "value"])
def test_infinite_kv_gives_nan_in_an_int8_pool(gpu, column):
    inputs, qkv = Problem([3], 2, 1, 16, 16, "int8", gpu.device).step([(0, 0, 3)])
    qkv[2, column] = torch.inf
    attention = triton_kernels("float32").attention(inputs)
    attention.store(LAYER, qkv)
    assert attention.attend(LAYER, qkv, 0).isnan().any(1).tolist() == [False, False, True]


@pytest.mark.parametrize("column", [2 * 16, 3 * 16], ids=["key", "value"])
def test_kv_too_large_for_its_dtype_gives_nan_and_is_never_clamped(gpu, column):
    problem = Problem([3], 2, 1, 16, 16, gpu.size("float8_e4m3fn", "float16"), gpu.device)
    inputs, qkv = problem.step([(0, 0, 3)])
    qkv[2, column] = 2 * torch.finfo(problem.pool.dtype).max
    attention = triton_kernels("float32").attention(inputs)
    attention.store(LAYER, qkv)
    assert attention.attend(LAYER, qkv, 0).isnan().any(1).tolist() == [False, False, True]


@pytest.mark.parametrize("dtype", DTYPES)
def test_norms_and_activations_equal_torch(gpu, dtype):
    ours, reference = triton_kernels(dtype), TorchKernels(torch.float32)
    close = {"atol": TOLERANCES[dtype], "rtol": TOLERANCES[dtype], "check_dtype": False}
    for width in (24, 96, gpu.size(4096, 1032), gpu.size(28672, 2064)):
        x = sparse.noise(3, width, device=gpu.device, dtype=dtype) * 3
        weight = sparse.noise(width, device=gpu.device)
        for name, more in (("rms_norm", (weight, 1e-5)), ("silu_mul", ()), ("gelu_mul", ())):
            expected = getattr(reference, name)(x.float(), *more)
            torch.testing.assert_close(getattr(ours, name)(x, *more), expected, **close)
        for gates in (x.flip(1), x[:, 5:6].float()):
            expected = reference.sigmoid_mul(x.float(), gates)
            torch.testing.assert_close(ours.sigmoid_mul(x, gates), expected, **close)
    qkv, weight = x[:, : 13 * 24].contiguous(), weight[: 11 * 24].view(11, 24)
    expected = qkv.float().clone()
    ours.norm_heads(qkv, weight, 1e-6)
    reference.norm_heads(expected, weight, 1e-6)
    torch.testing.assert_close(qkv, expected, **close)


def test_the_indexer_gives_an_overflowed_key_no_score(gpu):
    memory, weights = torch.ones(2 * 16, device=gpu.device), torch.ones(1, 4, device=gpu.device)
    memory[16:] = torch.nan
    keys, row_sequences, lengths = (
        torch.tensor(x, device=gpu.device) for x in ([[0, 16]], [0], [2])
    )
    score_tokens = triton_kernels("float32").sparse.score_tokens
    scores = score_tokens(memory.new_ones(1, 4, 16), weights, memory, keys, row_sequences, lengths)
    assert scores.isnan().tolist() == [[False, True]]


@pytest.mark.parametrize("check", sparse.CHECKS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_sparse_kernels_equal_torch(gpu, dtype, check):
    check(triton_kernels(dtype).sparse, dtype, gpu.device.type, gpu.size(1e-2, 1e-4))
