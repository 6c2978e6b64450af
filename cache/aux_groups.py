"""The cached pages of an auxiliary cache group: sliding-window KV, or recurrent states.

Such a group keeps only some of a prefix's pages. A *resume point* is a page boundary from which a
request can continue without recomputing, because each auxiliary group has the `lookback_pages`
pages before that boundary. A *quarantined* page is kept out of use while a write from a failed KV
transfer could still land in it.
"""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

from kvrelay.cache.allocator import PageAllocator
from kvrelay.cache.base import PageCounts, PageTable
from kvrelay.cache.layout import NO_PAGE, KVCacheSpec, pages_for


def deepest_resume_point(num_pages: int, aux_groups: Sequence[tuple[int, Sequence[bool]]]) -> int:
    """The last resume point at or before page boundary `num_pages`, or 0.

    `aux_groups` has, for each group, its `lookback_pages` and whether it has each page.
    """
    while num_pages and not all(
        all(present[max(num_pages - lookback_pages, 0) : num_pages])
        for lookback_pages, present in aux_groups
    ):
        num_pages -= 1
    return num_pages


@dataclass
class _CachedPage:
    """One cached page of an auxiliary group."""

    page: int
    locks: int = 0  # The number of page tables that hold the page.
    # A later request is likely to need this page, so evict it late.
    near_resume_point: bool = False


