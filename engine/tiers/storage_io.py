"""One rank's pages on their way to and from storage."""

import time
from collections.abc import Iterator
from functools import partial
from itertools import groupby

from kvrelay.cache.layout import KVCacheSpec, PageMemory
from kvrelay.cache.tier_moves import MoveItem
from kvrelay.storage.call_guard import TIMEOUT_S, StoreCallGuard
from kvrelay.storage.page_format import PageStore

_BYTES_A_CALL = 8 << 20  # Each call has a deadline.
_KEYS_A_CALL = 4096
_SLOWEST_BYTES_A_SECOND = 50e6  # A read holds pages that streams may need.


class StorageIO:
    """One thread probes and reads, and another writes. Results go with the items, in order."""

    def __init__(self, page_store: PageStore, pools: dict[str, PageMemory]) -> None:
        self._shelf = page_store
        self._pools = pools
        self._reading, self._writing = StoreCallGuard("read from"), StoreCallGuard("write to")
        self._num_slow_reads = 0

    @property
    def num_failures(self) -> int:
        calls = self._reading.num_failures + self._writing.num_failures
        return calls + self._num_slow_reads + self._shelf.num_damaged

    def probe(self, items: list[MoveItem]) -> list[bool]:
        return self._have(self._reading, items)

    def read(self, items: list[MoveItem]) -> list[bool]:
        worked: list[bool] = []
        until_s = time.monotonic() + TIMEOUT_S
        for group, part in self._parts(items):
            if time.monotonic() > until_s:
                self._num_slow_reads += 1
                return worked + [False] * (len(items) - len(worked))
            until_s += len(part) * group.page_bytes / _SLOWEST_BYTES_A_SECOND
            pages = self._reading.call(partial(self._get, group, part)) or [None] * len(part)
            pool = self._pools[group.name]
            for item, page in zip(part, pages, strict=True):
                if page is not None:
                    for targets, [buffer] in pool.landing_batches([item.target]):
                        buffer[:] = page
                        pool.commit(targets, [buffer], [(0, group.page_bytes)])
                worked.append(page is not None)
        return worked

    def write(self, items: list[MoveItem], pages: list[bytes]) -> list[bool]:
        """Spares what another worker has written."""
        worked = dict(zip(items, self._have(self._writing, items), strict=True))
        contents = dict(zip(items, pages, strict=True))
        for group, part in self._parts([item for item in items if not worked[item]]):
            if not self._writing.call(partial(self._put, group, part, contents)):
                break
            worked |= dict.fromkeys(part, True)
        return list(worked.values())

    def _have(self, patience: StoreCallGuard, items: list[MoveItem]) -> list[bool]:
        found: list[bool] = []
        for group, part in self._parts(items, _KEYS_A_CALL):
            digests = [item.digest for item in part]
            found += patience.call(partial(self._shelf.has, group, digests)) or [False] * len(part)
        return found

    def _get(self, group: KVCacheSpec, items: list[MoveItem]) -> list[memoryview | None]:
        return [self._shelf.get(group, item.digest) for item in items]

    def _put(
        self, group: KVCacheSpec, items: list[MoveItem], contents: dict[MoveItem, bytes]
    ) -> bool:
        for item in items:
            self._shelf.put(group, item.digest, contents[item])
        return True

    def _parts(
        self, items: list[MoveItem], size: int = 0
    ) -> Iterator[tuple[KVCacheSpec, list[MoveItem]]]:
        for name, same in groupby(items, lambda item: item.group):
            group, run = self._pools[name].group, list(same)
            step = size or max(_BYTES_A_CALL // group.page_bytes, 1)
            for first in range(0, len(run), step):
                yield group, run[first : first + step]
