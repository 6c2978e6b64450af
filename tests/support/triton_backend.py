"""The CUDA backend on CPU tensors, for tests on machines without a GPU."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from kvrelay.engine.backends.cuda import CudaBackend
from kvrelay.engine.memory.pool import HostPool


class InterpretedBackend(CudaBackend):
    """A "graph" runs its step again on the tensors that a real one would hold."""

    def __init__(self):
        super().__init__(torch.device("cpu"), capture=lambda runs: runs)

    def host_pool(self, group, num_pages, *, shared):
        return HostPool(group, num_pages, shared=shared)

    def warm_up_rows(self, max_rows):
        return [2]


def compiled_for_sm90():
    return compiled_for(GPUTarget("cuda", 90, 32))


@contextlib.contextmanager
def compiled_for(target):
    """Triton kernels are compiled for `target` instead of launched. Yields them by name."""
    compiled, run = {}, JITFunction.run
    driver = SimpleNamespace(
        get_current_device=lambda: target.arch,  # Triton keeps one compiler for each device.
        get_current_stream=lambda device: 0,
        get_current_target=lambda: target,
    )

    def compile_only(kernel, *arguments, **options):
        compiled[kernel.__name__] = run(kernel, *arguments, **options | {"warmup": True})

    with (
        mock.patch.object(type(triton.runtime.driver), "active", driver),
        mock.patch.object(JITFunction, "run", compile_only),
    ):
        yield compiled
