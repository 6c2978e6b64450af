"""The C++ kernels behind the `SparseKernels` interface."""

import ctypes
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from kvrelay.engine.kernels.base import AttentionInputs, HotSlots
from kvrelay.engine.kernels.cpu.library import DTYPES, HotSlotsArgs, floats, paged_batch

if TYPE_CHECKING:
    from kvrelay.engine.kernels.cpu.kernels import CpuKernels


class CpuSparseKernels:
    def __init__(self, kernels: "CpuKernels") -> None:
        self._kernels = kernels  # Its threads end with it.
        self._library, self._threads = kernels.library, kernels.threads

    def score_pages(self, bounds: AttentionInputs, layer: int, qkv: Tensor, out: Tensor) -> None:
        batch = ctypes.byref(paged_batch(bounds))
        self._library.kv_score_pages(
            self._threads, batch, floats(qkv), floats(out), layer, out.shape[1]
        )

    def score_tokens(
        self,
        queries: Tensor,
        weights: Tensor,
        memory: Tensor,
        keys: Tensor,
        owners: Tensor,
        lengths: Tensor,
    ) -> Tensor:
        out, weights = torch.empty(len(queries), keys.shape[1]), weights.contiguous()
        self._library.kv_score_tokens(
            *(self._threads, floats(queries), floats(weights), memory.data_ptr()),
            *(*map(_longs, (keys, owners, lengths)), out.data_ptr()),
            *(DTYPES.index(memory.dtype), *queries.shape, keys.shape[1]),
        )
        return out

    def top(self, scores: Tensor, lengths: Tensor, count: int) -> Tensor:
        out = torch.empty(len(scores), count, dtype=torch.int64)
        pointers = floats(scores), _longs(lengths), out.data_ptr()
        self._library.kv_top(self._threads, *pointers, *scores.shape, count)
        return out

    def swap_in(self, hot: HotSlots, layer: int, wanted: Tensor) -> Tensor:
        item_bytes, out = hot.host.itemsize, torch.empty_like(wanted)
        slots = HotSlotsArgs(
            *(
                pool.data_ptr() + layer * hot.layer_items * item_bytes
                for pool in (hot.host, hot.device)
            ),
            *map(_longs, (hot.sources, hot.slots, hot.num_slots, hot.unfinished, hot.table_rows)),
            *map(_longs, (hot.resident[layer], hot.used[layer], hot.counts)),
            *(*hot.sources.shape, hot.slots.shape[1], hot.resident.shape[2]),
            *(hot.stride * item_bytes, hot.unit_items * item_bytes, hot.clock),
        )
        pointers = ctypes.byref(slots), _longs(wanted), out.data_ptr()
        self._library.kv_swap_in(self._threads, *pointers, wanted.shape[1])
        return out

    def attend_tokens(self, queries: Tensor, memory: Tensor, keys: Tensor, width: int) -> Tensor:
        out = torch.empty(*queries.shape[:2], width)
        self._library.kv_attend_tokens(
            *(self._threads, floats(queries), memory.data_ptr(), _longs(keys), out.data_ptr()),
            *(DTYPES.index(memory.dtype), *queries.shape, keys.shape[1], width),
        )
        return out


def _longs(x: Tensor) -> int:
    if x.dtype is not torch.int64 or not x.is_contiguous():
        raise ValueError("the sparse CPU kernels take contiguous int64 indices")
    return x.data_ptr()
