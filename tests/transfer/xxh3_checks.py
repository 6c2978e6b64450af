"""Triton reads TRITON_INTERPRET on import, so `test_checksums.py` runs each check in a process."""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from kvrelay.cache.layout import KVCacheSpec
from kvrelay.engine.kernels.triton.xxh3 import hash_blocks
from kvrelay.engine.memory.checksums import MIN_HASHED_BYTES, GpuChecksums
from kvrelay.engine.memory.pool import HostPool


def equals_xxhash():
    torch.manual_seed(0)
    for size in (8, 132, 256, 1024, 1028, 1088, 4096):
        pool = HostPool(KVCacheSpec("recurrent", 3, 1, size // 4, 16, "float32"), 3)
        pool.raw.random_(256)
        arguments = [2, 0], [(size, 2 * size)]
        assert GpuChecksums(pool.raw, pool.group, None)(*arguments) == pool.checksums(*arguments)


def compiles_for_sm90():
    types = ["*i32", "*i64", "*i64", "*i64", "*i64", "i32", "constexpr", "constexpr"]
    signature = dict(zip(hash_blocks.arg_names, types, strict=True))
    for size in (8, 8192):
        sizes = {"BLOCK_BYTES": size, "HASHED_BYTES": max(size, MIN_HASHED_BYTES)}
        source = ASTSource(hash_blocks, signature, sizes)
        kernel = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": 1})
        assert "mul.hi.u64" in kernel.asm["ptx"]


if __name__ == "__main__":
    globals()[sys.argv[1]]()
