"""Triton reads TRITON_INTERPRET on import, so `test_triton.py` runs each of these in a process."""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from kvrelay.cache.layout import CacheGroup
from kvrelay.engine.kernels import triton_kernels, triton_sparse
from kvrelay.engine.kernels.triton_attention import TritonAttention, shape_constants, tile_constants
from tests.support import sparse
from tests.support.attention import Problem, usual_steps

TOLERANCES = {"float32": 1e-5, "float16": 4e-3, "bfloat16": 3e-2}


def equal_torch(device, dtype):
    lengths = [1, 2, 17, 80] if device == "cpu" else [1, 2, 17, 150, 1500]
    for *shape, window in [
        (6, 2, 16, 16, 0),
        (3, 1, 24, 5, 0),
        (2, 2, 64, 16, 20),
        (20, 1, 8, 1, 0),
    ]:
        problem = Problem(lengths, *shape, dtype, device)
        steps = usual_steps(lengths)
        problem.compare(TritonAttention, steps, window, TOLERANCES[dtype], getattr(torch, dtype))
    for check in sparse.CHECKS:
        check(triton_sparse.TritonSparse(), dtype, device, 1e-4 if device == "cpu" else 1e-2)


def compile_for_sm90(dtype):
    group = CacheGroup("full", 32, 8, 128, 16, dtype)
    data = {"float32": "*fp32", "float16": "*fp16", "bfloat16": "*bf16"}[dtype]
    types = dict.fromkeys(["cos", "sin", "log_totals", "parts"], "*fp32")
    types |= dict.fromkeys(["query_starts", "lengths", "page_tables"], "*i32")
    types |= {"qkv": data, "pool": data, "slots": "*i64", "scale": "fp32"}
    types |= dict.fromkeys(["memory", "host", "device"], data)
    types |= dict.fromkeys(["keys", "owners", "sources", "destinations"], "*i64")
    types |= dict.fromkeys(["queries", "weights"], "*fp32")
    shape = shape_constants(group, 32)
    tiles = {"BLOCK_KEYS": triton_sparse.BLOCK_KEYS, "BLOCK_HEADS": triton_sparse.BLOCK_HEADS}
    tiles["PRECISION"] = "ieee" if dtype == "float32" else "tf32"
    latent = {"HEADS": 128, "DIM": 576, "WIDTH": 512, "BLOCK_WIDTH": 512, "BLOCK_REST": 64}
    decode = tile_constants(group, 1, 16)
    for kernel, out, constants in [
        (triton_kernels.store_kv, None, {"LARGEST": torch.finfo(getattr(torch, dtype)).max}),
        (triton_kernels.attend, data, tile_constants(group, 512, 1)),
        (triton_kernels.attend, "*fp32", decode),
        (triton_kernels.merge_splits, data, decode),
        (triton_sparse.bound_pages, "*fp32", tiles | {"HEADS": 4}),
        (triton_sparse.score_tokens, "*fp32", tiles | {"HEADS": 64, "BLOCK_HEADS": 64}),
        (triton_sparse.copy_units, None, {"WIDTH": 4096, "BLOCK_ITEMS": triton_sparse.BLOCK_ITEMS}),
        (triton_sparse.attend_tokens, "*fp32", tiles | latent),
    ]:
        constants = {k: v for k, v in (shape | constants).items() if k in kernel.arg_names}
        known = types | {"out": out} | dict.fromkeys(constants, "constexpr")
        signature = {name: known.get(name, "i32") for name in kernel.arg_names}
        source = ASTSource(kernel, signature, constants)
        compiled = triton.compile(source, target=GPUTarget("cuda", 90, 32))
        assert ".target sm_90" in compiled.asm["ptx"]
        assert compiled.metadata.shared <= 227 << 10, "more shared memory than an H100 has"


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
