"""Reads and writes one rank's pages in storage, under deadlines.

Storage is the lowest tier of the prefix cache. An *item* is one page to look up, read or write.
"""

import time
from collections.abc import Iterator
from functools import partial
from itertools import groupby

from kvrelay.cache.layout import KVCacheSpec, PageMemory
from kvrelay.cache.tier_moves import MoveItem
from kvrelay.storage.call_guard import TIMEOUT_S, StoreCallGuard
from kvrelay.storage.page_format import PageStore

_BYTES_PER_CALL = 8 << 20  # Each call to the store has the same deadline, so its size is bounded.
_KEYS_PER_CALL = 4096
# A read that is slower than this is abandoned, because it holds device pages that running requests
# may need.
_MIN_READ_BYTES_PER_S = 50e6


class StorageIO:
    """The storage half of a `RankMover`. A store that fails or hangs only makes items fail.

    One thread calls `probe` and `read`, and another calls `write`. Each of the three returns
    whether each item succeeded, in order.
    """

    def __init__(self, page_store: PageStore, pools: dict[str, PageMemory]) -> None:
        self._page_store = page_store
        self._pools = pools
        self._read_guard, self._write_guard = (
            StoreCallGuard("read from"),
            StoreCallGuard("write to"),
        )
        self._num_slow_reads = 0

    @property
    def num_failures(self) -> int:
        calls = self._read_guard.num_failures + self._write_guard.num_failures
        return calls + self._num_slow_reads + self._page_store.num_damaged

    def probe(self, items: list[MoveItem]) -> list[bool]:
        """Ask which of the pages storage has."""
        return self._contains(self._read_guard, items)

    def read(self, items: list[MoveItem]) -> list[bool]:
        """Read pages from storage into their target pages on the device."""
        succeeded: list[bool] = []
        deadline_s = time.monotonic() + TIMEOUT_S
        for group, batch in self._batches(items):
            if time.monotonic() > deadline_s:
                self._num_slow_reads += 1
                return succeeded + [False] * (len(items) - len(succeeded))
            deadline_s += len(batch) * group.page_bytes / _MIN_READ_BYTES_PER_S
            pages = self._read_guard.call(partial(self._get, group, batch)) or [None] * len(batch)
            pool = self._pools[group.name]
            for item, page in zip(batch, pages, strict=True):
                if page is not None:
                    for targets, [buffer] in pool.landing_batches([item.target]):
                        buffer[:] = page
                        pool.commit(targets, [buffer], [(0, group.page_bytes)])
                succeeded.append(page is not None)
        return succeeded

    def write(self, items: list[MoveItem], pages: list[bytes]) -> list[bool]:
        """Write the pages that storage lacks. Another worker may have written some already."""
        succeeded = dict(zip(items, self._contains(self._write_guard, items), strict=True))
        contents = dict(zip(items, pages, strict=True))
        for group, batch in self._batches([item for item in items if not succeeded[item]]):
            if not self._write_guard.call(partial(self._put, group, batch, contents)):
                break
            succeeded |= dict.fromkeys(batch, True)
        return list(succeeded.values())

    def _contains(self, guard: StoreCallGuard, items: list[MoveItem]) -> list[bool]:
        found: list[bool] = []
        for group, batch in self._batches(items, _KEYS_PER_CALL):
            digests = [item.digest for item in batch]
            found += guard.call(partial(self._page_store.has, group, digests)) or [False] * len(
                batch
            )
        return found

    def _get(self, group: KVCacheSpec, items: list[MoveItem]) -> list[memoryview | None]:
        return [self._page_store.get(group, item.digest) for item in items]

    def _put(
        self, group: KVCacheSpec, items: list[MoveItem], contents: dict[MoveItem, bytes]
    ) -> bool:
        for item in items:
            self._page_store.put(group, item.digest, contents[item])
        return True

    def _batches(
        self, items: list[MoveItem], size: int = 0
    ) -> Iterator[tuple[KVCacheSpec, list[MoveItem]]]:
        """Split items into runs of one cache group: `size` items, or by default about 8 MiB."""
        for name, same in groupby(items, lambda item: item.group):
            group, run = self._pools[name].group, list(same)
            step = size or max(_BYTES_PER_CALL // group.page_bytes, 1)
            for first in range(0, len(run), step):
                yield group, run[first : first + step]
