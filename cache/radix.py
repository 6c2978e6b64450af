"""The prefix cache of one tier: a tree, its pool's pages, and a part for each side group.

With side groups, every leaf ends at a point where a request can resume.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence

from kvrelay.cache.allocator import PageAllocator
from kvrelay.cache.aux_groups import AuxGroupCache, deepest_resume_point
from kvrelay.cache.base import BasePrefixCache, PageCounts, PageTable
from kvrelay.cache.events import BlockStored, KVCacheEventRecorder, Medium
from kvrelay.cache.hashing import block_hash
from kvrelay.cache.radix_tree import RadixNode, RadixTree


class RadixCache(BasePrefixCache):
    def __init__(
        self,
        allocator: PageAllocator,
        page_size: int,
        recorder: KVCacheEventRecorder,
        medium: Medium = Medium.GPU,
        aux_groups: Sequence[AuxGroupCache] = (),
        group: str | None = "full",
    ) -> None:
        """`group` is that of the allocator's pages. With None they are mere numbers."""
        super().__init__(page_size, recorder)
        self.aux_groups = aux_groups
        self.group = group
        self.medium = medium
        self._tree = RadixTree(page_size, finds_digests=bool(aux_groups))
        self.root = self._tree.root
        self._allocator = allocator
        self._last_node: dict[PageTable, RadixNode] = {}
        # Oldest first. Paths are unlocked from the leaf up, so the first node is always a leaf.
        self._unlocked: OrderedDict[RadixNode, None] = OrderedDict()
        self._num_cached = 0
        self._num_held = 0
        self._num_quarantined = 0
        recorder.record_all_cleared()

    @property
    def max_tokens(self) -> int:
        """Of one request."""
        small = [total for s in self.aux_groups if (total := s.counts().total) < s.peak_pages]
        return min([self._allocator.num_pages, *small]) * self.page_size

    def contents(self) -> list[BlockStored]:
        by_salt: dict[str | None, list[int]] = {}
        for node in self.root.descendants():
            by_salt.setdefault(node.cache_salt, []).extend(map(block_hash, node.digests))
        return [
            BlockStored(hashes, None, [], self.page_size, self.medium, salt)
            for salt, hashes in by_salt.items()
        ]

    def cached_length(self, tokens: Sequence[int], cache_salt: str | None) -> int:
        return self._match(tuple(tokens), cache_salt or None)[1] * self.page_size

    def num_held_pages(self, tokens: Sequence[int], cache_salt: str | None) -> int:
        """The leading pages of `tokens` that requests hold now. Sharing them takes no room."""
        matches = self._tree.matches(self.root, tuple(tokens), cache_salt or None)
        return sum(num_pages for node, num_pages in matches if node.locks)

    def acquire(self, tokens: Sequence[int], cache_salt: str | None) -> PageTable:
        table, key = PageTable(cache_salt or None), tuple(tokens)
        matched, table.num_shared = self._match(key, table.cache_salt)
        table.resume_points = table.num_shared, matched, len(key) // self.page_size
        self._last_node[table] = self.root
        table.pages = self._lock_matches(table, key[: table.num_shared * self.page_size])[0]
        for side in self.aux_groups:
            side.acquire(table, self._last_node[table].digests_from_root())
        return table

    def can_grow(self, table: PageTable, num_pages: int, spare_pages: int = 0) -> bool:
        missing = max(num_pages - len(table.pages), 0)
        return missing + spare_pages <= self._allocator.num_free + self._num_cached

    def grow(self, table: PageTable, num_pages: int, spare_pages: int = 0) -> bool:
        if not self.can_grow(table, num_pages, spare_pages):
            return False
        missing = max(num_pages - len(table.pages), 0)
        self._evict(missing)
        table.pages += self._allocator.allocate(missing)
        self._num_held += missing
        return True

    def max_step_end(self, table: PageTable, start: int, stop: int) -> int:
        """How far towards `stop` one step may go. A state is only ever left at a page's end."""
        if not any(side.is_recurrent for side in self.aux_groups):
            return stop
        size = self.page_size
        ends = [mark * size for mark in table.resume_points] + [
            stop // size * size,
            -(-start // size) * size,
        ]
        return min([stop, *(end for end in ends if end > start)])

    def allocate_aux_for_step(self, table: PageTable, start: int, stop: int) -> bool:
        """Gives `table` the side pages that a step writes, or nothing."""
        return self._fill_sides(table, lambda side: side.written_by(start, stop))

    def allocate_aux_for_receive(self, table: PageTable, num_tokens: int) -> bool:
        """Gives `table` the side pages in which to receive that many tokens' KV, or nothing."""
        return self._fill_sides(table, lambda side: side.needed_at(num_tokens))

    def insert(self, table: PageTable, tokens: Sequence[int]) -> None:
        size, first = self.page_size, table.num_shared
        stop = len(tokens) // size
        if stop <= first:
            return
        known, digests = self._lock_matches(table, tuple(tokens[first * size :]))
        new = first + len(known)
        self._free_own(table.pages[first:new])
        table.pages[first:new] = known
        if new < stop:
            key, pages = tuple(tokens[new * size : stop * size]), table.pages[new:stop]
            leaf = self._tree.add_leaf(self._last_node[table], table.cache_salt, key, pages)
            self._last_node[table], leaf.locks = leaf, 1
            self.recorder.record_store(leaf, self.medium)
            digests += leaf.digests
        table.num_shared = stop
        for side in self.aux_groups:
            side.insert(table, first, digests)

    def release(self, table: PageTable) -> None:
        for node in self._last_node.pop(table).path_to_root():
            node.locks -= 1
            if node.locks == 0:
                self._unlocked[node] = None
                self._num_cached += len(node.pages)
                self._num_held -= len(node.pages)
        for side in self.aux_groups:
            side.release(table)
        self._free_own(table.pages[table.num_shared :])
        table.pages, table.num_shared = [], 0

    def quarantine(self, table: PageTable) -> list[int]:
        """In the result, each side group's pages are numbered on from the pool before it."""
        table.pages, own = table.pages[: table.num_shared], table.pages[table.num_shared :]
        if self.group:
            self._num_held -= len(own)
            self._num_quarantined += len(own)
        else:
            self._free_own(own)
            own = []
        for side, numbers in self._numbering():
            own += [numbers[page] for page in side.quarantine(table)]
        return own

    def end_quarantine(self, pages: list[int]) -> None:
        own = [page for page in pages if page < self._allocator.num_pages]
        self._allocator.free(own)
        self._num_quarantined -= len(own)
        for side, numbers in self._numbering() if pages else ():
            side.end_quarantine([numbers.index(page) for page in pages if page in numbers])

    def forget(self, tokens: Sequence[int], cache_salt: str | None, num_pages: int) -> None:
        """Drops page `num_pages` of `tokens` and all that follows from it, unless it is locked."""
        for node, count in self._tree.matches(self.root, tuple(tokens), cache_salt or None):
            if num_pages < count:
                if not node.locks:
                    for below in reversed(node.descendants()):
                        self._cut(below, len(below.pages))
                    self._trim(self._cut(node, len(node.pages) - num_pages))
                return
            num_pages -= count

    def evict_all(self) -> None:
        self._evict(self._allocator.num_free + self._num_cached)

    def flush(self) -> None:
        self.evict_all()
        if not self.root.children:
            self.recorder.record_all_cleared()

    def counts(self) -> PageCounts:
        """Of the first group's pool."""
        return next(iter(self.counts_by_group().values()))

    def counts_by_group(self) -> dict[str, PageCounts]:
        total, free = self._allocator.num_pages, self._allocator.num_free
        own = PageCounts(total, free, self._num_cached, self._num_held, self._num_quarantined)
        return ({self.group: own} if self.group else {}) | {
            s.name: s.counts() for s in self.aux_groups
        }

    def _match(self, key: tuple[int, ...], cache_salt: str | None) -> tuple[int, int]:
        """The pages that the tree has of `key`, and those after which a request can resume."""
        matches = self._tree.matches(self.root, key, cache_salt)
        matched = sum(num_pages for _, num_pages in matches)
        if not self.aux_groups or not matches:
            return matched, matched
        return matched, self._resumption(matches[-1][0].digests_from_root()[:matched])

    def _resumption(self, digests: list[bytes]) -> int:
        present = [
            (side.lookback_pages, [digest in side for digest in digests])
            for side in self.aux_groups
        ]
        return deepest_resume_point(len(digests), present)

    def _lock_matches(
        self, table: PageTable, key: tuple[int, ...]
    ) -> tuple[list[int], list[bytes]]:
        """Extends the table's lock along `key`. Returns the pages that it gained, and theirs."""
        pages, digests = [], []
        for node, num_pages in self._tree.matches(self._last_node[table], key, table.cache_salt):
            if num_pages < len(node.pages):
                node = self._tree.split(node, num_pages)
            if node.locks == 0:
                self._unlocked.pop(node, None)
                self._num_cached -= num_pages
                self._num_held += num_pages
            node.locks += 1
            self._last_node[table] = node
            pages += node.pages
            digests += node.digests
        return pages, digests

    def _fill_sides(self, table: PageTable, wanted: Callable[[AuxGroupCache], range]) -> bool:
        lacking = [(side, side.lacking(table, wanted(side))) for side in self.aux_groups]
        if any(len(indices) > side.num_available for side, indices in lacking):
            return False
        for side, indices in lacking:
            for digest in side.evict_for(len(indices)):
                for leaf in self._tree.leaves_within(digest, side.lookback_pages):
                    self._trim(leaf)
            side.allocate(table, indices)
        return True

    def _evict(self, num_free: int) -> None:
        """Until that many are. The start of a prefix is the likeliest part to be asked for."""
        while (missing := num_free - self._allocator.num_free) > 0:
            leaf = next(iter(self._unlocked))
            self._trim(self._cut(leaf, min(missing, len(leaf.pages))))

    def _trim(self, node: RadixNode) -> None:
        """If it is a leaf, cuts it back to where a request can resume."""
        if self.aux_groups and not node.children:
            digests = node.digests_from_root()
            excess = len(digests) - self._resumption(digests)
            while excess and not node.children:
                excess -= (count := min(excess, len(node.pages)))
                node = self._cut(node, count)

    def _cut(self, leaf: RadixNode, num_pages: int) -> RadixNode:
        """Evicts a leaf's last pages. Returns the node before them."""
        if num_pages < len(leaf.pages):
            head = self._tree.split(leaf, len(leaf.pages) - num_pages)
            self._unlocked[head] = None
            self._unlocked.move_to_end(head, last=False)
        del self._unlocked[leaf]
        self._tree.remove_leaf(leaf)
        self.recorder.record_remove(leaf, self.medium)
        self._allocator.free(leaf.pages)
        self._num_cached -= len(leaf.pages)
        for side in self.aux_groups:
            for digest in leaf.digests:
                side.drop(digest)
        assert leaf.parent is not None
        return leaf.parent

    def _free_own(self, pages: list[int]) -> None:
        self._allocator.free(pages)
        self._num_held -= len(pages)

    def _numbering(self) -> list[tuple[AuxGroupCache, range]]:
        ranges = [range(self._allocator.num_pages)]
        for side in self.aux_groups:
            ranges.append(range(ranges[-1].stop, ranges[-1].stop + side.counts().total))
        return list(zip(self.aux_groups, ranges[1:], strict=True))
