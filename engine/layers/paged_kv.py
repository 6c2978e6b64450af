"""Connects a step's requests to the KV pools: builds the inputs of attention and recurrent kernels.

A *pool* holds the pages of one group of layers: full attention, sliding-window attention or
recurrent. A *span* is one request's tokens in the step. `span.aux_groups` has its page tables for
the sliding-window and recurrent pools.
"""

from collections.abc import Callable
from typing import Protocol

from kvrelay.cache.layout import NO_PAGE, pages_for
from kvrelay.engine.kernels.base import Attention, AttentionInputs, RecurrenceInputs
from kvrelay.engine.layers.rope import RotaryEmbedding
from kvrelay.engine.memory.page_tables import DevicePageTables
from kvrelay.engine.memory.pool import KVPool
from kvrelay.engine.step import RequestSpan, Step, SwapStats
from kvrelay.engine.step_inputs import StepInputs


class KVAccess(Protocol):
    """How a `PipelineStage` reaches its KV.

    `ResidentKV` keeps all KV on the device, and `HiSparseKV` keeps it in host memory. For each
    step, the stage calls `update`, `begin` and `end`. A step that replays a CUDA graph skips
    `begin`, whose work is in the graph.
    """

    def update(self, step: Step) -> None:
        """Send the device whatever has changed in the step's page tables."""

    def begin(self, step: Step, inputs: StepInputs) -> dict[str, Attention]:
        """Return the step's attention for each kind of layer in `ModelConfig.layer_kinds`."""

    def end(self, step: Step) -> None:
        """Finish the step, after its last layer."""

    def swap_stats(self) -> SwapStats:
        """The bytes of KV that HiSparse has so far found on the device, and swapped in to it."""


class PagedKV:
    """One pool with the page tables, RoPE and attention kernel that one kind of layer uses."""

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
        """Bring the device's page tables up to date with the step."""
        if self.pool.group.window:
            tables = [(span.slot, self._window_table(span)) for span in step]
        else:
            tables = [(span.slot, span.pages) for span in step]
        if new_pages := self._tables.update(tables):
            self.pool.prepare(max(new_pages))

    def gather(self, inputs: StepInputs) -> AttentionInputs:
        """Build the attention kernel's inputs. Call `update` first.

        This reads only device memory, so it can be captured in a CUDA graph.
        """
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
        """Do `update` and `gather` at once. HiSparse does so for each part of a step."""
        self.update(step)
        return self.gather(StepInputs.of(step, self.pool.tensor.device))

    def _window_table(self, span: RequestSpan) -> list[int]:
        """The span's page table in a sliding-window group, where older pages may be freed."""
        group = self.pool.group
        first = max(span.start + 1 - group.window, 0) // group.page_size
        visible = span.aux_groups[group.name][first : pages_for(span.stop, group.page_size)]
        if NO_PAGE in visible:
            raise RuntimeError(f"request {span.request_id} lacks a page of its window")
        # A kernel may read tokens before the window and then mask them, so they need a valid page.
        return [visible[0]] * first + visible


class PagedStates:
    """The recurrent layers' pool, with the page that each request reads and the one it writes."""

    def __init__(self, pool: KVPool, num_slots: int) -> None:
        self._pool = pool
        self._tables = DevicePageTables(num_slots, 2, pool.tensor.device)  # Source and target.

    def update(self, step: Step) -> None:
        """Bring the device's sources and targets up to date with the step."""
        tables = [(s.slot, [self._page(s, s.start), self._page(s, s.stop)]) for s in step]
        if new_pages := self._tables.update(tables):
            self._pool.prepare(max(new_pages))

    def gather(self, inputs: StepInputs) -> RecurrenceInputs:
        """Build the recurrent kernels' inputs. Like `PagedKV.gather`, a CUDA graph can hold it."""
        sources, targets = self._tables.gather(inputs.slots, 2).T.contiguous()
        return RecurrenceInputs(
            self._pool.tensor, inputs.query_starts, sources, targets, inputs.row_counts
        )

    def _page(self, span: RequestSpan, num_tokens: int) -> int:
        """The page of the state after `num_tokens` tokens, or `NO_PAGE` for the empty state."""
        if num_tokens == 0:
            return NO_PAGE
        group = self._pool.group
        found = span.aux_groups[group.name][(num_tokens - 1) // group.page_size]
        if found == NO_PAGE:
            raise RuntimeError(f"request {span.request_id} has no state at {num_tokens} tokens")
        return found


class ResidentKV:
    """The usual `KVAccess`: every page is on the device, and attention reads it in place."""

    def __init__(self, by_kind: dict[str, PagedKV]) -> None:
        self._by_kind = by_kind

    def update(self, step: Step) -> None:
        for paged in self._by_kind.values():
            paged.update(step)

    def begin(self, step: Step, inputs: StepInputs) -> dict[str, Attention]:
        return {kind: kv.attention(kv.gather(inputs)) for kind, kv in self._by_kind.items()}

    def end(self, step: Step) -> None:
        """Do nothing: the layers wrote the KV straight into the pool."""

    def swap_stats(self) -> SwapStats:
        return SwapStats()
