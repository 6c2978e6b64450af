"""What can be shown of the CUDA path without a GPU: its compiled code, and what a step launches."""

import re
from collections import Counter
from unittest import mock

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from kvrelay.common.errors import ConfigError
from kvrelay.engine.sampling.params import SamplingParams
from kvrelay.engine.scheduler.request import Phase, Request
from tests.support import sparse
from tests.support.attention import LAYER, Problem
from tests.support.engines import make_engine
from tests.support.models import random_tokens
from tests.support.needs import need_module

H100_SHARED_BYTES = 227 << 10
SLOW = pytest.mark.slow


@pytest.fixture
def compiled():
    need_module("triton", "cuda")
    from tests.support.triton_backend import compiled_for_sm90

    with compiled_for_sm90() as kernels:
        yield kernels
    for name, kernel in kernels.items():
        assert ".target sm_90" in kernel.asm["ptx"]
        assert kernel.metadata.shared <= H100_SHARED_BYTES, name


def triton_kernels(dtype):
    from kvrelay.engine.kernels.triton.kernels import TritonKernels

    return TritonKernels(getattr(torch, dtype))


def compile_attention(dtype, kv_dtype, head_dim=128, window=0):
    inputs, qkv = Problem([40, 40], 32, 8, head_dim, 16, kv_dtype).step(
        [(0, 39, 40), (1, 0, 40)], getattr(torch, dtype)
    )
    attention = triton_kernels(dtype).attention(inputs)
    attention.store(LAYER, qkv)
    attention.attend(LAYER, qkv, window)


@pytest.mark.parametrize(
    ("dtype", "kv_dtype", "size"),
    [
        ("bfloat16", "bfloat16", "0x10"),
        pytest.param("float16", "float16", "0x10", marks=SLOW),
        pytest.param("bfloat16", "float8_e4m3fn", "0x8", marks=SLOW),
        pytest.param("bfloat16", "int8", "0x8", marks=SLOW),
    ],
)
def test_attention_loads_kv_16_bytes_at_a_time_and_uses_tensor_cores(
    compiled, dtype, kv_dtype, size
):
    compile_attention(dtype, kv_dtype)
    for name, product in (("attend_decode", "mma.sync"), ("attend_prefill", "wgmma.mma_async")):
        ptx = compiled[name].asm["ptx"]
        assert product in ptx
        # Page numbers are copied to shared memory in 4 bytes. The other copies are K's and V's.
        assert set(re.findall(r"cp\.async\.c\w\.shared\.global.*?], (0x\w+)", ptx)) == {"0x4", size}
        assert not re.search(r"ld\.global\S*\.[bu](8|16)\b", ptx)


@SLOW
@pytest.mark.parametrize(
    ("dtype", "head_dim", "window"), [("float32", 128, 0), ("bfloat16", 256, 512)]
)
@pytest.mark.parametrize("kv_dtype", [None, "int8"])
def test_attention_with_large_heads_fits_an_h100(compiled, dtype, kv_dtype, head_dim, window):
    compile_attention(dtype, kv_dtype or dtype, head_dim, window)
    assert {"store_kv", "attend_decode", "attend_prefill"} <= set(compiled)


def compile_other_kernels(dtype, monkeypatch):
    from kvrelay.engine.sampling.cuda import CudaSampler

    def zeros(*shape, dtype=dtype):
        return sparse.noise(*shape, device="cpu", dtype=dtype).zero_()

    kernels, offsets = triton_kernels(dtype), torch.zeros(1, 64, dtype=torch.int64)
    kernels.rms_norm(zeros(2, 4096), zeros(4096, dtype="float32"), 1e-5)
    kernels.norm_heads(zeros(2, 6144), zeros(40, 128, dtype="float32"), 1e-5)
    kernels.gelu_mul(zeros(2, 28672))
    bounds, qkv = Problem([40], 4, 1, 128, 16, dtype).step([(0, 39, 40)], getattr(torch, dtype))
    kernels.sparse.page_score_bounds(bounds, LAYER, qkv)
    queries, weights = zeros(1, 64, 128, dtype="float32"), zeros(1, 64, dtype="float32")
    kernels.sparse.score_tokens(queries, weights, zeros(999), offsets, offsets[0], offsets[0])
    kernels.sparse.copy_units(zeros(4096), zeros(4096), offsets, offsets, 4096)
    kernels.sparse.attend_tokens(zeros(1, 128, 576, dtype="float32"), zeros(999), offsets, 512)
    # The kernel is compiled but not run, and the warm-up uses its output as an index.
    monkeypatch.setattr(torch.Tensor, "new_empty", torch.Tensor.new_zeros)
    CudaSampler(128_256, 1, torch.device("cpu"))