class AuxGroupCache:
    """One auxiliary group's pool, as part of a `RadixCache`, which calls most of its methods.

    Each cached page is keyed by the digest (the prefix hash) of the radix tree's page at the same
    position. A request's page table locks the cached pages needed to resume at the end of its
    shared prefix, and owns the pages after that prefix. An *index* is a page's position within a
    request.
    """

    def __init__(self, group: KVCacheSpec, num_pages: int, peak_pages: int) -> None:
        """`peak_pages` is the most pages that one request may hold at once."""
        assert group.lookback_pages is not None
        self.name = group.name
        self.lookback_pages: int = group.lookback_pages
        self.peak_pages = peak_pages
        self.is_recurrent = group.name == "recurrent"
        self._page_size = group.page_size
        self._allocator = PageAllocator(num_pages)
        self._entries: dict[bytes, _CachedPage] = {}  # By page digest.
        self._digests: dict[int, bytes] = {}  # By page id.
        self._unlocked: OrderedDict[bytes, None] = OrderedDict()  # In order of eviction.
        self._num_held = 0
        self._num_quarantined = 0

    def __contains__(self, digest: bytes) -> bool:
        return digest in self._entries

    @property
    def num_available(self) -> int:
        """The number of pages that are free or can be evicted."""
        return self._allocator.num_free + len(self._unlocked)

    def counts(self) -> PageCounts:
        total, free = self._allocator.num_pages, self._allocator.num_free
        return PageCounts(total, free, len(self._unlocked), self._num_held, self._num_quarantined)

    def needed_at(self, num_tokens: int) -> range:
        """The indices needed to continue after `num_tokens`, or from the last boundary before."""
        size = self._page_size
        return range(max(num_tokens // size - self.lookback_pages, 0), pages_for(num_tokens, size))

    def written_by(self, start: int, stop: int) -> range:
        """The indices that a step writes when it computes tokens `start` to `stop`."""
        last = (stop - 1) // self._page_size
        return range(last if self.is_recurrent else start // self._page_size, last + 1)

    def missing_indices(self, table: PageTable, indices: range) -> list[int]:
        """Those of `indices` at which the table has no page."""
        pages = table.aux_groups[self.name]
        return [index for index in indices if index >= len(pages) or pages[index] == NO_PAGE]

    def shortfall(self, table: PageTable, num_pages: int, *, is_stream: bool) -> int:
        """How many more pages the request may hold at once as it grows to `num_pages`.

        `is_stream` says that the request is decoding, which needs fewer pages than prefill does.
        """
        pages = table.aux_groups[self.name]
        max_held = self.lookback_pages + 2 if is_stream else self.peak_pages
        return max(min(num_pages - len(pages), max_held - len(pages) + pages.count(NO_PAGE)), 0)

    def acquire(self, table: PageTable, digests: Sequence[bytes]) -> None:
        """Lock the pages needed to resume after the table's shared pages, which have `digests`."""
        first = max(len(digests) - self.lookback_pages, 0)
        table.aux_groups[self.name] = [NO_PAGE] * first + [self._lock(d) for d in digests[first:]]

    def evict_for(self, count: int) -> list[bytes]:
        """Evict until `count` pages are free. Return the digests of the evicted pages."""
        evicted = []
        while self._allocator.num_free < count:
            evicted.append(next(iter(self._unlocked)))
            self.drop(evicted[-1])
        return evicted

    def allocate(self, table: PageTable, indices: list[int]) -> None:
        pages = table.aux_groups[self.name]
        for index, page in zip(indices, self._allocator.allocate(len(indices)), strict=True):
            pages += [NO_PAGE] * (index + 1 - len(pages))
            pages[index] = page
        self._num_held += len(indices)

    def insert(self, table: PageTable, first: int, digests: Sequence[bytes]) -> None:
        """Cache the table's pages from index `first` on, and unlock those now out of lookback."""
        pages = table.aux_groups[self.name]
        for index, digest in enumerate(digests, first):
            if pages[index] == NO_PAGE:
                continue
            if digest in self._entries:
                self._free_own([pages[index]])
                pages[index] = self._lock(digest)
            else:
                self._entries[digest] = _CachedPage(pages[index], locks=1)
                self._digests[pages[index]] = digest
        self._unlock(
            table,
            range(max(first - self.lookback_pages, 0), first + len(digests) - self.lookback_pages),
        )

    def shrink(self, table: PageTable, num_pages: int) -> None:
        pages = table.aux_groups[self.name]
        self._free_own([page for page in pages[num_pages:] if page != NO_PAGE])
        del pages[num_pages:]

    def release(self, table: PageTable) -> None:
        self._free_own(self._take_own(table))
        self._unlock(
            table, self.needed_at(table.num_shared * self._page_size), near_resume_point=True
        )
        del table.aux_groups[self.name]

    def quarantine(self, table: PageTable) -> list[int]:
        own = self._take_own(table)
        self._num_held -= len(own)
        self._num_quarantined += len(own)
        return own

    def end_quarantine(self, pages: list[int]) -> None:
        self._allocator.free(pages)
        self._num_quarantined -= len(pages)

    def drop(self, digest: bytes) -> None:
        """Free the cached page with this digest, if there is one. It must not be locked."""
        if entry := self._entries.pop(digest, None):
            del self._unlocked[digest], self._digests[entry.page]
            self._allocator.free([entry.page])

    def _lock(self, digest: bytes) -> int:
        entry = self._entries[digest]
        if entry.locks == 0:
            del self._unlocked[digest]
            self._num_held += 1
        entry.locks += 1
        return entry.page

    def _unlock(self, table: PageTable, indices: range, *, near_resume_point: bool = False) -> None:
        """Remove shared pages from the table, and make those that no table holds evictable.

        A page that no likely resume point needs goes to the front of the eviction order.
        """
        pages = table.aux_groups[self.name]
        # In reverse, so that the start of a prefix, which is likelier to be reused, is evicted
        # last.
        for index in reversed(indices):
            if (page := pages[index]) == NO_PAGE:
                continue
            pages[index] = NO_PAGE
            entry = self._entries[digest := self._digests[page]]
            entry.near_resume_point |= near_resume_point or any(
                0 < point - index <= self.lookback_pages for point in table.resume_points
            )
            entry.locks -= 1
            if entry.locks == 0:
                self._num_held -= 1
                self._unlocked[digest] = None
                self._unlocked.move_to_end(digest, last=entry.near_resume_point)

    def _take_own(self, table: PageTable) -> list[int]:
        """Remove from the table, and return, the pages after its shared prefix."""
        pages = table.aux_groups[self.name]
        own = [page for page in pages[table.num_shared :] if page != NO_PAGE]
        del pages[table.num_shared :]
        return own

    def _free_own(self, pages: list[int]) -> None:
        self._allocator.free(pages)
        self._num_held -= len(pages)
