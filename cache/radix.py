"""The radix cache: the prefix cache of one tier.

Sliding-window and recurrent layers form *auxiliary* cache groups, which keep only a prefix's last
few pages. A cache hit must then end at a *resume point*: a page boundary before which each such
group still has the pages that it needs. A *quarantined* page is kept out of use while a failed KV
transfer could still write to it.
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
    """A radix tree of cached prefixes, with the pool whose pages it holds. Eviction is LRU.

    The device, the host tier and storage each have one. The tree holds the pages of the
    full-attention or MLA cache group. Each auxiliary group has an `AuxGroupCache` beside the tree,
    and eviction then trims leaves back to a resume point.
    """

    def __init__(
        self,
        allocator: PageAllocator,
        page_size: int,
        recorder: KVCacheEventRecorder,
        medium: Medium = Medium.GPU,
        aux_groups: Sequence[AuxGroupCache] = (),
        group: str | None = "full",
    ) -> None:
        """`group` names the cache group of the allocator's pages.

        `group` is None if the model has only auxiliary groups. The allocator's page ids are then
        placeholders.
        """
        super().__init__(page_size, recorder)
        self.aux_groups = aux_groups
        self.group = group
        self.medium = medium
        self._tree = RadixTree(page_size, index_by_digest=bool(aux_groups))
        self.root = self._tree.root
        self._allocator = allocator
        # For each table, the deepest node that it has locked.
        self._last_node: dict[PageTable, RadixNode] = {}
        # The evictable nodes, least recently used first. A path is unlocked from its leaf up, so
        # the first node is always a leaf.
        self._unlocked: OrderedDict[RadixNode, None] = OrderedDict()
        self._num_cached = 0
        self._num_held = 0
        self._num_quarantined = 0
        recorder.record_all_cleared()

    @property
    def max_tokens(self) -> int:
        """The longest request that the pools could hold."""
        totals = ((aux.counts().total, aux.peak_pages) for aux in self.aux_groups)
        small_pools = [total for total, peak in totals if total < peak]
        return min([self._allocator.num_pages, *small_pools]) * self.page_size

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
        """How many leading pages of `tokens` running requests hold. Sharing those costs no page."""
        matches = self._tree.matches(self.root, tuple(tokens), cache_salt or None)
        return sum(num_pages for node, num_pages in matches if node.locks)

    def acquire(self, tokens: Sequence[int], cache_salt: str | None) -> PageTable:
        table, key = PageTable(cache_salt or None), tuple(tokens)
        matched, table.num_shared = self._match(key, table.cache_salt)
        table.resume_points = table.num_shared, matched, len(key) // self.page_size
        self._last_node[table] = self.root
        table.pages = self._lock_matches(table, key[: table.num_shared * self.page_size])[0]
        for aux in self.aux_groups:
            aux.acquire(table, self._last_node[table].digests_from_root())
        return table

    def can_grow(self, table: PageTable, num_pages: int, spare_pages: int = 0) -> bool:
        """Whether `grow` would succeed. Changes nothing."""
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

    def shrink(self, table: PageTable, num_pages: int) -> None:
        """Free the table's pages from index `num_pages` on, in every group. None may be shared."""
        assert num_pages >= table.num_shared
        self._free_own(table.pages[num_pages:])
        del table.pages[num_pages:]
        for aux in self.aux_groups:
            aux.shrink(table, num_pages)

    def max_step_end(self, table: PageTable, start: int, stop: int) -> int:
        """The furthest token, up to `stop`, at which a step that begins at `start` may end.

        A recurrent layer saves only the state at the end of a step, and a later request can use
        that state only if it lies at a page boundary. So a step stops at the table's
        `resume_points` and at the last boundary before `stop`. A step that starts within a page
        stops at that page's end.
        """
        if not any(aux.is_recurrent for aux in self.aux_groups):
            return stop
        size = self.page_size
        ends = [point * size for point in table.resume_points]
        ends += stop // size * size, -(-start // size) * size
        return min([stop, *(end for end in ends if end > start)])

    def allocate_aux_for_step(self, table: PageTable, start: int, stop: int) -> bool:
        """Give `table` the auxiliary pages that a step writes for tokens `start` to `stop`.

        Allocates nothing and returns False if any auxiliary pool is short of pages.
        """
        return self._allocate_aux(table, lambda aux: aux.written_by(start, stop))

    def allocate_aux_for_receive(self, table: PageTable, num_tokens: int) -> bool:
        """Give `table` the auxiliary pages into which the KV of `num_tokens` will be copied.

        Allocates nothing and returns False if any auxiliary pool is short of pages.
        """
        return self._allocate_aux(table, lambda aux: aux.needed_at(num_tokens))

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
        for aux in self.aux_groups:
            aux.insert(table, first, digests)

    def release(self, table: PageTable) -> None:
        for node in self._last_node.pop(table).path_to_root():
            node.locks -= 1
            if node.locks == 0:
                self._unlocked[node] = None
                self._num_cached += len(node.pages)
                self._num_held -= len(node.pages)
        for aux in self.aux_groups:
            aux.release(table)
        self._free_own(table.pages[table.num_shared :])
        table.pages, table.num_shared = [], 0

    def quarantine(self, table: PageTable) -> list[int]:
        """Quarantine the table's own pages in every group, and return their ids as one list.

        To keep the ids distinct, an auxiliary group's page ids are offset by the sizes of the pools
        before that group's.
        """
        table.pages, own = table.pages[: table.num_shared], table.pages[table.num_shared :]
        if self.group:
            self._num_held -= len(own)
            self._num_quarantined += len(own)
        else:
            self._free_own(own)
            own = []
        for aux, ids in self._aux_id_ranges():
            own += [ids[page] for page in aux.quarantine(table)]
        return own

    def end_quarantine(self, pages: list[int]) -> None:
        own = [page for page in pages if page < self._allocator.num_pages]
        self._allocator.free(own)
        self._num_quarantined -= len(own)
        for aux, ids in self._aux_id_ranges() if pages else ():
            aux.end_quarantine([ids.index(page) for page in pages if page in ids])

    def forget(self, tokens: Sequence[int], cache_salt: str | None, num_pages: int) -> None:
        """Evict the cached page at index `num_pages` of `tokens`, and every page below it.

        Does nothing if a request has locked the first page to drop.
        """
        for node, count in self._tree.matches(self.root, tuple(tokens), cache_salt or None):
            if num_pages < count:
                if not node.locks:
                    for below in reversed(node.descendants()):
                        self._evict_from_leaf(below, len(below.pages))
                    self._trim_to_resume_point(
                        self._evict_from_leaf(node, len(node.pages) - num_pages)
                    )
                return
            num_pages -= count

    def evict_all(self) -> None:
        """Free every page that no request holds. Unlike `flush`, records no `AllBlocksCleared`."""
        self._evict(self._allocator.num_free + self._num_cached)

    def flush(self) -> None:
        self.evict_all()
        if not self.root.children:
            self.recorder.record_all_cleared()

    def counts(self) -> PageCounts:
        """The page counts of the first cache group's pool."""
        return next(iter(self.counts_by_group().values()))

    def counts_by_group(self) -> dict[str, PageCounts]:
        total, free = self._allocator.num_pages, self._allocator.num_free
        own = PageCounts(total, free, self._num_cached, self._num_held, self._num_quarantined)
        return ({self.group: own} if self.group else {}) | {
            aux.name: aux.counts() for aux in self.aux_groups
        }

    def _match(self, key: tuple[int, ...], cache_salt: str | None) -> tuple[int, int]:
        """Return how many pages of `key` the tree has, and the last resume point within those."""
        matches = self._tree.matches(self.root, key, cache_salt)
        matched = sum(num_pages for _, num_pages in matches)
        if not self.aux_groups or not matches:
            return matched, matched
        return matched, self._deepest_resume_point(matches[-1][0].digests_from_root()[:matched])

    def _deepest_resume_point(self, digests: list[bytes]) -> int:
        present = [
            (aux.lookback_pages, [digest in aux for digest in digests]) for aux in self.aux_groups
        ]
        return deepest_resume_point(len(digests), present)

    def _lock_matches(
        self, table: PageTable, key: tuple[int, ...]
    ) -> tuple[list[int], list[bytes]]:
        """Extend the table's lock along `key`. Return the newly locked pages and their digests."""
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

    def _allocate_aux(
        self, table: PageTable, needed_indices: Callable[[AuxGroupCache], range]
    ) -> bool:
        lacking = [
            (aux, aux.missing_indices(table, needed_indices(aux))) for aux in self.aux_groups
        ]
        if any(len(indices) > aux.num_available for aux, indices in lacking):
            return False
        for aux, indices in lacking:
            for digest in aux.evict_for(len(indices)):
                for leaf in self._tree.leaves_within(digest, aux.lookback_pages):
                    self._trim_to_resume_point(leaf)
            aux.allocate(table, indices)
        return True

    def _evict(self, num_free: int) -> None:
        """Evict until `num_free` pages are free.

        Leaves lose their last pages first, since the start of a prefix is likelier to be reused.
        """
        while (missing := num_free - self._allocator.num_free) > 0:
            leaf = next(iter(self._unlocked))
            self._trim_to_resume_point(self._evict_from_leaf(leaf, min(missing, len(leaf.pages))))

    def _trim_to_resume_point(self, node: RadixNode) -> None:
        """If `node` is a leaf, evict the pages after the last resume point on its path."""
        if self.aux_groups and not node.children:
            digests = node.digests_from_root()
            excess = len(digests) - self._deepest_resume_point(digests)
            while excess and not node.children:
                excess -= (count := min(excess, len(node.pages)))
                node = self._evict_from_leaf(node, count)

    def _evict_from_leaf(self, leaf: RadixNode, num_pages: int) -> RadixNode:
        """Evict a leaf's last `num_pages`. Return the node that ends just before them."""
        if num_pages < len(leaf.pages):
            head = self._tree.split(leaf, len(leaf.pages) - num_pages)
            self._unlocked[head] = None
            self._unlocked.move_to_end(head, last=False)
        del self._unlocked[leaf]
        self._tree.remove_leaf(leaf)
        self.recorder.record_remove(leaf, self.medium)
        self._allocator.free(leaf.pages)
        self._num_cached -= len(leaf.pages)
        for aux in self.aux_groups:
            for digest in leaf.digests:
                aux.drop(digest)
        assert leaf.parent is not None
        return leaf.parent

    def _free_own(self, pages: list[int]) -> None:
        self._allocator.free(pages)
        self._num_held -= len(pages)

    def _aux_id_ranges(self) -> list[tuple[AuxGroupCache, range]]:
        """The range of ids that stands for each auxiliary group's pages in `quarantine`."""
        ranges = [range(self._allocator.num_pages)]
        for aux in self.aux_groups:
            ranges.append(range(ranges[-1].stop, ranges[-1].stop + aux.counts().total))
        return list(zip(self.aux_groups, ranges[1:], strict=True))
