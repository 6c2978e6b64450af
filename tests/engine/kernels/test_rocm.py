"""What can be shown of ROCm without an AMD GPU: the kernels' code for gfx942, and start-up."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from kvrelay.common.errors import ConfigError
from kvrelay.engine.device.devices import choose_device
from kvrelay.worker.ranks import processes
from tests.engine.kernels.test_triton import compile_attention, compile_other_kernels
from tests.engine.quantization.test_quantization import check
from tests.support.engines import make_engine
from tests.support.marks import slow
from tests.support.needs import need_module

MI300X = SimpleNamespace(multi_processor_count=304, shared_memory_per_block=64 << 10)


@pytest.fixture(autouse=True)
def rocm_build(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.2.0")
    monkeypatch.setattr(torch.version, "cuda", None)
    for runtime in ("HIP", "ROCR", "CUDA"):
        monkeypatch.delenv(f"{runtime}_VISIBLE_DEVICES", raising=False)


@pytest.fixture
def compiled(monkeypatch):
    need_module("triton", "cuda")
    from triton.backends.compiler import GPUTarget

    from kvrelay.engine.kernels.triton import attention
    from tests.support.triton_backend import compiled_for

    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: MI300X)
    gpu = attention.describe_gpu.__wrapped__(torch.device("cuda"))
    monkeypatch.setattr(attention, "describe_gpu", lambda device: gpu)
    with compiled_for(GPUTarget("hip", "gfx942", 64)) as kernels:
        yield kernels


def assert_fit_an_mi300x(kernels):
    for name, kernel in kernels.items():
        assert re.search(r'amdgcn_target ".*gfx942', kernel.asm["amdgcn"])
        assert kernel.metadata.shared <= MI300X.shared_memory_per_block, name
        assert kernel.metadata.num_warps * 64 <= 1024, f"{name} has too many threads"


@pytest.mark.parametrize(
    ("dtype", "kv_dtype", "head_dim", "window"),
    [
        slow("bfloat16", "bfloat16", 128, 0),
        slow("float16", "int8", 128, 0),
        slow("float32", "float32", 128, 0),
        slow("bfloat16", "bfloat16", 256, 512),
    ],
)
def test_attention_compiles_and_uses_matrix_cores(compiled, dtype, kv_dtype, head_dim, window):
    compile_attention(dtype, kv_dtype, head_dim, window)
    assert set(compiled) == {"locate_rows", "store_kv", "attend_decode", "attend_prefill"}
    assert_fit_an_mi300x(compiled)
    for name in ("attend_decode", "attend_prefill"):
        assert "v_mfma" in compiled[name].asm["amdgcn"]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_the_row_sparse_and_sampling_kernels_compile(compiled, dtype, monkeypatch):
    compile_other_kernels(dtype, monkeypatch)
    assert len(compiled) == 8
    assert_fit_an_mi300x(compiled)


@pytest.mark.parametrize("size", [slow(8), 8192])
def test_the_checksum_kernel_compiles(compiled, size):
    from kvrelay.engine.kernels.triton.xxh3 import hash_blocks
    from kvrelay.engine.memory.checksums import MIN_HASHED_BYTES

    words, longs = torch.zeros(1, dtype=torch.int32), torch.zeros(1, dtype=torch.int64)
    hash_blocks[(1,)](words, *[longs] * 4, 2, size, max(size, MIN_HASHED_BYTES), num_warps=1)
    assert set(compiled) == {"hash_blocks"}
    assert_fit_an_mi300x(compiled)


@pytest.mark.parametrize(
    ("name", "dtype", "all_rows"),
    [
        ("q4_0", torch.bfloat16, [1]),
        slow("q8_0", torch.bfloat16, [1, 64, 4096]),
        slow("q8_0", torch.float32, [1]),
        slow("int4", torch.float16, [1, 64, 4096]),
        slow("fp8", torch.bfloat16, [1]),
        slow("fp8_blocks", torch.float16, [1]),
    ],
)
def test_the_quantized_product_compiles_without_ptx_or_amds_fp8(compiled, name, dtype, all_rows):
    from kvrelay.engine.quantization.cuda.formats import launcher_for
    from kvrelay.engine.quantization.cuda.linear import QuantizedLinear, kernel_options

    launcher = launcher_for(name, dtype, torch.device("cpu"))
    format = launcher.format
    for tile in launcher.options:
        launcher.options[tile] = kernel_options(format, tile, dtype, torch.device("cuda"))
    codes = torch.zeros(256, 1024, dtype=torch.uint8)
    scales = torch.ones(256, 1024 // (format.block or 1024))
    zero_points = torch.zeros_like(scales) if format.has_zero_points else None
    linear = QuantizedLinear(launcher, codes, scales, None, zero_points)
    for rows in all_rows:
        linear(torch.zeros(rows, 1024, dtype=dtype))
        assert_fit_an_mi300x(compiled)
        assembly = compiled.pop("quantized_matmul").asm["amdgcn"]
        operand = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float32: "f32"}[dtype]
        assert re.search(rf"v_mfma_f32_\w+_{operand}\b", assembly)
        assert not re.search(r"\sv_(cvt|mfma)\w*_[fb][pf]8", assembly)
        # The FP8 decoders pass through subnormal floats, which must not be flushed to zero.
        assert ".amdhsa_float_denorm_mode_32 3" in assembly


@pytest.mark.slow
def test_the_quantized_product_without_ptx_equals_torchs():
    check("stored_equal_torch_with_rocms_options", "float16", interpret=True)


def test_fp8_kv_is_refused(tiny):
    need_module("triton", "cuda")
    from tests.support.triton_backend import InterpretedBackend

    with pytest.raises(ConfigError, match=r"ROCm.*--kv-cache-dtype int8"):
        make_engine(tiny(), backend=InterpretedBackend(), kv_cache_dtype="fp8_e4m3")


def test_auto_does_not_pass_over_an_unusable_gpu_unless_it_is_hidden(monkeypatch):
    def init():
        raise RuntimeError("No HIP GPUs are available")

    exists = Path.exists
    monkeypatch.setattr(Path, "exists", lambda path: str(path) == "/dev/kfd" or exists(path))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", init)
    with pytest.raises(ConfigError, match=r"AMD GPU.*No HIP GPUs.*/dev/kfd"):
        choose_device("auto")
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "")
    assert choose_device("auto").type == "cpu"


def test_ranks_take_their_gpus_from_hips_own_list(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "4,6")
    plan = SimpleNamespace(engine=SimpleNamespace(num_ranks=2, device="cuda"))
    assert processes._gpus_of_ranks(plan) == ["4", "6"]
