"""Attention on CUDA: chooses tiles and splits for a step, and launches `attention_kernels.py`.

A *row* is one token that the step computes. A *split* is a part of one sequence's keys, which
decode attends to in a program of its own, as in Flash-Decoding.
"""

import functools
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from kvrelay.cache.layout import KVCacheSpec
from kvrelay.engine.kernels.base import AttentionInputs
from kvrelay.engine.kernels.triton import attention_kernels
from kvrelay.engine.kernels.triton.launching import dot_dtype, dot_size

_LARGE_HEAD = 256  # With more items in a head, the tiles of four warps overflow their registers.
_STORE_ROWS = 16  # The rows that one program of `store_kv` takes.
_LOCATE_ROWS = 1024  # The rows that `locate_rows` takes in one loop iteration.
_MERGED_AT_ONCE = 64  # The partial outputs, each of one head, that `merge_splits` loads together.
# Decode cuts each sequence's keys into *splits*, one for each program, until it has about this many
# programs for each of the GPU's multiprocessors.
_PROGRAMS_PER_MULTIPROCESSOR = 2
_LEAST_SPLIT_KEYS = 64
# A large batch still splits long sequences, so that one does not finish far behind the rest.
_MAX_SPLITS_IN_LARGE_BATCH = 4
_LEAST_SPLIT_KEYS_IN_LARGE_BATCH = 2048


class Gpu(NamedTuple):
    """The properties of a GPU that decide tile sizes and splits."""

    multiprocessors: int
    shared_bytes: int  # The most shared memory that one program may use.


_H100_SHARED_BYTES = 227 << 10


@functools.cache
def describe_gpu(device: torch.device) -> Gpu:
    """Describe `device`. For Triton's interpreter, a CPU counts as an H100 with only 4 SMs."""
    if device.type != "cuda":
        return Gpu(4, _H100_SHARED_BYTES)
    properties: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip:  # torch's ROCm build has no `shared_memory_per_block_optin`.
        return Gpu(properties.multi_processor_count, properties.shared_memory_per_block)
    return Gpu(properties.multi_processor_count, properties.shared_memory_per_block_optin)


@functools.cache
def shape_constants(group: KVCacheSpec, num_heads: int) -> dict[str, int]:
    """The compile-time arguments that describe the heads and the pool to every kernel."""
    return {
        "LAYERS": group.num_layers,
        "HEADS": num_heads,
        "KV_HEADS": group.num_kv_heads,
        "DIM": group.head_dim,
        "PAGE": group.page_size,
        "BLOCK_ITEMS": group.block_bytes // getattr(torch, group.dtype).itemsize,
        "BLOCK_DIM": dot_size(group.head_dim),
    }


@functools.cache
def prefill_tiles(group: KVCacheSpec, dtype: torch.dtype, gpu: Gpu) -> dict[str, int]:
    """Choose the largest tile of queries and keys that fits the GPU's shared memory."""
    if group.head_dim > _LARGE_HEAD:
        rows = 16 if dtype == torch.float32 else 32
        return {"BLOCK_QUERIES": rows, "BLOCK_KEYS": rows, "num_warps": 8, "num_stages": 1}
    if dtype == torch.float32 or group.head_dim > 128:
        return {"BLOCK_QUERIES": 32, "BLOCK_KEYS": 32, "num_warps": 4, "num_stages": 1}
    if gpu.shared_bytes < _H100_SHARED_BYTES:
        return {"BLOCK_QUERIES": 64, "BLOCK_KEYS": 32, "num_warps": 4, "num_stages": 3}
    return {"BLOCK_QUERIES": 128, "BLOCK_KEYS": 64, "num_warps": 8, "num_stages": 3}


