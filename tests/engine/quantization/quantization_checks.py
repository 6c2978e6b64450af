"""Triton reads TRITON_INTERPRET on import, so `test_quantization.py` runs these in a process."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from kvrelay.engine.kernels.reference.kernels import TorchKernels
from kvrelay.engine.quantization.at_load import QuantizedAtLoad
from kvrelay.engine.quantization.checkpoints.fp8 import Fp8Matrix
from kvrelay.engine.quantization.checkpoints.integer_matrix import IntegerMatrix
from kvrelay.engine.quantization.checkpoints.mxfp4 import Mxfp4Matrix
from kvrelay.engine.quantization.cuda.formats import FORMATS, launcher_for
from kvrelay.engine.quantization.cuda.linear import QuantizedLinear, kernel_options
from kvrelay.engine.quantization.cuda.matmul import quantized_matmul
from kvrelay.engine.quantization.cuda.method import cuda_linear_method
from kvrelay.engine.quantization.cuda.tiles import FLOAT32_TILES, TILES
from kvrelay.engine.quantization.dense import DenseMethod

# Of the largest error, in units of the outputs' root mean square.
TOLERANCES = {"float32": 2e-5, "float16": 5e-3, "bfloat16": 4e-2}


def method_for(name, dtype, device):
    return cuda_linear_method(name, DenseMethod(TorchKernels(dtype), dtype, torch.device(device)))


def random_scales(outputs, inputs, group_size, largest):
    """Scales that both 16-bit dtypes hold exactly."""
    return torch.randint(64, 256, (outputs, -(-inputs // group_size))) * (largest / 256)


def integer_matrix(outputs, inputs, bits, group_size, symmetric, largest_scale=2**-6):
    codes = torch.randint(1 << bits, (outputs, inputs), dtype=torch.uint8)
    scales = random_scales(outputs, inputs, group_size, largest_scale)
    zero_points = torch.randint_like(scales, 1 << bits, dtype=torch.uint8)
    if symmetric:
        zero_points.fill_(1 << bits - 1)
    name, unpack = f"int{bits}", lambda rows: codes[rows]
    return IntegerMatrix(
        name, bits, range(outputs), inputs, unpack, scales, zero_points, group_size
    )


def fp8_matrix(outputs, inputs, group_size):
    codes = torch.randint(256, (outputs, inputs), dtype=torch.uint8)
    codes[codes & 127 == 127] = 0  # The NaNs.
    scales = random_scales(outputs, inputs, group_size, 2**-12)
    return Fp8Matrix(codes.view(torch.float8_e4m3fn), scales, group_size)


def mxfp4_matrix(outputs, inputs):
    """Its scales reach 8, which overflows if the decoder's correction is folded into them."""
    pairs = torch.randint(256, (outputs, inputs // 32, 16), dtype=torch.uint8)
    return Mxfp4Matrix(pairs, torch.randint(124, 131, pairs.shape[:2], dtype=torch.uint8))


# Makers of the matrices of checkpoints, which take outputs and inputs, and the bits on the device.
STORED = {
    "Q8_0": (lambda *shape: QuantizedAtLoad("Q8_0", torch.randn(shape)), 8.5),
    "Q4_0": (lambda *shape: QuantizedAtLoad("Q4_0", torch.randn(shape)), 4.5),
    "fp8 channel": (lambda *shape: fp8_matrix(*shape, shape[1]), 8.125),
    "fp8 block": (lambda *shape: fp8_matrix(*shape, 128), 8.5),
    "int8 channel": (lambda *shape: integer_matrix(*shape, 8, shape[1], True), 8.5),
    "int4": (lambda *shape: integer_matrix(*shape, 4, 64, True), 4.5),
    "int4 zero points": (lambda *shape: integer_matrix(*shape, 4, 32, False), 5),
    "mxfp4": (mxfp4_matrix, 4.5),
}


def stored_equal_torch(device, dtype_name):
    dtype = getattr(torch, dtype_name)
    torch.manual_seed(0)
    method = method_for(None, dtype, device)
    cases = [(3, 40, 288)]
    if device == "cuda":
        cases += [(rows, 520, 4128) for rows in (1, 16, 32, 64, 128, 256, 512, 4100)]
    for name, (make, _) in STORED.items():
        for rows, outputs, inputs in cases:
            parts = make(outputs, inputs), make(outputs, inputs).take_rows(range(3, outputs))
            weight = torch.cat([part.dequantize() for part in parts]).to(device)
            linear = method.linear(parts, None)
            assert isinstance(linear, QuantizedLinear), name
            x = torch.randn(rows, inputs, device=device).to(dtype)
            expected = x.double() @ weight.double().T
            limit = TOLERANCES[dtype_name] * expected.square().mean().sqrt()
            assert ((linear(x) - expected).abs() <= limit).all(), (name, rows, outputs, inputs)


def rounded(name, weight):
    format = FORMATS[name]
    return format.dequantize(*format.quantize(weight.float().cpu()))


def equal_torch(device, dtype_name, most_cases=100):
    dtype = getattr(torch, dtype_name)
    torch.manual_seed(0)
    for name in ("fp8", "q8_0", "q4_0"):
        method = method_for(name, dtype, device)
        # Rows, outputs and inputs. The long inputs are split, and no size fills its last tile.
        cases = [(3, 70, 1056), (1, 64, 32), (0, 8, 32), (17, 24, 96)]
        if dtype == torch.bfloat16 or device == "cuda":
            cases += [(33, 130, 544), (65, 8, 288), (257, 8, 64)]
        if device == "cuda":
            cases += [(rows, 1040, 4128) for rows in (1, 16, 32, 64, 128, 256, 512, 4100)]
        if name == "fp8":
            cases.append((2, 5, 20))
        for index, (rows, outputs, inputs) in enumerate(cases[: int(most_cases)]):
            weight = (torch.randn(outputs, inputs) * torch.rand(outputs, 1) / inputs**0.5).to(dtype)
            x = torch.randn(rows, inputs + 1, device=device).to(dtype)[:, 1:]
            bias = torch.randn(outputs, device=device).to(dtype) if index % 2 == 0 else None
            residual = (
                torch.randn(rows, outputs, device=device).to(dtype) if index % 3 < 1 else None
            )
            linear = method.linear([weight.to(device)], bias)
            assert isinstance(linear, QuantizedLinear)
            expected = x.double() @ rounded(name, weight).to(device).double().T
            expected += sum(term.double() for term in (bias, residual) if term is not None)
            out = linear(x, residual)
            limit = TOLERANCES[dtype_name] * expected.square().mean().sqrt()
            assert (out.shape, out.dtype) == (expected.shape, dtype)
            assert ((out - expected).abs() <= limit).all(), (name, rows, outputs, inputs)
            for _ in range(20 if device == "cuda" else index == 0):  # `arrivals` is reset.
                assert torch.equal(linear(x, residual), out), "a later launch gave other bits"
        decodes_every_code(name, dtype, device)


def decodes_every_code(name, dtype, device):
    """With scales of 1, the product with the identity matrix is each code's exact value."""
    format = FORMATS[name]
    codes = (torch.arange(256, device=device) % (1 << format.bits)).to(torch.uint8).view(8, 32)
    codes[format.values(codes).isnan()] = 0
    scales = torch.ones(8, 1, device=device)
    linear = QuantizedLinear(launcher_for(name, dtype, torch.device(device)), codes, scales, None)
    out = linear(torch.eye(32, dtype=dtype, device=device))
    assert torch.equal(out.T.float(), format.values(codes)), name


def model_equals_transformers(device, name, family):
    from tests.support.engines import generate, make_engine
    from tests.support.models import TinyModels, random_tokens

    def interpreted(quantization, dense):
        return method_for(quantization, dense.dtype, device)

    with tempfile.TemporaryDirectory() as folder:
        model = TinyModels(Path(folder))(family, intermediate_size=192, num_hidden_layers=2)
        settings = {"quantization": name, "dtype": "float32"}
        if device == "cpu":
            with mock.patch("kvrelay.engine.model_parts.linear_method", interpreted):
                engine = make_engine(model, cpu_kernels="torch", **settings)
        else:
            engine = make_engine(model, device="cuda", chunked_prefill_size=32, **settings)
        lengths, count = ((1, 2, 17, 200), 20) if device == "cuda" else ((2, 9), 4)
        prompts = [random_tokens(length, 0) for length in lengths]
        outputs = generate(engine, prompts, count)
        for parameter_name, parameter in model.oracle.named_parameters():
            if parameter_name.endswith("proj.weight"):
                parameter.data = rounded(name, parameter.data)
            elif parameter.dim() == 2 and name != "fp8":  # The embedding and the head.
                parameter.data = rounded("q8_0", parameter.data)
        for prompt, output in zip(prompts, outputs, strict=True):
            model.assert_greedy(prompt, output, count)
        assert engine.info.weights_revision.endswith(f"+{name}")


def checkpoint_equals_transformers(device, case):
    from tests.support.engines import generate, make_engine
    from tests.support.models import TinyModels, random_tokens
    from tests.support.quantized_checkpoints import packed_model

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(
            QuantizedLinear, "__call__", autospec=True, side_effect=QuantizedLinear.__call__
        ) as product,
    ):
        model = packed_model(TinyModels(Path(folder)), Path(folder), case)
        if device == "cpu":
            with mock.patch("kvrelay.engine.model_parts.linear_method", cuda_linear_method):
                engine = make_engine(model, cpu_kernels="torch", dtype="float32")
        else:
            engine = make_engine(model, device="cuda", dtype="float32")
        prompt, count = random_tokens(9, 0), 20 if device == "cuda" else 3
        model.dequantized.assert_greedy(prompt, *generate(engine, [prompt], count), count)
        assert product.called


def stored_equal_torch_with_rocms_options(dtype_name):
    def options_on_gpu(format, tile, dtype, device):
        return kernel_options(format, tile, dtype, torch.device("cuda"))

    with (
        mock.patch.object(torch.version, "hip", "7.2.0"),
        mock.patch("kvrelay.engine.quantization.cuda.linear.kernel_options", options_on_gpu),
    ):
        stored_equal_torch("cpu", dtype_name)


def compile_for_sm90(name, dtype_name, *most_rows):
    dtype = getattr(torch, dtype_name)
    table = FLOAT32_TILES if dtype == torch.float32 else TILES[name]
    for tile in [table[int(rows)] for rows in most_rows] or table.values():
        constants = kernel_options(FORMATS[name], tile, dtype, torch.device("cuda"))
        options = {key: constants.pop(key) for key in ("num_warps", "num_stages")}
        data = {"float32": "*fp32", "float16": "*fp16", "bfloat16": "*bf16"}[dtype_name]
        types = dict.fromkeys(["x", "bias", "residual", "out"], data)
        types |= {"codes": "*i32", "arrivals": "*i32", "partials": "*fp32"}
        types["scales"] = types["zero_points"] = "*i32" if FORMATS[name].block else "*fp32"
        names = quantized_matmul.arg_names
        aligned = [*types, "num_outputs", "padded_outputs", "num_inputs"]
        hints = {(names.index(key),): [["tt.divisibility", 16]] for key in aligned}
        signature = {
            key: "constexpr" if key in constants else types.get(key, "i32") for key in names
        }
        source = ASTSource(quantized_matmul, signature, constants, hints)
        compiled = triton.compile(source, target=GPUTarget("cuda", 90, 32), options=options)
        assert compiled.metadata.shared <= 227 << 10, "more shared memory than an H100 has"
        if dtype == torch.float32:
            continue
        ptx = compiled.asm["ptx"]
        assert re.search(r"cp\.async\.cg\.shared\.global .*, 0x10", ptx), "no 16-byte loads"
        # A left operand in braces is in registers: decoded weights do not even reach shared memory.
        assert re.search(r"wgmma\.mma_async\S+ \{[^}]+\}, \{", ptx), tile
        assert not re.search(r"(atom|red)\.\S*f(16|32)", ptx), "a float atomic is not deterministic"
        with tempfile.NamedTemporaryFile() as cubin:
            Path(cubin.name).write_bytes(compiled.asm["cubin"])
            command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
            assert "STACK:0 " in subprocess.check_output(command, text=True), f"{tile} spills"


def replays_in_a_graph_without_compiling(name):
    torch.manual_seed(0)
    weight = torch.randn(512, 4096, dtype=torch.bfloat16, device="cuda")
    linear = method_for(name, torch.bfloat16, "cuda").linear([weight], None)
    compiles = []
    triton.knobs.runtime.jit_post_compile_hook = lambda **details: compiles.append(details["repr"])
    for rows in (1, 2, 16, 17, 48, 100, 256, 300, 5000):
        x, residual = weight.new_zeros(rows, 4096), weight.new_zeros(rows, 512)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = linear(x, residual)
        for _ in range(3):
            x.normal_(), residual.normal_()
            graph.replay()
            assert torch.equal(out, linear(x, residual))
    assert not compiles


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
