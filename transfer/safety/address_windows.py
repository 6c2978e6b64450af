"""The fence for libraries that write into decode's memory and cannot cancel a write.

A *fence* makes sure that the writes of a failed *room* (one KV transfer attempt) can no longer
reach decode's pool. Senders never learn the pool's own address. They get an *address window*: a
second mapping of the same pages. To fence a window, decode unregisters it, which stops a NIC. Then
decode maps blank memory over it, which stops a thread or a socket that is half way through a write.
The window's address is never used again.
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

_MAP_NORESERVE = 0x4000  # Linux's value. Python's mmap module lacks the name.


class PoolMapper(Protocol):
    """Maps a pool at further addresses, and takes such mappings away."""

    def map(self) -> int:
        """Map the pool once more, and return the new address."""

    def blank(self, address: int) -> None:
        """Put scratch memory at an address from `map`, so that writes there miss the pool."""


class FileMapper:
    """A `PoolMapper` for a pool that is backed by a file descriptor."""

    def __init__(self, fd: int, num_bytes: int) -> None:
        self._fd = fd
        self._num_bytes = num_bytes
        self._blanked: list[int] = []

    def map(self) -> int:
        return map_memory(None, self._num_bytes, mmap.MAP_SHARED, self._fd)

    def blank(self, address: int) -> None:
        # Blank the last few windows again too, which frees any scratch memory that late writes to
        # those windows have touched.
        self._blanked = [*self._blanked[-7:], address]
        for window in self._blanked:
            map_memory(
                window, self._num_bytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
            )


def mapper_of(memory: PageMemory) -> PoolMapper | None:
    """The pool's mapper, or None for a pool that cannot be mapped twice, as on a GPU."""
    return None if memory.fd is None else FileMapper(memory.fd, memory.num_bytes)


@dataclass(eq=False)
class AddressWindow:
    """One mapping of the pool, which senders write to."""

    address: int
    open_rooms: int = 0
    fenced: bool = False  # Writes to `address` no longer reach the pool.
    unfenceable: bool = False  # An attempt to fence this window has failed.


class AddressWindows:
    """Gives each new room the current window of one pool, and fences the retired windows.

    Without a `mapper`, the only window is the pool's own address, which cannot be fenced.
    """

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
        """The window for a new room. Call `leave` when the room is cleared."""
        self._current.open_rooms += 1
        return self._current

    def leave(self, window: AddressWindow) -> None:
        window.open_rooms -= 1
        self._fence_if_unused(window)

    def retire(self, window: AddressWindow) -> bool:
        """Give new rooms another window, and fence this one once its open rooms have ended.

        Returns False if the window cannot be fenced.
        """
        if self._mapper and window is self._current and not window.unfenceable:
            with _mark_unfenceable_on_error(window):
                self._current = self._open(self._mapper.map())
            self._fence_if_unused(window)
        return self._mapper is not None and not window.unfenceable

    def _open(self, address: int) -> AddressWindow:
        self._register(address)
        return AddressWindow(address)

    def _fence_if_unused(self, window: AddressWindow) -> None:
        if self._mapper and window is not self._current and not window.open_rooms:
            with _mark_unfenceable_on_error(window):
                self._unregister(window.address)
                self._mapper.blank(window.address)
                window.fenced = True


@contextlib.contextmanager
def _mark_unfenceable_on_error(window: AddressWindow) -> Iterator[None]:
    """Survive a failed fence, as when locked memory or address space runs out.

    The pages of the window's failed rooms may then stay out of use for good. A worker restarts if
    it loses too many pages that way.
    """
    try:
        yield
    except Exception as error:  # Each library has exceptions of its own.
        logger.warning("cannot fence: %s", error)
        window.unfenceable = True
