"""A simulated worker's prefix cache, built from the real radix cache and the router's index.

To keep a simulation fast, a 512-token block of the trace is stored as one page of one token, and
that token is the block's id.
"""

from kvrelay.cache.allocator import PageAllocator
from kvrelay.cache.base import PageTable
from kvrelay.cache.events import KVCacheEventRecorder
from kvrelay.cache.radix import RadixCache
from kvrelay.drills.load.traces import BLOCK_TOKENS
from kvrelay.router.routing.load import WorkerLoad
from kvrelay.router.routing.prompt import PageHashing


class SimulatedCache:
    """One worker's cache, and `view`: the router's record of that worker's load and pages."""

    def __init__(self, worker_id: str, role: str, num_blocks: int) -> None:
        self.view = WorkerLoad(worker_id, role, PageHashing(BLOCK_TOKENS))
        self.view.capacity_tokens = max(num_blocks, 1) * BLOCK_TOKENS
        self.num_blocks = num_blocks
        self._cache = RadixCache(PageAllocator(num_blocks), 1, KVCacheEventRecorder(True, 1))

    def hold(self, blocks: list[int], spare_blocks: int = 0) -> tuple[PageTable, int] | None:
        """Store and lock a prompt's blocks, and reserve `spare_blocks` more for its output.

        Returns the page table and the number of leading blocks that were cached already, or None
        if other requests hold too much of the pool. A prompt longer than the pool is truncated.
        """
        blocks = blocks[: self.num_blocks]
        table = self._cache.acquire(blocks, None)
        num_found = table.num_shared
        if not self._cache.grow(table, min(len(blocks) + spare_blocks, self.num_blocks)):
            self._cache.release(table)
            return None
        self._cache.insert(table, blocks)
        self.view.index.apply(self._cache.take_events())
        return table, num_found

    def release(self, table: PageTable) -> None:
        self._cache.release(table)

    def touch(self, blocks: list[int]) -> int:
        """Store a prompt's blocks without holding them. Return how many were cached already.

        Only for a cache in which no request holds pages.
        """
        held = self.hold(blocks)
        assert held is not None
        self.release(held[0])
        return held[1]

    def num_held_blocks(self, blocks: list[int]) -> int:
        """The length, in blocks, of the prompt's prefix that is locked by running requests."""
        return self._cache.num_held_pages(blocks, None)
