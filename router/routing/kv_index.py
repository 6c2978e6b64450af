"""The router's index of the pages that one worker has cached, tier by tier.

A *tier* is a level of the worker's prefix cache, such as the device or host memory. The worker's KV
events announce each change to a tier. The events use vLLM's word for a page: block.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Sequence

from kvrelay.cache.events import AllBlocksCleared, BlockRemoved, BlockStored, KVCacheEvent, Medium

# The share of a page's prefill cost that a hit in each tier saves, fastest tier first.
TIER_CREDITS = {Medium.GPU: 1.0, Medium.CPU_PINNED: 0.95, Medium.DISK: 0.85, Medium.EXTERNAL: 0.75}


class KVIndex:
    """A set of page hashes for each tier, kept current by the worker's KV events.

    A page's hash covers its whole prefix, so flat sets do the work of a radix tree.
    """

    def __init__(self) -> None:
        self.tiers: dict[Medium, set[int]] = {medium: set() for medium in TIER_CREDITS}
        # The pages of requests that were routed here, which KV events may not show yet.
        self._expected: Counter[int] = Counter()

    def apply(self, events: Iterable[KVCacheEvent]) -> None:
        for event in events:
            match event:
                case BlockStored():
                    self.tiers[event.medium].update(event.block_hashes)
                case BlockRemoved():
                    self.tiers[event.medium].difference_update(event.block_hashes)
                case AllBlocksCleared():
                    for pages in self.tiers.values():
                        pages.clear()

    def expect(self, hashes: Sequence[int]) -> None:
        """Count a routed request's pages as on the device, until `stop_expecting`."""
        self._expected.update(hashes)

    def stop_expecting(self, hashes: Sequence[int]) -> None:
        expected = self._expected
        for page in hashes:
            if (count := expected.pop(page)) > 1:
                expected[page] = count - 1

    @property
    def num_expected(self) -> int:
        return len(self._expected)

    def overlap(self, hashes: Sequence[int]) -> dict[Medium, int]:
        """Find the cached prefix of a prompt.

        Return, for each tier, the number of pages by which it extends the prefix that faster tiers
        hold.
        """
        device, expected = self.tiers[Medium.GPU], self._expected
        # A cache that has a page has all earlier pages too, so binary search finds the first miss.
        found = bisect_left(hashes, True, key=lambda h: h not in device and h not in expected)
        overlap, searched = {Medium.GPU: found}, [device]
        for medium, pages in self.tiers.items():
            if pages and pages is not device:
                searched.append(pages)
                stop = bisect_left(
                    hashes, True, found, key=lambda h: not any(h in tier for tier in searched)
                )
                overlap[medium], found = stop - found, stop
        return overlap
