"""The radix tree under `RadixCache`. It matches and splits nodes, but never allocates a page."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from kvrelay.cache.hashing import page_digests, root_digest

# The key of a child under its parent: its cache salt and the tokens of its first page.
Edge = tuple[str | None, tuple[int, ...]]


@dataclass(eq=False)
class RadixNode:
    """A run of whole pages that continues its parent's prefix."""

    parent: "RadixNode | None" = None
    cache_salt: str | None = None
    key: tuple[int, ...] = ()  # The token ids of the pages.
    pages: list[int] = field(default_factory=list)
    digests: list[bytes] = field(default_factory=list)  # The chained hash of each page.
    children: dict[Edge, "RadixNode"] = field(default_factory=dict)
    locks: int = 0  # The number of page tables whose shared prefix includes this node.

    def path_to_root(self) -> Iterator["RadixNode"]:
        """This node and its ancestors, without the root."""
        node = self
        while node.parent is not None:
            yield node
            node = node.parent

    def digests_from_root(self) -> list[bytes]:
        return [digest for node in reversed([*self.path_to_root()]) for digest in node.digests]

    def descendants(self) -> list["RadixNode"]:
        """Every node below this one, parents before their children."""
        nodes = list(self.children.values())
        for node in nodes:
            nodes += node.children.values()
        return nodes


class RadixTree:
    """A tree of token prefixes. With `index_by_digest`, a page's digest also finds its node."""

    def __init__(self, page_size: int, *, index_by_digest: bool) -> None:
        self.root = RadixNode()
        self._page_size = page_size
        self._index_by_digest = index_by_digest
        self._node_by_digest: dict[bytes, RadixNode] = {}

    def matches(
        self, node: RadixNode, key: tuple[int, ...], cache_salt: str | None
    ) -> list[tuple[RadixNode, int]]:
        """The nodes below `node` along `key`, each with the number of its pages that match."""
        size, at, found = self._page_size, 0, []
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

    def leaves_within(self, digest: bytes, num_pages: int) -> list[RadixNode]:
        """The leaves whose path from the root has the page `digest` among its last `num_pages`.

        Finds nothing unless the tree was made with `index_by_digest`.
        """
        if not (node := self._node_by_digest.get(digest)):
            return []
        candidates = [(node, num_pages - len(node.digests) + node.digests.index(digest))]
        for node, num_left in candidates:
            if num_left > 0:
                candidates += [
                    (child, num_left - len(child.digests)) for child in node.children.values()
                ]
        return [node for node, num_left in candidates if num_left >= 0 and not node.children]

    def add_leaf(
        self, parent: RadixNode, cache_salt: str | None, key: tuple[int, ...], pages: list[int]
    ) -> RadixNode:
        previous = root_digest(cache_salt) if parent is self.root else parent.digests[-1]
        leaf = RadixNode(
            parent, cache_salt, key, pages, page_digests(key, self._page_size, previous)
        )
        self._attach(leaf)
        return leaf

    def split(self, node: RadixNode, num_pages: int) -> RadixNode:
        """Move the first `num_pages` of `node` to a new parent node, and return the new node."""
        num_tokens = num_pages * self._page_size
        head = RadixNode(node.parent, node.cache_salt, node.key[:num_tokens], locks=node.locks)
        head.pages, node.pages = node.pages[:num_pages], node.pages[num_pages:]
        head.digests, node.digests = node.digests[:num_pages], node.digests[num_pages:]
        self._attach(head)
        node.parent, node.key = head, node.key[num_tokens:]
        head.children[self._edge(node)] = node
        return head

    def remove_leaf(self, leaf: RadixNode) -> None:
        assert leaf.parent is not None
        del leaf.parent.children[self._edge(leaf)]
        for digest in leaf.digests if self._index_by_digest else ():
            del self._node_by_digest[digest]

    def _attach(self, node: RadixNode) -> None:
        assert node.parent is not None
        node.parent.children[self._edge(node)] = node
        if self._index_by_digest:
            self._node_by_digest.update(dict.fromkeys(node.digests, node))

    def _edge(self, node: RadixNode) -> Edge:
        return node.cache_salt, node.key[: self._page_size]
