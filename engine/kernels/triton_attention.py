"""Attention on CUDA: chooses the tiles for a step, and launches the Triton kernels."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.cache.layout import CacheGroup
from kvrelay.engine.kernels import triton_kernels
from kvrelay.engine.kernels.base import AttentionInputs

_NO_WINDOW = 2**31 - 1
_PROGRAMS_TO_FILL_A_GPU = 512


def shape_constants(group: CacheGroup, num_heads: int) -> dict[str, int]:
    return {
        "LAYERS": group.num_layers,
        "HEADS": num_heads,
        "KV_HEADS": group.num_kv_heads,
        "DIM": group.head_dim,
        "PAGE": group.page_size,
        "BLOCK_DIM": max(triton.next_power_of_2(group.head_dim), 16),
    }


def tile_constants(group: CacheGroup, max_query_rows: int, num_sequences: int) -> dict[str, Any]:
    """Prefill has queries enough to fill the device. Decode has few, so its keys are split."""
    decoding = max_query_rows == 1
    few_programs = num_sequences * group.num_kv_heads < _PROGRAMS_TO_FILL_A_GPU
    return {
        "DOT": getattr(tl, group.dtype),
        "SPLITS": 8 if decoding and few_programs else 1,
        "BLOCK_QUERIES": 16 if decoding else 64,
        "BLOCK_KEYS": 32 if group.dtype == "float32" else 64,
    }


class TritonAttention:
    def __init__(self, inputs: AttentionInputs) -> None:
        self._inputs = inputs
        group, num_rows = inputs.group, len(inputs.cos)
        self._shape = shape_constants(group, inputs.num_heads)
        self._tiles = tile_constants(group, inputs.max_query_rows, len(inputs.lengths))
        if not inputs.pool.is_cuda and group.dtype == "bfloat16":
            self._tiles["DOT"] = tl.float32  # The interpreter cannot multiply bf16.
        rows = torch.arange(num_rows, device=inputs.pool.device)
        ends = inputs.query_starts[1:].long()
        sequences = torch.searchsorted(ends, rows, right=True)
        positions = inputs.lengths[sequences] - (ends[sequences] - rows)
        pages = inputs.page_tables[sequences, positions // group.page_size].long()
        self._slots = pages * group.page_size + positions % group.page_size

    def store(self, layer: int, qkv: Tensor) -> None:
        inputs = self._inputs
        triton_kernels.store_kv[len(qkv), inputs.group.num_kv_heads](
            qkv,
            inputs.pool,
            inputs.cos,
            inputs.sin,
            self._slots,
            layer,
            LARGEST=torch.finfo(inputs.pool.dtype).max,
            **self._shape,
        )

    def attend(self, layer: int, qkv: Tensor, window: int) -> Tensor:
        inputs, group, splits = self._inputs, self._inputs.group, self._tiles["SPLITS"]
        num_queries = len(qkv) * inputs.num_heads
        out = qkv.new_empty(len(qkv), inputs.num_heads * group.head_dim)
        log_totals = inputs.cos.new_empty(num_queries, splits)
        parts = out if splits == 1 else inputs.cos.new_empty(num_queries, splits, group.head_dim)
        per_sequence = inputs.max_query_rows * inputs.num_heads // group.num_kv_heads
        blocks = triton.cdiv(per_sequence, self._tiles["BLOCK_QUERIES"])
        triton_kernels.attend[blocks * splits, group.num_kv_heads, len(inputs.lengths)](
            qkv,
            inputs.pool,
            inputs.cos,
            inputs.sin,
            inputs.query_starts,
            inputs.lengths,
            inputs.page_tables,
            parts,
            log_totals,
            inputs.page_tables.shape[1],
            layer,
            window or _NO_WINDOW,
            math.log2(math.e) / math.sqrt(group.head_dim),
            **self._tiles,
            **self._shape,
        )
        if splits > 1:
            triton_kernels.merge_splits[(num_queries,)](
                parts, log_totals, out, splits, group.head_dim, self._shape["BLOCK_DIM"]
            )
        return out
