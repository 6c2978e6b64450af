"""What each slot of each hot buffer holds, layer by layer and KV head by KV head."""

from itertools import count

import torch
from torch import Tensor

from kvrelay.engine.kernels.base import HotSlots
from kvrelay.engine.memory.pool import KVPool
from kvrelay.engine.step import HotBuffer, RequestSpan, SwapStats


def hot_buffer_of(span: RequestSpan) -> HotBuffer:
    assert span.hot is not None
    return span.hot


class HotSlotTable:
    def __init__(
        self,
        device: KVPool,
        host: KVPool,
        num_rows: int,
        num_slots: int,
        unit_items: int,
        stride: int,
    ) -> None:
        self._pools = host.tensor.view(-1), device.tensor.view(-1)
        self._group = group = device.group
        self._unit_items = unit_items
        self._stride = stride
        # Each row is emptied before its first use, so host memory is touched only as needed.
        shape = group.num_layers, num_rows * group.num_kv_heads, num_slots
        self._resident, self._used = (
            self._pools[1].new_empty(shape, dtype=torch.int64) for _ in "ru"
        )
        self._counts = self._resident.new_zeros(2)
        self._clock = count(1)

    def empty(self, row: int) -> None:
        lines = slice(row * self._group.num_kv_heads, (row + 1) * self._group.num_kv_heads)
        self._resident[:, lines], self._used[:, lines] = -1, 0

    def swaps(self) -> SwapStats:
        return SwapStats(*(self._counts * self._unit_items * self._pools[0].itemsize).tolist())

    def open(
        self,
        spans: list[RequestSpan],
        sources: Tensor,
        slots: Tensor,
        num_slots: list[int],
        unfinished: list[int],
    ) -> HotSlots:
        """The two tensors have a row for each span and KV head, and the lists one for each span."""
        heads, width = self._group.num_kv_heads, self._resident.shape[2]
        lines = [
            (min(slot_count, width), unit, hot_buffer_of(span).row * heads + head)
            for span, slot_count, unit in zip(spans, num_slots, unfinished, strict=True)
            for head in range(heads)
        ]
        columns = torch.tensor(lines, device=sources.device).T.contiguous()
        return HotSlots(
            *self._pools,
            layer_items=self._group.block_items,
            unit_items=self._unit_items,
            stride=self._stride,
            sources=sources.contiguous(),
            slots=slots[:, :width].contiguous(),
            num_slots=columns[0],
            unfinished=columns[1],
            table_rows=columns[2],
            resident=self._resident,
            used=self._used,
            clock=next(self._clock),
            counts=self._counts,
        )
