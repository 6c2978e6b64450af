"""The record of what each hot buffer holds, for each layer and KV head.

HiSparse keeps all KV in host memory. A request's *hot buffer* on the device caches the KV that it
recently attended to. KV is swapped in by the *unit*, which is a page or a token, and a *slot* has
room for one unit. A *line* is one KV head of one request.
"""

from itertools import count

import torch
from torch import Tensor

from kvrelay.engine.kernels.base import HotSlots
from kvrelay.engine.memory.pool import KVPool
from kvrelay.engine.step import HotBuffer, RequestSpan, SwapStats


def hot_buffer_of(span: RequestSpan) -> HotBuffer:
    assert span.hot_buffer is not None
    return span.hot_buffer


class HotSlotTable:
    """For each slot of each hot buffer: the unit of KV that it holds, and when it was last used.

    The table has a row for each running request. The `swap_in` kernel reads and updates it, through
    the `HotSlots` that describes one step. `HotSlots` also explains `stride`.
    """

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
        # The tensors start uninitialized, so that only the rows in use take up host memory.
        shape = group.num_layers, num_rows * group.num_kv_heads, num_slots
        self._resident = device.tensor.new_empty(shape, dtype=torch.int64)
        self._last_used = torch.empty_like(self._resident)
        self._counts = self._resident.new_zeros(2)  # The numbers of hits and of misses, in units.
        self._clock = count(1)

    def clear_row(self, row: int) -> None:
        """Marks all slots of a hot buffer as empty. Call it before a request first uses the row."""
        lines = slice(row * self._group.num_kv_heads, (row + 1) * self._group.num_kv_heads)
        self._resident[:, lines], self._last_used[:, lines] = -1, 0

    def swap_stats(self) -> SwapStats:
        return SwapStats(*(self._counts * self._unit_items * self._pools[0].itemsize).tolist())

    def for_step(
        self,
        spans: list[RequestSpan],
        sources: Tensor,
        slots: Tensor,
        num_slots: list[int],
        unfinished: list[int],
    ) -> HotSlots:
        """The argument of `swap_in` for one step.

        `spans` has the step's requests. The two tensors have a row for each line, and the lists
        have an item for each span. `HotSlots` explains their contents.
        """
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
            used=self._last_used,
            clock=next(self._clock),
            counts=self._counts,
        )
