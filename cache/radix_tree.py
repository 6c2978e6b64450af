"""The shape of a prefix tree, whose edges are runs of whole pages. It owns no page."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from kvrelay.cache.hashing import page_digests, root_digest

# A child's salt and the tokens of its first page.
Edge = tuple[str | None, tuple[int, ...]]


@dataclass(eq=False)
class RadixNode:
    parent: "RadixNode | None" = None
    cache_salt: str | None = None
    key: tuple[int, ...] = ()
    pages: list[int] = field(default_factory=list)
    digests: list[bytes] = field(default_factory=list)
    children: dict[Edge, "RadixNode"] = field(default_factory=dict)
    locks: int = 0  # Tables that end here or below.

    def path_to_root(self) -> Iterator["RadixNode"]:
        """This node and its ancestors, without the root."""
        node = self
        while node.parent is not None:
            yield node
            node = node.parent

    def digests_from_root(self) -> list[bytes]:
        return [digest for node in reversed([*self.path_to_root()]) for digest in node.digests]

    def descendants(self) -> list["RadixNode"]:
        """Parents come before their children."""
        nodes = list(self.children.values())
        for node in nodes:
            nodes += node.children.values()
        return nodes


class RadixTree:
    def __init__(self, page_size: int, *, finds_digests: bool) -> None:
        self.root = RadixNode()
        self._page_size = page_size
        self._finds_digests = finds_digests
        self._nodes: dict[bytes, RadixNode] = {}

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
        """Those that have this page among their last `num_pages`. It needs `finds_digests`."""
        if not (node := self._nodes.get(digest)):
            return []
        near = [(node, num_pages - len(node.digests) + node.digests.index(digest))]
        for node, left in near:
            if left > 0:
                near += [(child, left - len(child.digests)) for child in node.children.values()]
        return [node for node, left in near if left >= 0 and not node.children]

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
        """Moves the first pages of `node` to a new parent, and returns that."""
        cut = num_pages * self._page_size
        head = RadixNode(node.parent, node.cache_salt, node.key[:cut], locks=node.locks)
        head.pages, node.pages = node.pages[:num_pages], node.pages[num_pages:]
        head.digests, node.digests = node.digests[:num_pages], node.digests[num_pages:]
        self._attach(head)
        node.parent, node.key = head, node.key[cut:]
        head.children[self._edge(node)] = node
        return head

    def remove_leaf(self, leaf: RadixNode) -> None:
        assert leaf.parent is not None
        del leaf.parent.children[self._edge(leaf)]
        for digest in leaf.digests if self._finds_digests else ():
            del self._nodes[digest]

    def _attach(self, node: RadixNode) -> None:
        assert node.parent is not None
        node.parent.children[self._edge(node)] = node
        if self._finds_digests:
            self._nodes.update(dict.fromkeys(node.digests, node))

    def _edge(self, node: RadixNode) -> Edge:
        return node.cache_salt, node.key[: self._page_size]
