"""The part of a prefix tree that keeps the pages of one side group: a window, or recurrent states.

A request can resume at a page boundary only if the `lookback_pages` pages before it are here.
"""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

from kvrelay.cache.allocator import PageAllocator
from kvrelay.cache.base import PageCounts, PageTable
from kvrelay.cache.layout import NO_PAGE, KVCacheSpec, pages_for


def deepest_resume_point(num_pages: int, aux_groups: Sequence[tuple[int, Sequence[bool]]]) -> int:
    """The last boundary up to `num_pages`, given each side's reach and which pages it has."""
    while num_pages and not all(
        all(present[max(num_pages - lookback_pages, 0) : num_pages])
        for lookback_pages, present in aux_groups
    ):
        num_pages -= 1
    return num_pages


@dataclass
class _Entry:
    page: int
    locks: int = 0
    wanted: bool = False  # Near a point at which a later request is likely to resume.


class AuxGroupCache:
    """A table locks the pages of its last shared boundary, and owns those after it."""

    def __init__(self, group: KVCacheSpec, num_pages: int, peak_pages: int) -> None:
        """`peak_pages` is the most that one request may come to hold."""
        assert group.lookback_pages is not None
        self.name = group.name
        self.lookback_pages: int = group.lookback_pages
        self.peak_pages = peak_pages
        self.is_recurrent = group.name == "recurrent"
        self._page_size = group.page_size
        self._allocator = PageAllocator(num_pages)
        self._entries: dict[bytes, _Entry] = {}  # By the digest of the tree's page.
        self._digests: dict[int, bytes] = {}
        self._unlocked: OrderedDict[bytes, None] = OrderedDict()  # The first goes first.
        self._num_held = 0
        self._num_quarantined = 0

    def __contains__(self, digest: bytes) -> bool:
        return digest in self._entries

    @property
    def num_available(self) -> int:
        return self._allocator.num_free + len(self._unlocked)

    def counts(self) -> PageCounts:
        total, free = self._allocator.num_pages, self._allocator.num_free
        return PageCounts(total, free, len(self._unlocked), self._num_held, self._num_quarantined)

    def needed_at(self, num_tokens: int) -> range:
        """The pages for going on from there, and from the last boundary before it."""
        size = self._page_size
        return range(max(num_tokens // size - self.lookback_pages, 0), pages_for(num_tokens, size))

    def written_by(self, start: int, stop: int) -> range:
        """The pages that a step writes."""
        last = (stop - 1) // self._page_size
        return range(last if self.is_recurrent else start // self._page_size, last + 1)

    def lacking(self, table: PageTable, indices: range) -> list[int]:
        pages = table.aux_groups[self.name]
        return [index for index in indices if index >= len(pages) or pages[index] == NO_PAGE]

    def shortfall(self, table: PageTable, num_pages: int, *, is_stream: bool) -> int:
        """How many more it may hold at once on its way to a length of `num_pages`."""
        pages = table.aux_groups[self.name]
        most = self.lookback_pages + 2 if is_stream else self.peak_pages
        return max(min(num_pages - len(pages), most - len(pages) + pages.count(NO_PAGE)), 0)

    def acquire(self, table: PageTable, digests: Sequence[bytes]) -> None:
        """`digests` are those of the table's shared pages."""
        first = max(len(digests) - self.lookback_pages, 0)
        table.aux_groups[self.name] = [NO_PAGE] * first + [self._lock(d) for d in digests[first:]]

    def evict_for(self, count: int) -> list[bytes]:
        """Makes that many free. Returns the digests whose pages went."""
        gone = []
        while self._allocator.num_free < count:
            gone.append(next(iter(self._unlocked)))
            self.drop(gone[-1])
        return gone

    def allocate(self, table: PageTable, indices: list[int]) -> None:
        pages = table.aux_groups[self.name]
        for index, page in zip(indices, self._allocator.allocate(len(indices)), strict=True):
            pages += [NO_PAGE] * (index + 1 - len(pages))
            pages[index] = page
        self._num_held += len(indices)

    def insert(self, table: PageTable, first: int, digests: Sequence[bytes]) -> None:
        """Enters the table's pages from `first`, and lets go of those that it has left behind."""
        pages = table.aux_groups[self.name]
        for index, digest in enumerate(digests, first):
            if pages[index] == NO_PAGE:
                continue
            if digest in self._entries:
                self._free_own([pages[index]])
                pages[index] = self._lock(digest)
            else:
                self._entries[digest] = _Entry(pages[index], locks=1)
                self._digests[pages[index]] = digest
        self._let_go(
            table,
            range(max(first - self.lookback_pages, 0), first + len(digests) - self.lookback_pages),
        )

    def release(self, table: PageTable) -> None:
        self._free_own(self._take_own(table))
        self._let_go(table, self.needed_at(table.num_shared * self._page_size), wanted=True)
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

    def _let_go(self, table: PageTable, indices: range, *, wanted: bool = False) -> None:
        """A page that is not wanted stays only until the pool runs out of free ones."""
        pages = table.aux_groups[self.name]
        for index in reversed(indices):  # The start of a prefix is the likelier to be asked for.
            if (page := pages[index]) == NO_PAGE:
                continue
            pages[index] = NO_PAGE
            entry = self._entries[digest := self._digests[page]]
            entry.wanted |= wanted or any(
                0 < mark - index <= self.lookback_pages for mark in table.resume_points
            )
            entry.locks -= 1
            if entry.locks == 0:
                self._num_held -= 1
                self._unlocked[digest] = None
                self._unlocked.move_to_end(digest, last=entry.wanted)

    def _take_own(self, table: PageTable) -> list[int]:
        pages = table.aux_groups[self.name]
        own = [page for page in pages[table.num_shared :] if page != NO_PAGE]
        del pages[table.num_shared :]
        return own

    def _free_own(self, pages: list[int]) -> None:
        self._allocator.free(pages)
        self._num_held -= len(pages)
