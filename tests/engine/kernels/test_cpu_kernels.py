"""Every build of the C++ kernels against the torch versions."""

import functools

import pytest
import torch

from kvrelay.engine.kernels.reference.int8_kv import Int8Pages
from kvrelay.engine.kernels.reference.kernels import TorchKernels
from tests.support.attention import LAYER, Problem, usual_steps

ORACLE = TorchKernels(torch.float32)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (7, 5), (33, 49), (96, 200), (1537, 97)])
def test_linear_equals_torch_for_any_shape(make_kernels, dtype, inputs, outputs):
    kernels = make_kernels()
    weight, bias = torch.randn(outputs, inputs).to(dtype), torch.randn(outputs).to(dtype)
    for rows in (1, 2, 3, 4, 5, 6, 7, 8, 9, 70):
        x, residual = torch.randn(rows, inputs), torch.randn(rows, outputs)
        rounds_x = kernels.name == "avx512bf16" and dtype == torch.bfloat16
        product = (x.bfloat16() if rounds_x else x).double() @ weight.double().T
        close = functools.partial(torch.testing.assert_close, atol=1e-5 * inputs**0.5, rtol=1e-5)
        close(kernels.linear(weight, None)(x), product.float())
        close(kernels.linear(weight, bias)(x, residual), (product + bias + residual).float())
    picked = torch.tensor([outputs - 1, 0, outputs // 2], dtype=torch.int32)
    assert torch.equal(kernels.linear(weight, None).rows(picked), weight[picked].float())


@pytest.mark.parametrize("width", [1, 7, 16, 100, 4099])
def test_norm_and_activation_equal_torch(make_kernels, width):
    kernels, x, weight = make_kernels(), torch.randn(37, width) * 5, torch.randn(width)
    torch.testing.assert_close(kernels.rms_norm(x, weight, 1e-5), ORACLE.rms_norm(x, weight, 1e-5))
    gate_up = torch.randn(37, 2 * width) * 4
    gate_up[:6, 0] = torch.tensor([-1e4, -90, -20, 0, 90, 1e4])
    torch.testing.assert_close(kernels.silu_mul(gate_up), ORACLE.silu_mul(gate_up))
    torch.testing.assert_close(kernels.gelu_mul(gate_up), ORACLE.gelu_mul(gate_up))


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float32", 1e-5), ("float16", 1e-4), ("int8", 1e-5)]
)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "page_size", "window"),
    [
        (9, 3, 64, 16, 0),
        (2, 2, 16, 32, 0),
        (7, 1, 80, 48, 0),
        (4, 2, 6, 1, 0),
        (5, 1, 24, 5, 40),
        (2, 1, 128, 256, 0),
        (4, 1, 32, 16, 1),
        (3, 1, 32, 16, 130),
    ],
)
def test_attention_equals_torch(
    make_kernels, dtype, tolerance, heads, kv_heads, dim, page_size, window
):
    lengths = [1, 2, 17, 128, 129, 290]
    problem = Problem(lengths, heads, kv_heads, dim, page_size, dtype)
    problem.compare(make_kernels().attention, usual_steps(lengths), window, tolerance)


def test_the_store_rounds_like_torch_and_marks_what_does_not_fit(make_kernels):
    problem = Problem([64], 1, 1, 64, 16, "float16")
    problem.qkv[0] *= 10.0 ** torch.linspace(-9, 6, 64)[:, None]
    problem.qkv[0][:2, -1] = torch.tensor([65519.0, 65520.0])  # Only the first fits.
    inputs, qkv = problem.step([(0, 0, 64)])
    ORACLE.attention(inputs).store(LAYER, qkv)
    expected = problem.pool[:, :, LAYER].clone()
    problem.pool.zero_()
    make_kernels().attention(inputs).store(LAYER, qkv)
    assert expected.nan_to_num().abs().max() == 65504
    assert expected[:, :, 0].isnan().any()
    torch.testing.assert_close(problem.pool[:, :, LAYER], expected, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize(("dim", "page_size"), [(64, 16), (24, 5)])
def test_the_int8_store_writes_the_same_bytes_as_torch_at_any_size(make_kernels, dim, page_size):
    problem = Problem([80], 1, 1, dim, page_size, "int8")
    problem.qkv[0] *= 10.0 ** torch.linspace(-42, 37.5, 80)[:, None]
    problem.qkv[0][0] = 0
    problem.qkv[0][1, -4:] = torch.tensor([127, 0.5, 1.5, -2.5])  # Ties go to the even code.
    problem.qkv[0][2, dim : 2 * dim] = 2e38  # The key is finite, but its transform is not.
    inputs, qkv = problem.step([(0, 0, 80)])
    ORACLE.attention(inputs).store(LAYER, qkv)
    expected = problem.pool.clone()
    problem.pool.fill_(problem.nan)
    make_kernels().attention(inputs).store(LAYER, qkv)
    assert torch.equal(problem.pool, expected)
    stored, page = Int8Pages(expected[:, :, LAYER], problem.group), problem.tables[0, 0]
    assert stored.value_codes[page, 1, 0, -4:].tolist() == [127, 0, 2, -2]
    assert stored.key_scales[page, :4, 0].isnan().tolist() == [False, False, True, False]


@pytest.mark.parametrize("column", [2 * 16, 4 * 16], ids=["key", "value"])
@pytest.mark.parametrize("window", [0, 30])
@pytest.mark.parametrize(
    ("dtype", "item"), [("float16", -1e6), ("int8", -torch.inf), ("int8", torch.nan)]
)
def test_exactly_the_queries_that_see_overflowed_kv_become_nan(
    make_kernels, dtype, item, column, window
):
    for kernels in (make_kernels(), ORACLE):
        problem = Problem([200], 2, 2, 16, 16, dtype)
        problem.qkv[0][100, column] = item
        inputs, qkv = problem.step([(0, 0, 200)])
        attention = kernels.attention(inputs)
        attention.store(LAYER, qkv)
        expected = torch.zeros(200, 32, dtype=torch.bool)
        expected[100 : 100 + (window or 100), :16] = True
        assert torch.equal(attention.attend(LAYER, qkv, window).isnan(), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_row_of_a_product_has_the_same_bits_in_any_batch(make_kernels, dtype):
    weight, x = torch.randn(150, 333).to(dtype), torch.randn(200, 333)
    alone = make_kernels(1).linear(weight, None)
    expected = torch.cat([alone(row) for row in x.split(1)])
    for threads, size in ((1, 200), (2, 7), (5, 33)):
        linear = make_kernels(threads).linear(weight, None)
        assert torch.equal(torch.cat([linear(rows) for rows in x.split(size)]), expected)


@pytest.mark.parametrize("window", [0, 150])
@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_attention_has_the_same_bits_for_any_chunks_pages_and_threads(make_kernels, dtype, window):
    def attend(chunk, page_size, threads):
        problem, kernels, parts = (
            Problem([300], 6, 2, 32, page_size, dtype),
            make_kernels(threads),
            [],
        )
        problem.qkv[0] = qkv_of_all
        problem.angles = angles
        for start in range(0, 300, chunk):
            inputs, qkv = problem.step([(0, start, min(start + chunk, 300))])
            attention = kernels.attention(inputs)
            attention.store(LAYER, qkv)
            parts.append(attention.attend(LAYER, qkv, window))
        return torch.cat(parts)

    qkv_of_all, angles = torch.randn(300, 320), torch.rand(300, 16)
    expected = attend(1, 16, 1)
    for way in ((300, 16, 1), (7, 16, 2), (129, 3, 4), (299, 64, 3)):
        assert torch.equal(attend(*way), expected), way
