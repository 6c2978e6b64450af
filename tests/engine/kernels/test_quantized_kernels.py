"""Every build of the integer kernels against the weights that `gguf` decodes."""

import platform
import struct
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from kvrelay.engine.kernels.blocks import FORMATS, RUN
from kvrelay.engine.kernels.cpu.build import FLAGS, INSTRUCTION_SETS, SOURCES
from kvrelay.engine.kernels.cpu.quantized import PackedMatrix, QuantizedLinear
from tests.support.blocks import random_blocks, rounded_to_8_bits
from tests.support.needs import need_program


def linear_of(kernels, *matrices, bias=None):
    """Packs each matrix from chunks that cut its strips."""
    packed = [
        PackedMatrix(kernels, len(m.data), [replace(m, data=rows) for rows in m.data.split(7)])
        for m in matrices
    ]
    return QuantizedLinear(kernels, packed, bias)


def assert_product(out, x, weights, added=0):
    expected = rounded_to_8_bits(x) @ weights.double().T + added
    limit = 2e-6 * (x.abs().sum(1, keepdim=True) * weights.abs().amax(1) + 1)
    assert ((out - expected).abs() <= limit).all()


def extreme_cases(name):
    """The codes and activations that give the largest sums, which 16 bits must still hold."""
    x = torch.ones(4, 256) * torch.tensor([[1], [-1], [0], [1e-42]])
    return [(*random_blocks(name, 5, 256, fill), x) for fill in (0x00, 0x7F, 0x80, 0xFF)]


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 256), (49, 512), (200, 768)])
def test_the_product_is_that_of_the_decoded_weights(make_kernels, name, outputs, inputs):
    kernels, (blocks, weights) = make_kernels(), random_blocks(name, outputs, inputs)
    bias = torch.randn(outputs) * weights.abs().mean()
    plain, biased = linear_of(kernels, blocks), linear_of(kernels, blocks, bias=bias)
    for rows in (0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 27):
        x, residual = torch.randn(rows, inputs), torch.randn(rows, outputs) * weights.abs().mean()
        assert_product(plain(x), x, weights)
        assert_product(biased(x, residual), x, weights, bias + residual)
    picked = torch.tensor([outputs - 1, 0, outputs // 2], dtype=torch.int32)
    limit = 1e-6 * weights.abs().max()
    torch.testing.assert_close(plain.rows(picked), weights[picked], atol=limit, rtol=0)


@pytest.mark.parametrize("name", FORMATS)
def test_the_largest_codes_do_not_overflow(make_kernels, name):
    kernels = make_kernels()
    for blocks, weights, x in extreme_cases(name):
        assert_product(linear_of(kernels, blocks)(x), x, weights)


def test_matrices_of_different_formats_lie_side_by_side(make_kernels):
    kernels, x = make_kernels(), torch.randn(11, 256)
    blocks, weights = zip(*(random_blocks(name, 21, 256) for name in FORMATS), strict=True)
    bias = torch.randn(21 * len(FORMATS))
    assert_product(linear_of(kernels, *blocks, bias=bias)(x), x, torch.cat(weights), bias)


@pytest.mark.parametrize("name", FORMATS)
def test_a_row_has_the_same_bits_in_any_batch(make_kernels, name):
    alone = make_kernels(1)
    blocks, x = random_blocks(name, 150, 512)[0], torch.randn(70, 512)
    expected = torch.cat(list(map(linear_of(alone, blocks), x.split(1))))
    for threads, size in ((1, 70), (2, 7), (5, 33)):
        linear = linear_of(make_kernels(threads), blocks)
        assert torch.equal(torch.cat([linear(rows) for rows in x.split(size)]), expected)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_an_activation_that_is_not_finite_spoils_exactly_its_row(make_kernels, bad):
    kernels, x = make_kernels(), torch.randn(3, 256)
    x[1, 77] = bad
    out = linear_of(kernels, random_blocks("Q8_0", 20, 256)[0])(x)
    assert out.isfinite().sum(1).tolist() == [20, 0, 20]


def test_a_lookup_outside_the_matrix_is_refused(make_kernels):
    linear = linear_of(make_kernels(), random_blocks("Q4_0", 20, 32)[0])
    for index in (-1, 20):
        with pytest.raises(IndexError):
            linear.rows(torch.tensor([index]))


if platform.machine() == "x86_64":  # On Arm, the tests above run the NEON kernels themselves.

    @pytest.mark.slow
    @pytest.mark.parametrize("instruction_set", ["neondot", "portable"])
    def test_the_arm_kernels_build_and_multiply_in_an_emulator(instruction_set, tmp_path):
        for program in ("aarch64-linux-gnu-g++", "qemu-aarch64"):
            need_program(program, "apt-get install g++-aarch64-linux-gnu qemu-user")
        compiler = ["aarch64-linux-gnu-g++", *FLAGS, *INSTRUCTION_SETS[instruction_set][1]]
        subprocess.run([*compiler, "-fsyntax-only", *SOURCES.rglob("*.cpp")], check=True)
        source, program = Path(__file__).with_name("quantized_product_main.cpp"), tmp_path / "main"
        subprocess.run([*compiler, "-static", f"-I{SOURCES}", source, "-o", program], check=True)
        torch.manual_seed(0)
        for number, name in enumerate(FORMATS):
            usual = *random_blocks(name, 49, 512), torch.randn(11, 512)
            for blocks, weights, x in [usual, *extreme_cases(name)]:
                outputs, count, size = blocks.data.shape
                sizes = number, outputs, count, blocks.block_inputs // RUN, size, len(x)
                given = struct.pack("6q", *sizes) + blocks.data.numpy().tobytes()
                out = subprocess.check_output(
                    ["qemu-aarch64", program], input=given + x.numpy().tobytes()
                )
                product = torch.frombuffer(bytearray(out), dtype=torch.float32)
                assert_product(product.view(len(x), outputs), x, weights)
