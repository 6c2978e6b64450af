"""A simulated worker's prefix cache, in the trace's 512-token blocks.

A block's id stands for its whole prefix, so a list in order of last use evicts as the real radix
cache does, in a tenth of the time. A test compares the two.
"""

from collections import OrderedDict
from typing import NamedTuple

from kvrelay.cache.events import Medium
from kvrelay.drills.load.traces import BLOCK_TOKENS
from kvrelay.router.routing.load import WorkerLoad
from kvrelay.router.routing.prompt import PageHashing


class HeldBlocks(NamedTuple):
    """The part of a pool that one request holds."""

    prompt: list[int]
    num_spare: int  # The blocks that are reserved for the request's output.
    num_found: int  # The prompt's leading blocks that were cached already.


class SimulatedCache:
    """One worker's cache, and `view`: the router's record of that worker's load and pages."""

    def __init__(self, worker_id: str, role: str, num_blocks: int) -> None:
        self.view = WorkerLoad(worker_id, role, PageHashing(BLOCK_TOKENS))
        self.view.capacity_tokens = max(num_blocks, 1) * BLOCK_TOKENS
        self.num_blocks = num_blocks
        self._stored = self.view.index.tiers[Medium.GPU]  # The router's index is always current.
        self._evictable: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        self._holders: dict[int, int] = {}  # For each block that is held: by how many requests.
        self._num_spare = 0

    @property
    def num_held(self) -> int:
        """The blocks that running requests hold."""
        return len(self._holders) + self._num_spare

    def hold(self, blocks: list[int], spare_blocks: int = 0) -> HeldBlocks | None:
        """Store and lock a prompt's blocks, and reserve `spare_blocks` more for its output.

        Returns None if other requests hold too much of the pool. A prompt longer than the pool is
        truncated.
        """
        blocks, holders = blocks[: self.num_blocks], self._holders
        spare_blocks = min(spare_blocks, self.num_blocks - len(blocks))
        num_new = len(blocks) - self.num_held_blocks(blocks) + spare_blocks
        if self.num_held + num_new > self.num_blocks:
            return None
        num_found = self.num_cached_blocks(blocks)
        for block in blocks[:num_found]:
            self._evictable.pop(block, None)
            holders[block] = holders.get(block, 0) + 1
        holders.update(dict.fromkeys(blocks[num_found:], 1))
        self._stored.update(blocks)
        self._num_spare += spare_blocks
        for _ in range(self.num_held + len(self._evictable) - self.num_blocks):
            self._stored.remove(self._evictable.popitem(last=False)[0])
        return HeldBlocks(blocks, spare_blocks, num_found)

    def release(self, held: HeldBlocks) -> None:
        self._num_spare -= held.num_spare
        for block in reversed(held.prompt):  # So a prefix's last block is evicted first.
            if (num_holders := self._holders.pop(block)) > 1:
                self._holders[block] = num_holders - 1
            else:
                self._evictable[block] = None

    def touch(self, blocks: list[int]) -> int:
        """Store a prompt's blocks without holding them. Return how many were cached already.

        Only for a cache in which no request holds pages.
        """
        held = self.hold(blocks)
        assert held is not None
        self.release(held)
        return held.num_found

    def num_cached_blocks(self, blocks: list[int]) -> int:
        """The length, in blocks, of the prompt's prefix that the cache has."""
        return len(self._stored.intersection(blocks))

    def num_held_blocks(self, blocks: list[int]) -> int:
        """The length, in blocks, of the prompt's prefix that is locked by running requests."""
        return len(self._holders.keys() & blocks)
