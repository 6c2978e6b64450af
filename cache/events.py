"""KV events, which report a cache's changes to routers, and the recorder that collects them.

The names and fields are those of SGLang and vLLM, where a page is called a block.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Protocol

from kvrelay.cache.hashing import KeyItem, block_hash


class Medium(StrEnum):
    """The tier that holds a page, in SGLang's words. `GPU` is the device pool, even on a CPU."""

    GPU = "GPU"
    CPU_PINNED = "CPU_PINNED"
    DISK = "DISK"
    EXTERNAL = "EXTERNAL"


@dataclass
class BlockStored:
    """Consecutive pages have entered a tier. `parent_block_hash` is the page before them."""

    block_hashes: list[int]
    parent_block_hash: int | None
    token_ids: list[KeyItem]
    block_size: int
    medium: Medium = Medium.GPU
    cache_salt: str | None = None


@dataclass
class BlockRemoved:
    """Pages have left a tier."""

    block_hashes: list[int]
    medium: Medium = Medium.GPU
    # The cache salt of each salted page, by hash. Salts are not published, but the format `dynamo`
    # derives its ids from them.
    salts: dict[int, str] = field(default_factory=dict, compare=False, repr=False)


@dataclass
class AllBlocksCleared:
    """Every tier is now empty."""

    pass


KVCacheEvent = BlockStored | BlockRemoved | AllBlocksCleared


class RecordedNode(Protocol):
    """What the recorder needs of a tree's node: a run of pages below a parent."""

    @property
    def parent(self) -> "RecordedNode | None": ...
    @property
    def key(self) -> Sequence[KeyItem]: ...
    @property
    def digests(self) -> Sequence[bytes]: ...
    @property
    def cache_salt(self) -> str | None: ...


class KVCacheEventRecorder:
    """Queues a cache's events. Whoever enables the recorder must call `take` regularly."""

    def __init__(self, enabled: bool, page_size: int) -> None:
        self.enabled = enabled
        self.page_size = page_size
        self._events: list[KVCacheEvent] = []

    def record_store(self, node: RecordedNode, medium: Medium = Medium.GPU) -> None:
        """Record that the node's pages have entered a tier."""
        if not self.enabled:
            return
        parent = node.parent
        # A parent whose own parent is None is the root, which has no hash.
        previous = (
            None if parent is None or parent.parent is None else block_hash(parent.digests[-1])
        )
        for index, digest in enumerate(node.digests):
            tokens = list(node.key[index * self.page_size : (index + 1) * self.page_size])
            page = block_hash(digest)
            self.enqueue(
                BlockStored([page], previous, tokens, len(tokens), medium, node.cache_salt or None)
            )
            previous = page

    def record_remove(self, node: RecordedNode, medium: Medium = Medium.GPU) -> None:
        """Record that the node's pages have left a tier."""
        if self.enabled and node.digests:
            hashes = [block_hash(digest) for digest in node.digests]
            salts = dict.fromkeys(hashes, node.cache_salt) if node.cache_salt else {}
            self.enqueue(BlockRemoved(hashes, medium, salts))

    def record_all_cleared(self) -> None:
        self.enqueue(AllBlocksCleared())

    def enqueue(self, event: KVCacheEvent) -> None:
        """Queue `event`, merged into the last queued event if possible.

        A later merge may change `event`, so the caller must not reuse it.
        """
        if not self.enabled:
            return
        match self._events[-1] if self._events else None, event:
            case BlockRemoved() as last, BlockRemoved() as new if last.medium == new.medium:
                last.block_hashes += new.block_hashes
                last.salts |= new.salts
            case BlockStored() as last, BlockStored() as new if _continues(last, new):
                last.block_hashes += new.block_hashes
                last.token_ids += new.token_ids
            case _:
                self._events.append(event)

    def take(self) -> list[KVCacheEvent]:
        """Return the queued events, and empty the queue."""
        events, self._events = self._events, []
        return events


def _continues(last: BlockStored, new: BlockStored) -> bool:
    return (
        last.block_hashes[-1:] == [new.parent_block_hash]
        and last.block_size == new.block_size
        and last.medium == new.medium
        and last.cache_salt == new.cache_salt
    )
