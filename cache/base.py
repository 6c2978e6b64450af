"""What the scheduler needs from a prefix cache."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

from kvrelay.cache.events import BlockStored, KVCacheEvent, KVCacheEventRecorder
from kvrelay.cache.layout import NO_PAGE


@dataclass(eq=False)
class PageTable:
    """A request's pages in token order. Only the cache changes it.

    The first `num_shared` are in the cache, locked and read-only. The rest are the request's own.
    """

    cache_salt: str | None = None
    pages: list[int] = field(default_factory=list)
    num_shared: int = 0
    aux_groups: dict[str, list[int]] = field(
        default_factory=dict
    )  # With `NO_PAGE` where it has none.
    # Numbers of pages after which others are likely to resume: its hit, where it forks from the
    # tree, and its prompt's end.
    resume_points: tuple[int, ...] = ()

    @property
    def num_held(self) -> int:
        return len(self.pages) + sum(len(p) - p.count(NO_PAGE) for p in self.aux_groups.values())


@dataclass(frozen=True)
class PageCounts:
    total: int
    free: int
    cached: int  # In the cache and in nobody's table.
    held: int  # In some request's table.
    quarantined: int = 0  # Given up while a write could still land.

    def check(self) -> None:
        if self.free + self.cached + self.held + self.quarantined != self.total:
            raise RuntimeError(f"the pages do not add up: {self}")


class BasePrefixCache(ABC):
    """Owns every page of a pool. Requests borrow them through a `PageTable`."""

    def __init__(self, page_size: int, recorder: KVCacheEventRecorder) -> None:
        if not isinstance(recorder, KVCacheEventRecorder):
            raise TypeError("a cache needs a KVCacheEventRecorder, disabled if need be")
        if recorder.page_size != page_size:
            raise ValueError(f"the recorder's page size is {recorder.page_size}, not {page_size}")
        self.page_size = page_size
        self.recorder = recorder

    def take_events(self) -> list[KVCacheEvent]:
        """The changes since the last call. Replaying all of them gives the cache's contents."""
        return self.recorder.take()

    def contents(self) -> list[BlockStored]:
        """Every page, as events without token ids or parents. Only a published cache needs it."""
        raise NotImplementedError

    @abstractmethod
    def cached_length(self, tokens: Sequence[int], cache_salt: str | None) -> int:
        """How many leading tokens `acquire` would find. Changes nothing."""

    @abstractmethod
    def acquire(self, tokens: Sequence[int], cache_salt: str | None) -> PageTable:
        """Locks the longest cached prefix at which a request can resume, until `release`."""

    @abstractmethod
    def grow(self, table: PageTable, num_pages: int, spare_pages: int = 0) -> bool:
        """Extends `table` to `num_pages`, evicting as needed.

        Changes nothing and returns False unless `spare_pages` more could be had afterwards.
        """

    @abstractmethod
    def insert(self, table: PageTable, tokens: Sequence[int]) -> None:
        """Enters the whole pages of `tokens`, whose KV `table` must hold, into the cache.

        A page that the cache already has replaces the table's own, which is freed.
        """

    @abstractmethod
    def release(self, table: PageTable) -> None:
        """Unlocks the shared pages, frees the others and empties `table`."""

    @abstractmethod
    def quarantine(self, table: PageTable) -> list[int]:
        """Takes the table's own pages out of it, and out of use until `end_quarantine`."""

    @abstractmethod
    def end_quarantine(self, pages: list[int]) -> None: ...

    @abstractmethod
    def flush(self) -> None:
        """Frees every page that no request holds."""

    @abstractmethod
    def counts(self) -> PageCounts: ...
