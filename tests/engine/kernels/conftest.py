import functools
from pathlib import Path

import pytest
import torch

from kvrelay.engine.kernels.cpu.build import INSTRUCTION_SETS, build, runnable_instruction_sets
from kvrelay.engine.kernels.cpu.kernels import CpuKernels
from tests.support.marks import slow
from tests.support.needs import need_compiler

SOFTWARE = Path(__file__).with_name("avx512_in_software")


@functools.cache
def library(name):
    flags = INSTRUCTION_SETS[name][1]
    if name not in runnable_instruction_sets():
        flags = [*(flag for flag in flags if flag.startswith("-D")), f"-I{SOFTWARE}", "-O1"]
    return build(flags)


# The two VNNI builds only combine parts of the other builds, so they are left to the full tier.
@pytest.fixture(
    params=[
        slow(name) if name.endswith("vnni") else name
        for name in sorted({*runnable_instruction_sets(), "avx512", "avx512bf16"})
    ]
)
def make_kernels(request):
    need_compiler()
    torch.manual_seed(0)
    return lambda threads=3: CpuKernels(request.param, library(request.param), threads)
