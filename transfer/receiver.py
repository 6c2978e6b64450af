"""The decode side of a room."""

from abc import ABC, abstractmethod
from typing import NoReturn

from kvrelay.cache.layout import PageMemory
from kvrelay.proto.handoff_pb2 import Chunk, Destinations, Done, RoomMessage, Working
from kvrelay.transfer.control.page_ranges import count_pages, encode_pages
from kvrelay.transfer.room import KVPoll, Room


class CommonKVReceiver(ABC):
    """Bootstrapping until prefill invites it, then WaitingForInput until `send_destinations`.

    Success means that every page has landed and matches its checksums.
    """

    def __init__(self, room: Room, memory: PageMemory) -> None:
        self.room = room
        self.memory = memory
        self.pages: list[int] = []  # Where the prompt's pages from `first_page` on land.
        self.first_page = 0
        self.started = False  # Whether prefill has sent anything.
        self.drained = False  # Whether prefill has said that its writes have all completed.
        self.write_failed = False  # Or that it will never be able to.
        self.cached_tokens = 0  # What prefill found in its cache.
        self._wanted = Destinations()
        self._num_verified = 0
        self._chunks: dict[int, tuple[Chunk, float]] = {}  # Unverified, with when they came.

    @abstractmethod
    def poll(self) -> KVPoll:
        """Calls `landed` for each `next_chunk` that has, and returns `self.status()`."""

    @abstractmethod
    def failure_exception(self) -> NoReturn:
        """After Failed, raises the `KVTransferError` that says why."""

    def expect_writes(self, wanted: Destinations) -> None:  # noqa: B027
        """For a backend to get `pages` ready, and to fill in how the sender reaches them."""

    def may_be_written(self) -> bool:
        """After `clear`: whether a write could still land. Not if the receiver does the copy."""
        return False

    def start_fence(self) -> bool:
        """Sees to it that `may_be_written` turns False without the sender's help, if it can."""
        return False

    def send_destinations(self, first_page: int, pages: list[int]) -> None:
        """Asks for the prompt's pages from `first_page` on.

        Keep `pages` until after `clear`, and then for as long as they `may_be_written`.
        """
        if self.room.status is not KVPoll.WaitingForInput:
            return
        self.first_page, self.pages = first_page, pages
        self._wanted = Destinations(first_page=first_page, pages=encode_pages(pages))
        self.room.advance(KVPoll.Transferring)
        self.expect_writes(self._wanted)
        if self.room.is_open:
            self.room.tell(destinations=self._wanted)
            self._finish_if_complete()

    def on_message(self, message: RoomMessage) -> None:
        if message.HasField("drained"):
            self.write_failed = message.drained.write_failed
            self.drained = not self.write_failed
        if not self.room.hear(message):
            return
        if message.HasField("invite"):
            self.room.advance(KVPoll.WaitingForInput)
        elif message.HasField("chunk") and self.room.status is KVPoll.Transferring:
            chunk, span = message.chunk, self.span_of(message.chunk)
            if not 0 <= span.start < span.stop <= len(self.pages):
                self.room.fail(f"{self.room.peer.id} announced pages that were not asked for")
            elif span.start >= self._num_verified:
                self.started = True
                self._chunks.setdefault(chunk.first_page, (chunk, self.room.context.clock()))

    def next_chunk(self) -> Chunk | None:
        """The chunk that must land next, once it is announced."""
        announced = self._chunks.get(self._next_page)
        return announced[0] if announced and self.room.is_open else None

    def span_of(self, chunk: Chunk) -> slice:
        """Its place in `pages`."""
        start = chunk.first_page - self.first_page
        return slice(start, start + count_pages(chunk.pages))

    def pages_of(self, chunk: Chunk) -> list[int]:
        return self.pages[self.span_of(chunk)]

    def landed(self, chunk: Chunk) -> None:
        """Checks the bytes that are now in the chunk's pages."""
        room, pages, extents = self.room, self.pages_of(chunk), self.room.cut.destinations
        if fault := room.context.control.faults.fire("land", [room.request_id]):
            if fault.action == "fail":
                room.fail("an injected fault")
                return
            [page] = self.memory.export(pages[:1])
            page[extents[0][0] + 1] ^= 0x40
            self.memory.commit(pages[:1], [page], extents)
        if room.context.checksums(self.memory, pages, extents) != chunk.checksums:
            room.context.mismatches.chunks += 1
            room.fail(f"the KV from {room.peer.id} does not match its checksums")
            return
        del self._chunks[chunk.first_page]
        self._num_verified += len(pages)
        self.cached_tokens = chunk.cached_tokens
        self._finish_if_complete()

    def status(self) -> KVPoll:
        """The room's status, after applying its deadlines."""
        room, limit_s = self.room, self.room.context.settings.transfer_timeout_s
        if room.status is KVPoll.Bootstrapping:
            room.keep_time("invitation")  # Says nothing: prefill may not have the room yet.
        elif room.status is KVPoll.WaitingForInput:
            if room.keep_time("sign of life"):
                room.tell(working=Working())
        elif (
            self.next_chunk() and room.context.clock() - self._chunks[self._next_page][1] > limit_s
        ):
            room.fail(f"KV from {room.peer.id} did not land in {limit_s:g} s (--transfer-timeout)")
        elif room.keep_time("KV"):
            if self.started:
                room.tell(working=Working(awaited_page=self._next_page))
            else:
                room.tell(destinations=self._wanted)
        return room.status

    def abort(self, cause: str, *, cancelled: bool = False) -> None:
        self.room.fail(cause, cancelled=cancelled)

    def clear(self) -> None:
        """Forgets the room, aborting it if it is open."""
        self._chunks.clear()
        self.room.clear()

    @property
    def _next_page(self) -> int:
        return self.first_page + self._num_verified

    def _finish_if_complete(self) -> None:
        if self._num_verified == len(self.pages):
            self.room.advance(KVPoll.Success)
            self.room.tell(done=Done())
