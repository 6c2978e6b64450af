"""A backend for any library that writes straight into another process's memory.

Mooncake and NIXL are such *one-sided* libraries: the receiver takes no part in a write, and cannot
cancel one. So after a failed *room* (one handoff attempt), decode can reuse the pages only once the
sender confirms that its writes are over, or after a *fence*. For the fence, senders write through
an *address window*, a second mapping of decode's pool, which decode can take away
(safety/address_windows.py).
"""

from collections.abc import Callable
from typing import NoReturn, Protocol

from kvrelay.cache.layout import PageMemory
from kvrelay.common.errors import ConfigError
from kvrelay.proto.handoff_pb2 import BackendOffer, Destinations
from kvrelay.transfer.backend import BackendContext
from kvrelay.transfer.base import CommonKVReceiver, CommonKVSender, PageWrite
from kvrelay.transfer.plan import CopyRange, plan_copies
from kvrelay.transfer.room import KVPoll, Room
from kvrelay.transfer.safety.address_windows import (
    AddressWindow,
    AddressWindows,
    PoolMapper,
    mapper_of,
)


class Library(Protocol):
    """The adapter that `OneSidedBackend` needs around a library. Each method raises if it fails."""

    def register(self, address: int) -> None:
        """Register for transfers the whole pool (`num_bytes` bytes), mapped at this address."""

    def unregister(self, address: int) -> None:
        """Undo `register`. Once this returns, no device may write at this address."""

    def endpoint(self) -> bytes:
        """What a sender needs to reach the memory that is registered now."""

    def write(self, endpoint: bytes, copies: list[CopyRange]) -> None:
        """Copy the ranges to the receiver at `endpoint`, and return once every byte has landed.

        If the copy fails or stalls, raise within --transfer-timeout. Several threads call this at
        once, each for a different receiver.
        """

    def close(self) -> None: ...


class OneSidedKVSender(CommonKVSender):
    """A sender that has the library write each run of pages into decode's pool."""

    def __init__(self, room: Room, memory: PageMemory, num_tokens: int, library: Library) -> None:
        super().__init__(room, memory, num_tokens)
        self._library = library

    def poll(self) -> KVPoll:
        self.start_writes(self._move)
        return self.status()

    def failure_exception(self) -> NoReturn:
        self.room.raise_cause()

    def _move(self, write: PageWrite) -> None:
        pools = self.memory.address, write.pool_address
        copies = plan_copies(write.sources, write.destinations, pools, self.room.cut)
        self.memory.bind_thread()
        self._library.write(write.endpoint, copies)


class OneSidedKVReceiver(CommonKVReceiver):
    """A receiver that gives prefill an address window to write to, and verifies what arrives."""

    def __init__(
        self, room: Room, memory: PageMemory, library: Library, windows: AddressWindows
    ) -> None:
        super().__init__(room, memory)
        self._library = library
        self._windows = windows
        self._window: AddressWindow | None = None
        self._cleared = False

    def expect_writes(self, requested: Destinations) -> None:
        self._window = self._windows.enter()
        requested.endpoint, requested.pool_address = self._library.endpoint(), self._window.address

    def poll(self) -> KVPoll:
        # Prefill announces a chunk only after its write completed.
        while chunk := self.next_chunk():
            self.landed(chunk)
        return self.status()

    def failure_exception(self) -> NoReturn:
        self.room.raise_cause()

    def clear(self) -> None:
        super().clear()
        if self._window and not self._cleared:
            self._windows.leave(self._window)
        self._cleared = True

    def may_be_written(self) -> bool:
        if self._window is None or self.room.status is KVPoll.Success:
            return False
        return not (self.drained or self._window.fenced)

    def start_fence(self) -> bool:
        return self._window is not None and self._windows.retire(self._window)


class OneSidedBackend:
    """A complete `Backend` built on a `Library`, with the fence included."""

    def __init__(
        self,
        name: str,
        library: Library,
        context: BackendContext,
        make_mapper: Callable[[PageMemory], PoolMapper | None] | None = mapper_of,
    ) -> None:
        """Register the pool with the library, under the backend name `name`.

        Pass `make_mapper=None` if the library's writes can bypass this process's page tables. The
        backend then has no fence, and a failed room's pages wait for the sender's confirmation.
        """
        self.offer = BackendOffer(name=name)
        self._library = library
        self._memory = memory = context.memory
        try:
            if context.role == "prefill":
                library.register(memory.address)
            else:
                mapper = make_mapper(memory) if make_mapper else None
                self._windows = AddressWindows(
                    memory.address, mapper, library.register, library.unregister
                )
        except Exception as error:  # Each library has exceptions of its own.
            library.close()
            raise ConfigError(f"{name} cannot register the KV pool: {error}") from error

    def sender(self, room: Room, num_tokens: int) -> OneSidedKVSender:
        return OneSidedKVSender(room, self._memory, num_tokens, self._library)

    def receiver(self, room: Room) -> OneSidedKVReceiver:
        return OneSidedKVReceiver(room, self._memory, self._library, self._windows)

    def close(self) -> None:
        self._library.close()
