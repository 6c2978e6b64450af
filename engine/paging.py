"""From a step's spans to what the attention kernels take."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from kvrelay.engine.kernels.base import Attention, AttentionInputs
from kvrelay.engine.pool import KVPool
from kvrelay.engine.rope import Rope
from kvrelay.engine.step import Step, Swaps


class KVAccess(Protocol):
    """How a stage reaches its KV. Keys are kinds of layer, as in `ModelConfig.kinds`."""

    def prepare(self, step: Step) -> dict[str, AttentionInputs]:
        """Neither reads nor writes a page."""

    def begin(self, step: Step, inputs: dict[str, AttentionInputs]) -> dict[str, Attention]: ...

    def end(self, step: Step) -> None: ...

    def swaps(self) -> Swaps: ...


def integers(values: Sequence[int], device: torch.device) -> Tensor:
    return _upload(torch.tensor(values, dtype=torch.int32), device)


def padded(lists: Sequence[Sequence[int]], device: torch.device) -> Tensor:
    """int32, with zeros after the shorter ones."""
    table = np.zeros((len(lists), max(map(len, lists))), dtype=np.int32)
    for row, values in zip(table, lists, strict=True):
        row[: len(values)] = values
    return _upload(torch.from_numpy(table), device)


def _upload(values: Tensor, device: torch.device) -> Tensor:
    """A copy from pageable memory would wait for every kernel that is queued."""
    return values.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else values


class PagedKV:
    """Attention on one pool's pages, in place."""

    def __init__(
        self,
        pool: KVPool,
        num_heads: int,
        rope: Rope,
        attention: Callable[[AttentionInputs], Attention],
    ) -> None:
        self.pool = pool
        self.num_heads = num_heads
        self._rope = rope
        self.attention = attention

    def inputs(self, step: Step) -> AttentionInputs:
        device = self.pool.tensor.device
        self.pool.prepare(max(max(span.pages) for span in step))
        positions = [position for span in step for position in range(span.start, span.stop)]
        cos, sin = self._rope(integers(positions, device))
        return AttentionInputs(
            pool=self.pool.tensor,
            group=self.pool.group,
            num_heads=self.num_heads,
            query_starts=integers([0, *accumulate(span.num_rows for span in step)], device),
            lengths=integers([span.stop for span in step], device),
            page_tables=padded([span.pages for span in step], device),
            cos=cos,
            sin=sin,
            max_query_rows=max(span.num_rows for span in step),
        )


class InPlace:
    """`KVAccess` where every page is on the device."""

    def __init__(self, by_kind: dict[str, PagedKV]) -> None:
        self._by_kind = by_kind

    def prepare(self, step: Step) -> dict[str, AttentionInputs]:
        return {kind: paged.inputs(step) for kind, paged in self._by_kind.items()}

    def begin(self, step: Step, inputs: dict[str, AttentionInputs]) -> dict[str, Attention]:
        return {kind: paged.attention(inputs[kind]) for kind, paged in self._by_kind.items()}

    def end(self, step: Step) -> None:
        """The KV is where it belongs."""

    def swaps(self) -> Swaps:
        return Swaps()
