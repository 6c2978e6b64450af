"""Measures one thread's peak arithmetic rate and bandwidth, for benchmarks/kernels.py.

The loops are in limits.cpp, which is compiled with the same flags as the CPU kernels.
"""

import ctypes
import os
import shlex
import subprocess
import tempfile
import time
from collections.abc import Callable
from ctypes import c_double, c_int64, c_void_p
from dataclasses import dataclass
from pathlib import Path

import torch

from kvrelay.engine.device.host_memory import map_private
from kvrelay.engine.kernels.cpu.build import FLAGS, INSTRUCTION_SETS, SOURCES

_CACHED_FLOATS = 64 << 10  # More than any L1 holds, and less than most L2s.
_REPEATS = 1 << 23


@dataclass(frozen=True)
class Limits:
    """One thread's peak rates, in floating-point operations or bytes per second."""

    float_operations: float
    # On bf16 weights. Above `float_operations` if the CPU multiplies bf16 natively.
    weight_operations: float
    integer_operations: float  # On the bytes of quantized weights.
    memory_bytes: float  # Read from main memory.
    cache_bytes: float  # Read from the L2 cache.


def measure_limits(instruction_set: str, num_bytes: int, rounds: int) -> Limits:
    """Measure each limit as the best of `rounds`. `num_bytes` must far exceed the CPU's caches."""
    library = _build(INSTRUCTION_SETS[instruction_set][1])
    floats, weights, read = library.multiply_floats, library.multiply_weights, library.read_floats
    integers = library.multiply_bytes
    floats.restype = weights.restype = integers.restype = read.restype = c_double
    floats.argtypes = weights.argtypes = integers.argtypes = [c_int64]
    read.argtypes = [c_void_p, c_int64, c_int64, c_int64]
    memory = torch.frombuffer(map_private(num_bytes), dtype=torch.float32).fill_(1)

    def best(work: Callable[..., float], *arguments: int) -> float:
        rates = []
        for _ in range(rounds):
            started_s = time.perf_counter()
            rates.append(work(*arguments) / (time.perf_counter() - started_s))
        return max(rates)

    peak = best(floats, _REPEATS)
    return Limits(
        peak,
        best(weights, _REPEATS) if weights(1) > floats(1) else peak,
        best(integers, _REPEATS),
        max(best(read, memory.data_ptr(), len(memory), 1, ahead) for ahead in (0, 512, 2048)),
        best(read, memory.data_ptr(), _CACHED_FLOATS, 4096, 0),
    )


def _build(flags: list[str]) -> ctypes.CDLL:
    compiler, source = (
        shlex.split(os.environ.get("CXX") or "c++"),
        Path(__file__).with_suffix(".cpp"),
    )
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/limits.so"
        command = [*compiler, *FLAGS, *flags, f"-I{SOURCES}", "-shared", str(source), "-o", library]
        subprocess.run(command, check=True, timeout=300)
        return ctypes.CDLL(library)