@SLOW
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_the_other_kernels_compile_at_the_sizes_of_real_models(compiled, dtype, monkeypatch):
    compile_other_kernels(dtype, monkeypatch)
    assert len(compiled) == 8


class Operators(TorchDispatchMode):
    """Counts the torch operators that would launch a kernel or a copy on a GPU."""

    def __init__(self, launches):
        super().__init__()
        self._launches = launches

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not operator.is_view and "empty" not in str(operator):
            self._launches[str(operator)] += 1
        return operator(*args, **(kwargs or {}))


class HostReads(TorchFunctionMode):
    """Lists the calls whose result depends on a tensor's values, for which a host must wait."""

    NAMES = re.compile(
        "tolist|item|numpy|cpu|nonzero|unique|masked_select|bincount|__(bool|int|float|index)__"
    )

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if self.NAMES.fullmatch(function.__name__):
            self.names.append(function.__name__)
        return function(*args, **(kwargs or {}))


def one_decode_step(model, num_streams, **settings):
    """The launches, by name, and the host's reads in a step of sampled and penalised streams."""
    need_module("triton", "cuda")
    from triton.runtime.jit import JITFunction

    from tests.support.triton_backend import InterpretedBackend

    launches = Counter()

    def count_launch(kernel, *arguments, **options):
        launches[kernel.__name__] += 1
        if kernel.__name__ == "sample":
            arguments[kernel.arg_names.index("out")].numpy()[:] = 3

    params = SamplingParams(
        *(12, 0.8, 40, 0.9),
        repetition_penalty=1.2,
        frequency_penalty=0.5,
        logit_bias=((4, 1.0),),
        min_tokens=12,
        stop_token_ids=frozenset({5}),
        top_logprobs=2,
    )
    requests = [Request(str(i), random_tokens(2, i), 2, params) for i in range(num_streams)]
    with mock.patch.object(JITFunction, "run", count_launch):
        engine = make_engine(model, backend=InterpretedBackend(), overlap_schedule="on", **settings)
        for request in requests:
            engine.scheduler.add(request)
        for _ in range(6):
            engine.scheduler.start_queued_requests()
            engine.run_batch()
        launches.clear()
        with Operators(launches), HostReads() as reads:
            completed = engine.run_batch()
    assert [entry.request.phase for entry in completed] == [Phase.DECODING] * num_streams
    reads.names.remove("numpy")  # `count_launch`'s own.
    return launches, reads.names


def test_a_step_of_128_streams_reads_back_once_and_launches_no_more_than_one_of_8(tiny):
    few, _ = one_decode_step(tiny(), 8)
    many, reads = one_decode_step(tiny(), 128)
    assert reads == ["numpy"]
    assert many == few
    assert many["sample"] == 1


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_a_dense_layer_takes_at_most_10_launches(tiny, family):
    three, four = (one_decode_step(tiny(family, num_hidden_layers=n), 2)[0] for n in (3, 4))
    assert (four - three)["attend_decode"] == 1
    assert (four - three).total() <= 10


def test_fp8_kv_is_refused_where_no_kernel_reads_it(tiny):
    need_module("triton", "cuda")
    from tests.support.triton_backend import InterpretedBackend

    with pytest.raises(ConfigError, match="--kv-cache-dtype fp8_e4m3 needs --device cuda"):
        make_engine(tiny(), kv_cache_dtype="fp8_e4m3")
    settings = {"kv_cache_dtype": "fp8_e4m3", "enable_hisparse": True}
    with pytest.raises(ConfigError, match="does not work with --enable-hisparse"):
        make_engine(tiny(), backend=InterpretedBackend(), **settings)
