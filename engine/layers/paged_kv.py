"""From a step's spans to what the attention and scan kernels take."""

from collections.abc import Callable
from typing import Protocol

from kvrelay.cache.layout import NO_PAGE, pages_for
from kvrelay.engine.device.copies import upload_int32
from kvrelay.engine.kernels.base import Attention, AttentionInputs, RecurrenceInputs
from kvrelay.engine.layers.rope import RotaryEmbedding
from kvrelay.engine.memory.page_tables import DevicePageTables
from kvrelay.engine.memory.pool import KVPool
from kvrelay.engine.step import RequestSpan, Step, SwapStats
from kvrelay.engine.step_inputs import StepInputs


class KVAccess(Protocol):
    """How a stage reaches its KV. For each step it calls `update`, `begin` and `end`."""

    def update(self, step: Step) -> None:
        """Sends the device whatever has changed in the step's page tables."""

    def begin(self, step: Step, inputs: StepInputs) -> dict[str, Attention]:
        """The step's attention for each kind of layer, as `ModelConfig.kinds` names them."""

    def end(self, step: Step) -> None: ...

    def swaps(self) -> SwapStats: ...


class PagedKV:
    """Attention on one pool's pages, in place."""

    def __init__(
        self,
        pool: KVPool,
        tables: DevicePageTables,
        num_heads: int,
        rope: RotaryEmbedding,
        attention: Callable[[AttentionInputs], Attention],
    ) -> None:
        self.pool = pool
        self.num_heads = num_heads
        self.attention = attention
        self._tables = tables
        self._rope = rope

    def update(self, step: Step) -> None:
        if self.pool.group.window:
            tables = [(span.slot, self._window_table(span)) for span in step]
        else:
            tables = [(span.slot, span.pages) for span in step]
        if new_pages := self._tables.update(tables):
            self.pool.prepare(max(new_pages))

    def gather(self, inputs: StepInputs) -> AttentionInputs:
        """After `update`. It reads only the device's memory, so a CUDA graph can hold it."""
        cos, sin = self._rope(inputs.positions)
        num_pages = pages_for(inputs.max_length, self.pool.group.page_size)
        return AttentionInputs(
            pool=self.pool.tensor,
            group=self.pool.group,
            num_heads=self.num_heads,
            query_starts=inputs.query_starts,
            lengths=inputs.lengths,
            page_tables=self._tables.gather(inputs.slots, num_pages),
            cos=cos,
            sin=sin,
            max_query_rows=inputs.max_query_rows,
            num_single_rows=inputs.num_single_rows,
        )

    def inputs(self, step: Step) -> AttentionInputs:
        """`update` and `gather` at once, for HiSparse, which runs parts of a step apart."""
        self.update(step)
        return self.gather(StepInputs.of(step, self.pool.tensor.device))

    def _window_table(self, span: RequestSpan) -> list[int]:
        group = self.pool.group
        first = max(span.start + 1 - group.window, 0) // group.page_size
        seen = span.aux_groups[group.name][first : pages_for(span.stop, group.page_size)]
        if NO_PAGE in seen:
            raise RuntimeError(f"request {span.request_id} lacks a page of its window")
        # A kernel may read whole blocks, from before the window, and mask them.
        return [seen[0]] * first + seen


def recurrence_inputs(pool: KVPool, step: Step, inputs: StepInputs) -> RecurrenceInputs:
    def page(span: RequestSpan, num_tokens: int) -> int:
        found = span.aux_groups[pool.group.name][(num_tokens - 1) // pool.group.page_size]
        if found == NO_PAGE:
            raise RuntimeError(f"request {span.request_id} has no state at {num_tokens} tokens")
        return found

    device = pool.tensor.device
    sources = [page(span, span.start) if span.start else NO_PAGE for span in step]
    targets = [page(span, span.stop) for span in step]
    pool.prepare(max(targets))
    return RecurrenceInputs(
        pool=pool.tensor,
        query_starts=inputs.query_starts,
        sources=upload_int32(sources, device),
        targets=upload_int32(targets, device),
        row_counts=tuple(span.num_rows for span in step),
    )


class ResidentKV:
    """`KVAccess` where every page is on the device."""

    def __init__(self, by_kind: dict[str, PagedKV]) -> None:
        self._by_kind = by_kind

    def update(self, step: Step) -> None:
        for paged in self._by_kind.values():
            paged.update(step)

    def begin(self, step: Step, inputs: StepInputs) -> dict[str, Attention]:
        return {kind: kv.attention(kv.gather(inputs)) for kind, kv in self._by_kind.items()}

    def end(self, step: Step) -> None:
        """The KV is where it belongs."""

    def swaps(self) -> SwapStats:
        return SwapStats()
