"""From a step's spans to what the attention and scan kernels take."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from kvrelay.cache.layout import NO_PAGE, pages_for
from kvrelay.engine.kernels.base import Attention, AttentionInputs, StateInputs
from kvrelay.engine.pool import KVPool
from kvrelay.engine.rope import Rope
from kvrelay.engine.step import Span, Step, Swaps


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
        tables = list(map(self._table, step))
        self.pool.prepare(max(map(max, tables)))
        positions = [position for span in step for position in range(span.start, span.stop)]
        cos, sin = self._rope(integers(positions, device))
        return AttentionInputs(
            pool=self.pool.tensor,
            group=self.pool.group,
            num_heads=self.num_heads,
            query_starts=_query_starts(step, device),
            lengths=integers([span.stop for span in step], device),
            page_tables=padded(tables, device),
            cos=cos,
            sin=sin,
            max_query_rows=max(span.num_rows for span in step),
        )

    def _table(self, span: Span) -> list[int]:
        group = self.pool.group
        if not group.window:
            return span.pages
        first = max(span.start + 1 - group.window, 0) // group.page_size
        seen = span.sides[group.name][first : pages_for(span.stop, group.page_size)]
        if NO_PAGE in seen:
            raise RuntimeError(f"request {span.request_id} lacks a page of its window")
        # A kernel may read whole blocks, from before the window, and mask them.
        return [seen[0]] * first + seen


def state_inputs(pool: KVPool, step: Step) -> StateInputs:
    def page(span: Span, num_tokens: int) -> int:
        found = span.sides[pool.group.name][(num_tokens - 1) // pool.group.page_size]
        if found == NO_PAGE:
            raise RuntimeError(f"request {span.request_id} has no state at {num_tokens} tokens")
        return found

    device = pool.tensor.device
    sources = [page(span, span.start) if span.start else NO_PAGE for span in step]
    targets = [page(span, span.stop) for span in step]
    pool.prepare(max(targets))
    return StateInputs(
        pool=pool.tensor,
        query_starts=_query_starts(step, device),
        sources=integers(sources, device),
        targets=integers(targets, device),
        row_counts=tuple(span.num_rows for span in step),
    )


def _query_starts(step: Step, device: torch.device) -> Tensor:
    return integers([0, *accumulate(span.num_rows for span in step)], device)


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
