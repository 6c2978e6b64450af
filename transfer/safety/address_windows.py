"""The fence for libraries that write into our memory by themselves, and cannot cancel a write.

Senders never learn the pool's own address. They get a *window*: a second mapping of the same pages.
To fence, decode unregisters the window, which stops a NIC, and maps blank memory over it, which
stops a thread or a socket that is half way through a write. The address is never used again.
"""

import contextlib
import logging
import mmap
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

from kvrelay.cache.layout import PageMemory
from kvrelay.common.fixed_mmap import map_memory

logger = logging.getLogger(__name__)

_MAP_NORESERVE = 0x4000  # Linux's, which Python does not name.


class PoolMapper(Protocol):
    def map(self) -> int:
        """A new address of the pool."""

    def blank(self, address: int) -> None:
        """From now on, writes to that address miss the pool."""


class FileMapper:
    def __init__(self, fd: int, num_bytes: int) -> None:
        self._fd = fd
        self._num_bytes = num_bytes
        self._blanked: list[int] = []

    def map(self) -> int:
        return map_memory(None, self._num_bytes, mmap.MAP_SHARED, self._fd)

    def blank(self, address: int) -> None:
        # Blanking the last few again returns the memory that late writes have touched.
        self._blanked = [*self._blanked[-7:], address]
        for window in self._blanked:
            map_memory(
                window, self._num_bytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
            )


def mapper_of(memory: PageMemory) -> PoolMapper | None:
    """None for a pool that has only its one address, as on a GPU."""
    return None if memory.fd is None else FileMapper(memory.fd, memory.num_bytes)


@dataclass(eq=False)
class AddressWindow:
    address: int
    open_rooms: int = 0
    fenced: bool = False
    unfenceable: bool = False


class AddressWindows:
    def __init__(
        self,
        pool_address: int,
        mapper: PoolMapper | None,
        register: Callable[[int], None],
        unregister: Callable[[int], None],
    ) -> None:
        self._mapper = mapper
        self._register = register
        self._unregister = unregister
        self._current = self._open(mapper.map() if mapper else pool_address)

    def enter(self) -> AddressWindow:
        self._current.open_rooms += 1
        return self._current

    def leave(self, window: AddressWindow) -> None:
        window.open_rooms -= 1
        self._fence_if_unused(window)

    def retire(self, window: AddressWindow) -> bool:
        """New rooms get another window. This one is fenced once its open rooms have ended."""
        if self._mapper and window is self._current and not window.unfenceable:
            with _giving_up_on(window):
                self._current = self._open(self._mapper.map())
            self._fence_if_unused(window)
        return self._mapper is not None and not window.unfenceable

    def _open(self, address: int) -> AddressWindow:
        self._register(address)
        return AddressWindow(address)

    def _fence_if_unused(self, window: AddressWindow) -> None:
        if self._mapper and window is not self._current and not window.open_rooms:
            with _giving_up_on(window):
                self._unregister(window.address)
                self._mapper.blank(window.address)
                window.fenced = True


@contextlib.contextmanager
def _giving_up_on(window: AddressWindow) -> Iterator[None]:
    """Locked memory or address space may run out. The worker then restarts for its pages."""
    try:
        yield
    except Exception as error:  # Each library has exceptions of its own.
        logger.warning("cannot fence: %s", error)
        window.unfenceable = True