@functools.cache
def decode_tiles(group: KVCacheSpec, num_heads: int, dtype: torch.dtype) -> dict[str, int]:
    block_group = triton.next_power_of_2(num_heads // group.num_kv_heads)
    is_large = dtype == torch.float32 or group.head_dim > 128
    is_huge = group.head_dim > _LARGE_HEAD
    return {
        "BLOCK_QUERIES": max(block_group, 16),
        "BLOCK_KEYS": 16 if is_huge and dtype == torch.float32 else 32 if is_large else 64,
        "BLOCK_GROUP": block_group,
        "BLOCK_SPLITS": max(_MERGED_AT_ONCE // block_group, 1),
        "num_warps": 8 if is_huge else 4,
        "num_stages": 1 if is_large else 3,
    }


def decode_splits(num_sequences: int, num_kv_heads: int, gpu: Gpu) -> tuple[int, int]:
    """Return the most splits of a sequence's keys, and the fewest keys that are worth a split.

    Neither depends on the sequences' lengths, so one CUDA graph serves every length.
    """
    to_fill = _PROGRAMS_PER_MULTIPROCESSOR * gpu.multiprocessors // (num_sequences * num_kv_heads)
    if to_fill > 1:
        return to_fill, _LEAST_SPLIT_KEYS
    return _MAX_SPLITS_IN_LARGE_BATCH, _LEAST_SPLIT_KEYS_IN_LARGE_BATCH


class TritonAttention:
    """The `Attention` of one step.

    The first `num_single_rows` sequences go to the decode kernel, the rest to the prefill kernel.
    """

    def __init__(self, inputs: AttentionInputs) -> None:
        self._inputs = inputs
        group, num_sequences = inputs.group, len(inputs.lengths)
        self._gpu = describe_gpu(inputs.pool.device)
        self._shape = shape_constants(group, inputs.num_heads)
        self._locations = inputs.lengths.new_empty(len(inputs.cos), dtype=torch.int64)
        attention_kernels.locate_rows[(num_sequences,)](
            *(inputs.query_starts, inputs.lengths, inputs.page_tables, self._locations),
            *(inputs.page_tables.shape[1], group.page_size, _LOCATE_ROWS),
        )
        if count := inputs.num_single_rows:
            splits, self._least_split_keys = decode_splits(count, group.num_kv_heads, self._gpu)
            self._decode_grid = group.num_kv_heads, count, splits
            self._partial_logs = inputs.cos.new_empty(count, inputs.num_heads, splits)
            self._partial_outs = inputs.cos.new_empty(*self._partial_logs.shape, group.head_dim)
            self._arrivals = inputs.lengths.new_zeros(count, group.num_kv_heads)

    def store(self, layer: int, qkv: Tensor) -> None:
        inputs, num_rows = self._inputs, qkv.shape[0]
        is_int8 = inputs.group.dtype == "int8"
        attention_kernels.store_kv[-(-num_rows // _STORE_ROWS), inputs.group.num_kv_heads](
            *(qkv, inputs.pool, inputs.cos, inputs.sin, self._locations, num_rows, layer),
            LARGEST=torch.finfo(torch.float32 if is_int8 else inputs.pool.dtype).max,
            BLOCK_ROWS=_STORE_ROWS,
            **self._shape,
        )

    def attend(self, layer: int, qkv: Tensor, window: int, sinks: Tensor | None = None) -> Tensor:
        inputs, num_rows = self._inputs, qkv.shape[0]
        out = qkv.new_empty(num_rows, inputs.num_heads * inputs.group.head_dim)
        if inputs.num_single_rows:
            self._attend_decode(layer, qkv, window, sinks, out)
        if inputs.num_single_rows < num_rows:
            self._attend_prefill(layer, qkv, window, sinks, out)
        return out

    def _attend_decode(
        self, layer: int, qkv: Tensor, window: int, sinks: Tensor | None, out: Tensor
    ) -> None:
        inputs = self._inputs
        attention_kernels.attend_decode[self._decode_grid](
            *(qkv, inputs.pool, inputs.cos, inputs.sin, inputs.lengths, inputs.page_tables),
            *(sinks, out, self._partial_outs, self._partial_logs, self._arrivals),
            *(inputs.page_tables.shape[1], layer, self._least_split_keys, window),
            dot_dtype(qkv.dtype),
            **decode_tiles(inputs.group, inputs.num_heads, qkv.dtype),
            **self._shape,
        )

    def _attend_prefill(
        self, layer: int, qkv: Tensor, window: int, sinks: Tensor | None, out: Tensor
    ) -> None:
        inputs, kv_heads = self._inputs, self._inputs.group.num_kv_heads
        first, (num_sequences, max_pages) = inputs.num_single_rows, inputs.page_tables.shape
        tiles = prefill_tiles(inputs.group, qkv.dtype, self._gpu)
        num_queries = (qkv.shape[0] - first) * inputs.num_heads // kv_heads
        num_tiles = num_queries // tiles["BLOCK_QUERIES"] + num_sequences - first
        attention_kernels.attend_prefill[(num_tiles * kv_heads,)](
            *(qkv, inputs.pool, inputs.cos, inputs.sin),
            *(inputs.query_starts, inputs.lengths, inputs.page_tables, sinks, out),
            *(first, num_sequences, max_pages, layer, window, dot_dtype(qkv.dtype)),
            **tiles,
            **self._shape,
        )
