"""Passes the tensors of sparse attention to the C++ kernels."""

import ctypes

import torch
from torch import Tensor

from kvrelay.engine.kernels.base import AttentionInputs, HotSlots, LatentPages
from kvrelay.engine.kernels.cpu.library import (
    DTYPES,
    HotSlotsArgs,
    float32_pointer,
    int64_pointer,
    paged_batch,
)
from kvrelay.engine.kernels.cpu.thread_pool import KernelThreadPool
from kvrelay.engine.kernels.reference.sparse import attend_pages_as_tokens


class CpuSparseKernels:
    """The `SparseKernels` in C++, from select.cpp and latent.cpp."""

    def __init__(self, library: ctypes.CDLL, thread_pool: KernelThreadPool) -> None:
        self._library, self._threads = library, thread_pool.handle
        self._thread_pool = thread_pool  # Keeps the handle valid.

    def score_pages(self, summaries: AttentionInputs, layer: int, qkv: Tensor, out: Tensor) -> None:
        batch = ctypes.byref(paged_batch(summaries))
        self._library.kv_score_pages(
            self._threads, batch, float32_pointer(qkv), float32_pointer(out), layer, out.shape[1]
        )

    def score_tokens(
        self,
        queries: Tensor,
        weights: Tensor,
        flat_pool: Tensor,
        key_offsets: Tensor,
        row_sequences: Tensor,
        lengths: Tensor,
    ) -> Tensor:
        out, weights = torch.empty(len(queries), key_offsets.shape[1]), weights.contiguous()
        self._library.kv_score_tokens(
            *(
                self._threads,
                float32_pointer(queries),
                float32_pointer(weights),
                flat_pool.data_ptr(),
            ),
            *(*map(int64_pointer, (key_offsets, row_sequences, lengths)), out.data_ptr()),
            *(DTYPES.index(flat_pool.dtype), *queries.shape, key_offsets.shape[1]),
        )
        return out

    def top_k_indices(self, scores: Tensor, lengths: Tensor, count: int) -> Tensor:
        out = torch.empty(len(scores), count, dtype=torch.int64)
        pointers = float32_pointer(scores), int64_pointer(lengths), out.data_ptr()
        self._library.kv_top(self._threads, *pointers, *scores.shape, count)
        return out

    def swap_in(self, hot: HotSlots, layer: int, wanted: Tensor) -> Tensor:
        item_bytes, out = hot.host.itemsize, torch.empty_like(wanted)
        slots = HotSlotsArgs(
            *(
                pool.data_ptr() + layer * hot.layer_items * item_bytes
                for pool in (hot.host, hot.device)
            ),
            *map(
                int64_pointer,
                (hot.sources, hot.slots, hot.num_slots, hot.unfinished, hot.table_rows),
            ),
            *map(int64_pointer, (hot.resident[layer], hot.used[layer], hot.counts)),
            *(*hot.sources.shape, hot.slots.shape[1], hot.resident.shape[2]),
            *(hot.stride * item_bytes, hot.unit_items * item_bytes, hot.clock),
        )
        pointers = ctypes.byref(slots), int64_pointer(wanted), out.data_ptr()
        self._library.kv_swap_in(self._threads, *pointers, wanted.shape[1])
        return out

    def attend_pages(self, queries: Tensor, pages: LatentPages, width: int) -> Tensor:
        return attend_pages_as_tokens(self, queries, pages, width)

    def attend_tokens(
        self, queries: Tensor, flat_pool: Tensor, key_offsets: Tensor, width: int
    ) -> Tensor:
        out = torch.empty(*queries.shape[:2], width)
        self._library.kv_attend_tokens(
            *(
                self._threads,
                float32_pointer(queries),
                flat_pool.data_ptr(),
                int64_pointer(key_offsets),
                out.data_ptr(),
            ),
            *(DTYPES.index(flat_pool.dtype), *queries.shape, key_offsets.shape[1], width),
        )
        return out
