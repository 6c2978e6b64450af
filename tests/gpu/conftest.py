"""The checks of the CUDA path, which `./run gpu-check` runs.

With `--rehearse` they run on the CPU at a tiny size, with the kernels in Triton's interpreter.
Triton must then be imported with TRITON_INTERPRET=1, so a rehearsal needs a process of its own.
"""

import functools
from dataclasses import dataclass

import pytest
import torch

from tests.support.engines import make_engine
from tests.support.needs import need_module
from tests.support.oracles import model_with_oracle


@dataclass(frozen=True)
class Gpu:
    is_real: bool

    @property
    def device(self):
        return torch.device("cuda" if self.is_real else "cpu")

    def size(self, real, rehearsed):
        return real if self.is_real else rehearsed

    def engine(self, model, **settings):
        if self.is_real:
            return make_engine(model, device="cuda", **settings)
        from tests.support.triton_backend import InterpretedBackend

        settings = {"max_running_requests": 2, "chunked_prefill_size": 32, **settings}
        return make_engine(model, backend=InterpretedBackend(), **settings)


@pytest.fixture(scope="session")
def gpu(request):
    need_module("triton", "cuda")
    return Gpu(is_real=not request.config.getoption("rehearse"))


@pytest.fixture
def model_of(tiny, tmp_path):
    """`model_of("gemma")` is a tiny model of that family."""
    return functools.cache(lambda name: model_with_oracle(tiny, tmp_path, name))
