"""HiSparse on one rank: prefills are staged on the device, and streams read their hot buffers."""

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

_SUMMARY_TOKENS_AT_ONCE = 256


class Selector(Protocol):
    books: HotSlotTable

    def summarize(self, span: RequestSpan, start: int, stop: int) -> None:
        """Brings to the device what selection needs of those earlier tokens."""

    def begin(self, step: Step) -> Attention:
        """Its `store` writes to the host pool, which therefore always has every token."""


class HiSparseKV:
    def __init__(
        self,
        model: WeightLoader,
        sparsity: HiSparseConfig,
        device: PagedKV,
        host: PagedKV,
        num_rows: int,
        watchdog: Watchdog,
    ) -> None:
        self._device = device
        self._host = host
        self._size = sparsity.page_size
        self._watchdog = watchdog
        self._selector: Selector
        if latent := model.config.latent:
            self._selector = IndexerSelector(
                latent, model.kernels, sparsity, device, host, num_rows
            )
        else:
            self._selector = QuestSelector(model.kernels, sparsity, device, host, num_rows)
        self._summarized: dict[int, tuple[int, int]] = {}  # By row: a serial, and its tokens.
        self._swaps = SwapStats()

    def update(self, step: Step) -> None:
        """`begin` updates the page tables, as each part of a step uses another pool's."""

    def begin(self, step: Step, inputs: StepInputs) -> dict[str, Attention]:
        streams = [span for span in step if not span.staging]
        if step[: len(streams)] != streams:
            raise RuntimeError("a step's streams must come before its prefills")
        parts = []
        if streams:
            for span in streams:
                self._bring_up_to_date(span)
            parts.append(self._selector.begin(streams))
        if staged := [self._stage(span) for span in step[len(streams) :]]:
            parts.append(self._device.attention(self._device.inputs(staged)))
        cut = sum(span.num_rows for span in streams)
        attention = parts[0] if len(parts) == 1 else _SplitAttention(parts[0], parts[1], cut)
        return {self._device.pool.group.name: attention}

    def end(self, step: Step) -> None:
        host, device = self._host.pool.tensor, self._device.pool.tensor
        for span in step:
            if span.staging:
                for index in range(span.start // self._size, pages_for(span.stop, self._size)):
                    host[span.pages[index]] = device[span.staging.pages[index]]
        self._swaps = self._selector.books.swaps()

    def swaps(self) -> SwapStats:
        """For any thread."""
        return self._swaps

    def _stage(self, span: RequestSpan) -> RequestSpan:
        assert span.staging is not None
        host, device = self._host.pool.tensor, self._device.pool.tensor
        for index in range(pages_for(span.start, self._size) if span.staging.is_new else 0):
            self._watchdog.beat()
            device[span.staging.pages[index]] = host[span.pages[index]]
        return replace(span, pages=span.staging.pages)

    def _bring_up_to_date(self, span: RequestSpan) -> None:
        if not (hot := span.hot):
            raise RuntimeError(f"request {span.request_id} has no hot buffer")
        serial, done = self._summarized.get(hot.row, (None, 0))
        if serial != hot.serial:
            self._selector.books.empty(hot.row)
            done = 0
        for start in range(done, span.start, _SUMMARY_TOKENS_AT_ONCE):
            self._watchdog.beat()
            self._selector.summarize(span, start, min(start + _SUMMARY_TOKENS_AT_ONCE, span.start))
        self._summarized[hot.row] = hot.serial, span.start


class _SplitAttention:
    """One attention for the rows before `cut`, and another for the rest."""

    def __init__(self, first: Attention, second: Attention, cut: int) -> None:
        self._parts = (first, slice(cut)), (second, slice(cut, None))

    def store(self, layer: int, qkv: Tensor) -> None:
        for attention, rows in self._parts:
            attention.store(layer, qkv[rows])

    def attend(self, layer: int, qkv: Tensor, window: int) -> Tensor:
        return torch.cat([each.attend(layer, qkv[rows], window) for each, rows in self._parts])
