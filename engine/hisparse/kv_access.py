"""HiSparse on one rank: prefills are staged on the device, and streams read their hot buffers.

HiSparse keeps all KV in a pool in host memory. A *stream* is a request that is decoding. Its *hot
buffer* on the device caches the KV that it recently attended to. A prefill works in *staging*
pages, which are device pages for its whole prompt. A *span* is one request's tokens in a step.
"""

from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor

from kvrelay.cache.layout import pages_for
from kvrelay.common.model.hisparse import HiSparseConfig
from kvrelay.common.watchdog import Watchdog
from kvrelay.engine.hisparse.indexer import IndexerSelector
from kvrelay.engine.hisparse.quest import QuestSelector
from kvrelay.engine.hisparse.slot_table import HotSlotTable
from kvrelay.engine.kernels.base import Attention
from kvrelay.engine.layers.paged_kv import PagedKV
from kvrelay.engine.step import RequestSpan, Step, SwapStats
from kvrelay.engine.step_inputs import StepInputs
from kvrelay.engine.weights.loader import WeightLoader

_SUMMARY_TOKENS_AT_ONCE = 256  # Tokens to summarize between two heartbeats to the watchdog.


class Selector(Protocol):
    """Picks the tokens that each step attends to, and swaps them into the hot buffers."""

    slot_table: HotSlotTable

    def summarize(self, span: RequestSpan, start: int, stop: int) -> None:
        """Stores on the device the *summaries* of the tokens from `start` up to `stop`.

        A summary is the little that the selector needs in order to score a token or a page.
        """

    def begin(self, step: Step) -> Attention:
        """The attention for a step's streams. It stores new KV in the host pool."""


class HiSparseKV:
    """The `KVAccess` of a rank that runs HiSparse.

    The host pool always has every token's KV. A prefill runs with ordinary attention in staging
    pages on the device, which are copied to the host pool after each step. A stream attends
    through the selector.
    """

    def __init__(
        self,
        loader: WeightLoader,
        sparsity: HiSparseConfig,
        device: PagedKV,
        host: PagedKV,
        num_rows: int,
        watchdog: Watchdog,
    ) -> None:
        self._device = device
        self._host = host
        self._page_size = sparsity.page_size
        self._watchdog = watchdog
        self._selector: Selector
        if latent := loader.config.latent:
            self._selector = IndexerSelector(
                latent, loader.kernels, sparsity, device, host, num_rows
            )
        else:
            self._selector = QuestSelector(loader.kernels, sparsity, device, host, num_rows)
        # Maps `HotBuffer.row` to the serial number of the buffer that last used the row, and how
        # many of that buffer's tokens have been summarized.
        self._summarized: dict[int, tuple[int, int]] = {}
        self._swap_stats = SwapStats()

    def update(self, step: Step) -> None:
        """Does nothing. `begin` uploads the page tables, as streams and prefills use two pools."""

    def begin(self, step: Step, inputs: StepInputs) -> dict[str, Attention]:
        streams = [span for span in step if not span.staging]
        if step[: len(streams)] != streams:
            raise RuntimeError("a step's streams must come before its prefills")
        parts = []
        if streams:
            for span in streams:
                self._update_summaries(span)
            parts.append(self._selector.begin(streams))
        if staged := [self._stage(span) for span in step[len(streams) :]]:
            parts.append(self._device.attention(self._device.inputs(staged)))
        stream_rows = sum(span.num_rows for span in streams)
        attention = (
            parts[0] if len(parts) == 1 else _SplitAttention(parts[0], parts[1], stream_rows)
        )
        return {self._device.pool.group.name: attention}

    def end(self, step: Step) -> None:
        """Copies the pages that the step's prefills wrote to the host pool."""
        host, device = self._host.pool.tensor, self._device.pool.tensor
        for span in step:
            if span.staging:
                for index in range(
                    span.start // self._page_size, pages_for(span.stop, self._page_size)
                ):
                    host[span.pages[index]] = device[span.staging.pages[index]]
        self._swap_stats = self._selector.slot_table.swap_stats()

    def swap_stats(self) -> SwapStats:
        """The bytes of hits and of swap-ins, up to the last step. Any thread may call this."""
        return self._swap_stats

    def _stage(self, span: RequestSpan) -> RequestSpan:
        """Returns a copy of the span whose page table is its staging pages.

        If the staging pages are new, the request's cached prefix is first copied in from the host.
        """
        assert span.staging is not None
        host, device = self._host.pool.tensor, self._device.pool.tensor
        for index in range(pages_for(span.start, self._page_size) if span.staging.is_new else 0):
            self._watchdog.heartbeat()
            device[span.staging.pages[index]] = host[span.pages[index]]
        return replace(span, pages=span.staging.pages)

    def _update_summaries(self, span: RequestSpan) -> None:
        """Has the selector summarize those of the stream's earlier tokens that lack a summary."""
        if not (hot := span.hot_buffer):
            raise RuntimeError(f"request {span.request_id} has no hot buffer")
        serial, done = self._summarized.get(hot.row, (None, 0))
        if serial != hot.serial:
            self._selector.slot_table.clear_row(hot.row)
            done = 0
        for start in range(done, span.start, _SUMMARY_TOKENS_AT_ONCE):
            self._watchdog.heartbeat()
            self._selector.summarize(span, start, min(start + _SUMMARY_TOKENS_AT_ONCE, span.start))
        self._summarized[hot.row] = hot.serial, span.start


class _SplitAttention:
    """A mixed step's attention: `first` for the rows before `boundary`, `second` for the rest."""

    def __init__(self, first: Attention, second: Attention, boundary: int) -> None:
        self._parts = (first, slice(boundary)), (second, slice(boundary, None))

    def store(self, layer: int, qkv: Tensor) -> None:
        for attention, rows in self._parts:
            attention.store(layer, qkv[rows])

    def attend(self, layer: int, qkv: Tensor, window: int, sinks: Tensor | None = None) -> Tensor:
        return torch.cat(
            [each.attend(layer, qkv[rows], window, sinks) for each, rows in self._parts]
        )
