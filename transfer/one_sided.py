"""A backend on any library that writes straight into another process's memory."""

from collections.abc import Callable
from typing import NoReturn, Protocol

from kvrelay.cache.layout import PageMemory
from kvrelay.common.errors import ConfigError
from kvrelay.proto.handoff_pb2 import BackendOffer, Destinations
from kvrelay.transfer.backend import BackendContext
from kvrelay.transfer.base import CommonKVSender, PageWrite
from kvrelay.transfer.control.page_ranges import plan_copies
from kvrelay.transfer.plan import CopyRange
from kvrelay.transfer.receiver import CommonKVReceiver
from kvrelay.transfer.room import KVPoll, Room
from kvrelay.transfer.safety.address_windows import (
    AddressWindow,
    AddressWindows,
    PoolMapper,
    mapper_of,
)


class Library(Protocol):
    """All that differs between such libraries. Each method raises if it fails."""

    def register(self, address: int) -> None:
        """Opens to transfers the pool's `num_bytes` at this address."""

    def unregister(self, address: int) -> None:
        """Once this returns, no device writes there."""

    def endpoint(self) -> bytes:
        """What a sender needs to reach the memory that is registered now."""

    def write(self, endpoint: bytes, copies: list[CopyRange]) -> None:
        """Returns once every byte has landed, or raises within --transfer-timeout.

        Several threads call this, each for another receiver.
        """

    def close(self) -> None: ...


class OneSidedKVSender(CommonKVSender):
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
    def __init__(
        self, room: Room, memory: PageMemory, library: Library, windows: AddressWindows
    ) -> None:
        super().__init__(room, memory)
        self._library = library
        self._windows = windows
        self._window: AddressWindow | None = None
        self._cleared = False

    def expect_writes(self, wanted: Destinations) -> None:
        self._window = self._windows.enter()
        wanted.endpoint, wanted.pool_address = self._library.endpoint(), self._window.address

    def poll(self) -> KVPoll:
        while chunk := self.next_chunk():  # Announced only after its write completed.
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
    def __init__(
        self,
        name: str,
        library: Library,
        context: BackendContext,
        make_mapper: Callable[[PageMemory], PoolMapper | None] | None = mapper_of,
    ) -> None:
        """`make_mapper=None` claims no fence: for writes that can bypass the page tables."""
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
