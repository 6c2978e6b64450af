"""The prefix cache: a radix tree whose edges are runs of whole pages."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from kvrelay.cache.allocator import PageAllocator
from kvrelay.cache.base import BasePrefixCache, PageCounts, PageTable
from kvrelay.cache.events import BlockStored, KVCacheEventRecorder, Medium
from kvrelay.cache.hashing import block_hash, page_digests, root_digest

# A child's salt and the tokens of its first page.
Edge = tuple[str | None, tuple[int, ...]]


@dataclass(eq=False)
class Node:
    parent: "Node | None" = None
    cache_salt: str | None = None
    key: tuple[int, ...] = ()
    pages: list[int] = field(default_factory=list)
    digests: list[bytes] = field(default_factory=list)
    children: dict[Edge, "Node"] = field(default_factory=dict)
    locks: int = 0  # Tables that end here or below.

    def path_to_root(self) -> Iterator["Node"]:
        """This node and its ancestors, without the root."""
        node = self
        while node.parent is not None:
            yield node
            node = node.parent


class RadixCache(BasePrefixCache):
    def __init__(
        self,
        allocator: PageAllocator,
        page_size: int,
        recorder: KVCacheEventRecorder,
        medium: Medium = Medium.GPU,
    ) -> None:
        super().__init__(page_size, recorder)
        self.root = Node()
        self._medium = medium
        self._allocator = allocator
        self._last_node: dict[PageTable, Node] = {}
        # Oldest first. Paths are unlocked from the leaf up, so the first node is always a leaf.
        self._unlocked: OrderedDict[Node, None] = OrderedDict()
        self._num_cached = 0
        self._num_held = 0
        self._num_quarantined = 0
        recorder.record_all_cleared()

    def contents(self) -> list[BlockStored]:
        by_salt: dict[str | None, list[int]] = {}
        nodes = list(self.root.children.values())
        while nodes:
            node = nodes.pop()
            nodes += node.children.values()
            by_salt.setdefault(node.cache_salt, []).extend(map(block_hash, node.digests))
        return [
            BlockStored(hashes, None, [], self.page_size, self._medium, salt)
            for salt, hashes in by_salt.items()
        ]

    def cached_length(self, tokens: Sequence[int], cache_salt: str | None) -> int:
        matches = self._matches(self.root, tuple(tokens), cache_salt or None)
        return sum(num_pages for _, num_pages in matches) * self.page_size

    def acquire(self, tokens: Sequence[int], cache_salt: str | None) -> PageTable:
        table = PageTable(cache_salt or None)
        self._last_node[table] = self.root
        table.pages = self._lock_matches(table, tuple(tokens))
        table.num_shared = len(table.pages)
        return table

    def grow(self, table: PageTable, num_pages: int, spare_pages: int = 0) -> bool:
        missing = max(num_pages - len(table.pages), 0)
        if missing + spare_pages > self._allocator.num_free + self._num_cached:
            return False
        self._evict(missing - self._allocator.num_free)
        table.pages += self._allocator.allocate(missing)
        self._num_held += missing
        return True

    def share(self, table: PageTable, tokens: Sequence[int]) -> None:
        size, first = self.page_size, table.num_shared
        stop = len(tokens) // size
        if stop <= first:
            return
        known = self._lock_matches(table, tuple(tokens[first * size :]))
        new = first + len(known)
        self._free_own(table.pages[first:new])
        table.pages[first:new] = known
        if new < stop:
            self._add_leaf(table, tuple(tokens[new * size : stop * size]), table.pages[new:stop])
        table.num_shared = stop

    def release(self, table: PageTable) -> None:
        for node in self._last_node.pop(table).path_to_root():
            node.locks -= 1
            if node.locks == 0:
                self._unlocked[node] = None
                self._num_cached += len(node.pages)
                self._num_held -= len(node.pages)
        self._free_own(table.pages[table.num_shared :])
        table.pages, table.num_shared = [], 0

    def quarantine(self, table: PageTable) -> list[int]:
        table.pages, own = table.pages[: table.num_shared], table.pages[table.num_shared :]
        self._num_held -= len(own)
        self._num_quarantined += len(own)
        return own

    def end_quarantine(self, pages: list[int]) -> None:
        self._allocator.free(pages)
        self._num_quarantined -= len(pages)

    def flush(self) -> None:
        self._evict(self._num_cached)
        if not self.root.children:
            self.recorder.record_all_cleared()

    def counts(self) -> PageCounts:
        allocator = self._allocator
        return PageCounts(
            allocator.num_pages,
            allocator.num_free,
            self._num_cached,
            self._num_held,
            self._num_quarantined,
        )

    def _matches(
        self, node: Node, key: tuple[int, ...], cache_salt: str | None
    ) -> list[tuple[Node, int]]:
        """The nodes below `node` along `key`, each with the number of its pages that match."""
        size, at, found = self.page_size, 0, []
        while child := node.children.get((cache_salt, key[at : at + size])):
            if key[at : at + len(child.key)] != child.key:
                same = size
                while key[at + same : at + same + size] == child.key[same : same + size]:
                    same += size
                found.append((child, same // size))
                break
            found.append((child, len(child.pages)))
            node, at = child, at + len(child.key)
        return found

    def _lock_matches(self, table: PageTable, key: tuple[int, ...]) -> list[int]:
        """Extends the table's lock along `key`, and returns the pages that it gained."""
        pages = []
        for node, num_pages in self._matches(self._last_node[table], key, table.cache_salt):
            if num_pages < len(node.pages):
                node = self._split(node, num_pages)
            if node.locks == 0:
                self._unlocked.pop(node, None)
                self._num_cached -= num_pages
                self._num_held += num_pages
            node.locks += 1
            self._last_node[table] = node
            pages += node.pages
        return pages

    def _add_leaf(self, table: PageTable, key: tuple[int, ...], pages: list[int]) -> None:
        parent = self._last_node[table]
        previous = root_digest(table.cache_salt) if parent is self.root else parent.digests[-1]
        digests = page_digests(key, self.page_size, previous)
        leaf = Node(parent, table.cache_salt, key, pages, digests, locks=1)
        parent.children[self._edge(leaf)] = self._last_node[table] = leaf
        self.recorder.record_store(leaf, self._medium)

    def _split(self, node: Node, num_pages: int) -> Node:
        """Moves the first pages of `node` to a new parent, which the caller must lock or queue."""
        assert node.parent is not None
        cut = num_pages * self.page_size
        head = Node(node.parent, node.cache_salt, node.key[:cut], locks=node.locks)
        head.pages, node.pages = node.pages[:num_pages], node.pages[num_pages:]
        head.digests, node.digests = node.digests[:num_pages], node.digests[num_pages:]
        node.parent.children[self._edge(head)] = head
        node.parent, node.key = head, node.key[cut:]
        head.children[self._edge(node)] = node
        return head

    def _evict(self, num_pages: int) -> None:
        while num_pages > 0:
            leaf, _ = self._unlocked.popitem(last=False)
            if len(leaf.pages) > num_pages:
                # The start of a prefix is the likeliest part to be asked for again.
                head = self._split(leaf, len(leaf.pages) - num_pages)
                self._unlocked[head] = None
                self._unlocked.move_to_end(head, last=False)
            assert leaf.parent is not None
            del leaf.parent.children[self._edge(leaf)]
            self.recorder.record_remove(leaf, self._medium)
            self._allocator.free(leaf.pages)
            self._num_cached -= len(leaf.pages)
            num_pages -= len(leaf.pages)

    def _free_own(self, pages: list[int]) -> None:
        self._allocator.free(pages)
        self._num_held -= len(pages)

    def _edge(self, node: Node) -> Edge:
        return node.cache_salt, node.key[: self.page_size]
