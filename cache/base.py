"""The contract between the scheduler and a prefix cache."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

from kvrelay.cache.events import BlockStored, KVCacheEvent, KVCacheEventRecorder
from kvrelay.cache.layout import NO_PAGE


@dataclass(eq=False)
class PageTable:
    """A request's pages in token order. Only the cache changes the table.

    The first `num_shared` pages belong to the cache, and are locked and read-only. The rest are the
    request's own.
    """

    cache_salt: str | None = None
    # Page ids in the full-attention cache group. Placeholder ids if the model has no such group.
    pages: list[int] = field(default_factory=list)
    num_shared: int = 0
    # Page ids in each auxiliary (sliding-window or recurrent) cache group, by the group's name,
    # with `NO_PAGE` where the request holds no page.
    aux_groups: dict[str, list[int]] = field(default_factory=dict)
    # Prefix lengths, in pages, from which later requests are likely to continue: the end of this
    # request's cache hit, the point where it forks from the tree, and the end of its prompt.
    # Sliding-window and recurrent pages just before these points are evicted late.
    resume_points: tuple[int, ...] = ()

    @property
    def num_held(self) -> int:
        """The number of pages in the table, over all cache groups."""
        return len(self.pages) + sum(len(p) - p.count(NO_PAGE) for p in self.aux_groups.values())


@dataclass(frozen=True)
class PageCounts:
    """How many of a pool's pages are in each state. The states must add up to `total`."""

    total: int
    free: int
    cached: int  # In the cache and in nobody's table.
    held: int  # In some request's table.
    quarantined: int = 0  # Kept out of use while a failed KV transfer could still write to them.

    def check(self) -> None:
        if self.free + self.cached + self.held + self.quarantined != self.total:
            raise RuntimeError(f"the pages do not add up: {self}")


class BasePrefixCache(ABC):
    """The owner of every page of a pool. Requests borrow pages through a `PageTable`."""

    def __init__(self, page_size: int, recorder: KVCacheEventRecorder) -> None:
        if not isinstance(recorder, KVCacheEventRecorder):
            raise TypeError("a cache needs a KVCacheEventRecorder, disabled if need be")
        if recorder.page_size != page_size:
            raise ValueError(f"the recorder's page size is {recorder.page_size}, not {page_size}")
        self.page_size = page_size
        self.recorder = recorder

    def take_events(self) -> list[KVCacheEvent]:
        """The changes since the last call. Replaying all changes gives the cache's contents."""
        return self.recorder.take()

    def contents(self) -> list[BlockStored]:
        """Every cached page, as events without token ids or parents, for a router's snapshot.

        Only a cache whose events are published needs to implement this.
        """
        raise NotImplementedError

    @abstractmethod
    def cached_length(self, tokens: Sequence[int], cache_salt: str | None) -> int:
        """How many leading tokens `acquire` would find. Changes nothing."""

    @abstractmethod
    def acquire(self, tokens: Sequence[int], cache_salt: str | None) -> PageTable:
        """Start a table with the longest cached prefix at which a request can resume.

        The prefix stays locked until `release`.
        """

    @abstractmethod
    def grow(self, table: PageTable, num_pages: int, spare_pages: int = 0) -> bool:
        """Extend `table` to `num_pages`, evicting cached pages as needed.

        Changes nothing and returns False unless `spare_pages` more would be available afterwards.
        """

    @abstractmethod
    def insert(self, table: PageTable, tokens: Sequence[int]) -> None:
        """Add the whole pages of `tokens`, whose KV `table` must hold, to the cache.

        Where the cache already has a page, that page replaces the table's own, which is freed.
        """

    @abstractmethod
    def release(self, table: PageTable) -> None:
        """Unlock the table's shared pages, free its own pages, and empty it."""

    @abstractmethod
    def quarantine(self, table: PageTable) -> list[int]:
        """Take the table's own pages out of it, and keep them unused until `end_quarantine`.

        This is for pages to which a failed KV transfer could still write. Returns their ids.
        """

    @abstractmethod
    def end_quarantine(self, pages: list[int]) -> None:
        """Free pages that `quarantine` returned."""

    @abstractmethod
    def flush(self) -> None:
        """Free every page that no request holds."""

    @abstractmethod
    def counts(self) -> PageCounts: ...
