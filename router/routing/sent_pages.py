"""Guesses what a server without KV events has cached, from the prompts that it has been sent."""

from collections import OrderedDict
from collections.abc import Sequence

from kvrelay.cache.events import BlockRemoved, BlockStored, KVCacheEvent


class SentPages:
    """A model of a prefix cache that evicts its least recently used pages."""

    def __init__(self, capacity_pages: int) -> None:
        self._capacity_pages = capacity_pages
        self._pages: OrderedDict[int, None] = OrderedDict()  # The next to be evicted comes first.

    def add(self, hashes: Sequence[int]) -> list[KVCacheEvent]:
        """Record a prompt's pages, and return the events that such a cache would publish."""
        pages = self._pages
        # A prompt's last pages are evicted first, because `KVIndex` needs every page's prefix.
        for page in reversed(hashes):
            pages[page] = None
            pages.move_to_end(page)
        evicted = [pages.popitem(last=False)[0] for _ in range(len(pages) - self._capacity_pages)]
        return [BlockStored(list(hashes), None, [], 0), BlockRemoved(evicted)]
