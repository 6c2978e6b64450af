"""The sender and receiver base classes, which hold the handoff protocol for every backend.

One handoff goes as follows. Prefill sends `Invite`. Decode reserves pages and names them in
`Destinations`. Prefill writes each run of pages once it is computed, and announces it with a
`Chunk`. Decode verifies each chunk's checksums, and sends `Done` after the last. A backend
subclasses both classes, and adds only the way that the bytes move.

A *room* (room.py) is one attempt at a handoff. Any message may be lost, so both sides retransmit,
and send `Working` as a keepalive. After a failure, prefill sends `Drained` once none of its writes
is running. A *fence* is a way for decode to stop late writes without that message.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NoReturn

from kvrelay.cache.layout import NO_PAGE, PageMemory, pages_for
from kvrelay.proto.handoff_pb2 import (
    Chunk,
    Destinations,
    Done,
    Drained,
    Invite,
    RoomMessage,
    Working,
)
from kvrelay.transfer.control.page_ranges import count_pages, decode_pages, encode_pages
from kvrelay.transfer.room import KVPoll, Room


@dataclass(frozen=True)
class PageWrite:
    """A run of consecutive prompt pages, for a backend to move to the receiver."""

    first_page: int  # Index within the prompt.
    sources: list[int]  # Page ids in the sender's pool.
    destinations: list[int]  # Page ids in the receiver's pool.
    # How to reach the receiver's pool. The receiver's `expect_writes` chose these two values.
    endpoint: bytes
    pool_address: int


class CommonKVSender(ABC):
    """The prefill side of one room. The worker's loop thread calls its public methods.

    The status is Bootstrapping until decode names its destination pages, WaitingForInput until the
    first `send`, and Transferring until decode confirms. The caller must keep the pages that it
    passed to `send` until it calls `clear`.
    """

    def __init__(self, room: Room, memory: PageMemory, num_tokens: int) -> None:
        self.room = room
        self.memory = memory
        self.invited = False
        self._num_tokens = num_tokens
        self._num_pages = pages_for(num_tokens, memory.group.page_size)
        self._requested = Destinations()
        self._next_page = 0  # Index within the prompt of the first page not yet queued.
        self._destinations: list[int] = []  # Decode's page ids, from `_next_page` on.
        self._queued_writes: deque[tuple[PageWrite, Chunk]] = deque()
        self._num_writes_started = 0
        self._writing_since_s = 0.0
        # The writer thread sets `_written` (the finished chunks, by first page) and `_write_error`.
        self._written: dict[int, Chunk] = {}
        self._write_error: Exception | None = None

    @abstractmethod
    def poll(self) -> KVPoll:
        """Call `start_writes`, and return `self.status()`. Must never block."""

    @abstractmethod
    def failure_exception(self) -> NoReturn:
        """After Failed, raise the `KVTransferError` that says why."""

    def invite(self) -> None:
        """Ask decode to reserve its destination pages."""
        if self.room.is_open:
            self.invited = True
            self.room.restart_deadline()
            self.room.send_message(invite=Invite())

    def send(self, pages: list[int], num_computed: int, cached_tokens: int = 0) -> None:
        """Queue the pages of the first `num_computed` tokens that decode still lacks.

        `pages` is the request's page table from its first page. The next `poll` starts the write.
        """
        if not self.room.is_open or not self._destinations:
            return
        # A page that is partly filled may still change, unless it is the prompt's last.
        complete = num_computed >= self._num_tokens
        stop = self._num_pages if complete else num_computed // self.memory.group.page_size
        first, requested = self._next_page, self._requested
        if stop <= first:
            return
        sources, destinations = pages[first:stop], self._destinations[: stop - first]
        if len(sources) < stop - first or NO_PAGE in sources:
            group = self.memory.group.name
            self.room.fail(f"{self.room.peer.id} asked for {group} pages that prefill has not kept")
            return
        write = PageWrite(first, sources, destinations, requested.endpoint, requested.pool_address)
        chunk = Chunk(
            first_page=first,
            pages=encode_pages(sources),
            cached_tokens=cached_tokens,
            checksums=self.room.context.checksums(self.memory, sources, self.room.cut.sources),
        )
        self._queued_writes.append((write, chunk))
        self._next_page = stop
        del self._destinations[: stop - first]
        self.room.advance(KVPoll.Transferring)

    def start_writes(self, move: Callable[[PageWrite], None]) -> None:
        """Run `move` on a writer thread for each queued write, then announce the chunk to decode.

        `move` must return or raise within --transfer-timeout. Unless decode does the final copy
        itself, `move` must return only once the bytes are in decode's pool.
        """
        while self._queued_writes:
            if self._num_writes_started == len(self._written):
                self._writing_since_s = self.room.context.clock()
            self._num_writes_started += 1
            task = partial(self._write, move, *self._queued_writes.popleft())
            self.room.context.in_background(self.room.peer, task)

    def on_message(self, message: RoomMessage) -> None:
        """Handle a message from decode. If it names a chunk that decode awaits, resend that one."""
        if not self.room.on_message(message):
            return
        if message.HasField("destinations"):
            self._accept_destinations(message.destinations)
            self._announce_chunk(message.destinations.first_page)
        elif message.working.HasField("awaited_page"):
            self._announce_chunk(message.working.awaited_page)
        elif message.HasField("done"):
            self.room.advance(KVPoll.Success)

    def status(self) -> KVPoll:
        """Apply the deadlines, retransmit if that is due, and return the status."""
        room = self.room
        if self._write_error:
            room.fail(f"cannot send KV to {room.peer.id}: {self._write_error}")
        elif self._is_stalled():
            room.fail(f"no write to {room.peer.id} ends in time (--transfer-timeout)")
        if room.status is KVPoll.Bootstrapping and self.invited:
            if room.check_deadlines("destinations"):
                room.send_message(invite=Invite())
        elif room.check_deadlines("confirmation" if self.invited else None):
            room.send_message(working=Working())
        return room.status

    def abort(self, cause: str, *, cancelled: bool = False) -> None:
        """Fail the room and tell decode. `cancelled` marks a choice rather than a fault."""
        self.room.fail(cause, cancelled=cancelled)

    def clear(self) -> None:
        """Forget the room, aborting it if it is open. The source pages may then be reused.

        A write that has begun may go on reading the source pages, but its chunk is never announced.
        """
        self._queued_writes.clear()
        self.room.clear()
        if self.invited and self.room.status is KVPoll.Failed:
            self.room.context.in_background(self.room.peer, self._report_drained)

    def _is_stalled(self) -> bool:
        """Whether this room has unfinished writes, and no write to its peer has ended in time.

        All rooms of a peer share one writer thread, so a room's write may be queued for a long
        time. The room is not stalled as long as the other rooms' writes keep finishing.
        """
        context = self.room.context
        if self._num_writes_started == len(self._written):
            return False
        ended_s = context.finished_writes.last_write_end_s.get(self.room.peer.incarnation, 0)
        waited_s = context.clock() - max(self._writing_since_s, ended_s)
        # The extra second lets the backend's own timeout fire first, since its error says more.
        return waited_s > context.settings.transfer_timeout_s + 1

    def _accept_destinations(self, requested: Destinations) -> None:
        if self.room.status is not KVPoll.Bootstrapping:
            return
        if requested.first_page + count_pages(requested.pages) != self._num_pages:
            self.room.fail(f"{self.room.peer.id} expects a prompt of another length")
            return
        self._requested, self._next_page = requested, requested.first_page
        self._destinations = decode_pages(requested.pages)
        self.room.advance(KVPoll.WaitingForInput)

    def _write(self, move: Callable[[PageWrite], None], write: PageWrite, chunk: Chunk) -> None:
        """On the writer thread: move one run of pages, and announce it if that succeeded."""
        if self._write_error or not self.room.is_open:
            return
        try:
            faults = self.room.context.control.faults
            fault = faults.fire("write", [self.room.request_id])
            if fault and fault.action == "fail":
                raise OSError("an injected fault")
            if fault and fault.action == "delay":
                faults.sleep(fault.delay_s)
            if not fault or fault.action != "drop":
                move(write)
        except Exception as error:  # Each library has exceptions of its own.
            self._write_error = error
        else:
            self._written[write.first_page] = chunk
            self._announce_chunk(write.first_page)
        context = self.room.context
        context.finished_writes.note_write_ended(self.room.peer.incarnation, context.clock())

    def _announce_chunk(self, first_page: int) -> None:
        if first_page in self._written and self.room.is_open:
            self.room.send_message(chunk=self._written[first_page])

    def _report_drained(self) -> None:
        """Tell decode that no write of this failed room is running or will start.

        This is queued on the writer thread, so it runs after all of the room's writes.
        """
        write_failed = self._write_error is not None
        self.room.context.finished_writes.note_drained(self.room.id, write_failed)
        self.room.send_message(drained=Drained(write_failed=write_failed))


class CommonKVReceiver(ABC):
    """The decode side of one room. The worker's loop thread calls its public methods.

    The status is Bootstrapping until prefill's invitation, WaitingForInput until
    `send_destinations`, and then Transferring. Success means that every page has landed and matches
    its checksums.
    """

    def __init__(self, room: Room, memory: PageMemory) -> None:
        self.room = room
        self.memory = memory
        # Destination page ids of the prompt's pages from `first_page` on.
        self.pages: list[int] = []
        self.first_page = 0
        self.started = False  # Whether prefill has announced any chunk.
        self.drained = False  # Whether prefill has sent `Drained`, with no failed write.
        # Whether prefill has reported a failed write, which may yet land.
        self.write_failed = False
        self.cached_tokens = 0  # Prompt tokens that prefill found in its cache.
        self._requested = Destinations()
        self._num_verified = 0
        # Announced chunks that are not yet verified, by first page, with their times of arrival.
        self._chunks: dict[int, tuple[Chunk, float]] = {}

    @abstractmethod
    def poll(self) -> KVPoll:
        """Call `landed` for each `next_chunk` that is in the pool, and return `self.status()`."""

    @abstractmethod
    def failure_exception(self) -> NoReturn:
        """After Failed, raise the `KVTransferError` that says why."""

    def expect_writes(self, requested: Destinations) -> None:  # noqa: B027
        """Hook for a backend: prepare `self.pages`, and put in `requested` how to reach them."""

    def may_be_written(self) -> bool:
        """After `clear`: whether a late write could still land in `self.pages`.

        The default suits a backend whose receiver does the final copy itself.
        """
        return False

    def start_fence(self) -> bool:
        """Arrange for `may_be_written` to turn False without the sender's help.

        Returns False if the backend has no such fence.
        """
        return False

    def send_destinations(self, first_page: int, pages: list[int]) -> None:
        """Ask prefill to write the prompt's pages, from index `first_page` on, into `pages`.

        The caller must keep `pages` until after `clear`, and then while `may_be_written` is True.
        """
        if self.room.status is not KVPoll.WaitingForInput:
            return
        self.first_page, self.pages = first_page, pages
        self._requested = Destinations(first_page=first_page, pages=encode_pages(pages))
        self.room.advance(KVPoll.Transferring)
        self.expect_writes(self._requested)
        if self.room.is_open:
            self.room.send_message(destinations=self._requested)
            self._finish_if_complete()

    def on_message(self, message: RoomMessage) -> None:
        """Handle a message from prefill. `Drained` counts even after the room has ended."""
        if message.HasField("drained"):
            self.write_failed = message.drained.write_failed
            self.drained = not self.write_failed
        if not self.room.on_message(message):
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
        """The chunk that must land next, or None until prefill has announced it."""
        announced = self._chunks.get(self._next_page)
        return announced[0] if announced and self.room.is_open else None

    def span_of(self, chunk: Chunk) -> slice:
        """The slice of `self.pages` that the chunk fills."""
        start = chunk.first_page - self.first_page
        return slice(start, start + count_pages(chunk.pages))

    def pages_of(self, chunk: Chunk) -> list[int]:
        """The ids of the pages in this pool that the chunk fills."""
        return self.pages[self.span_of(chunk)]

    def landed(self, chunk: Chunk) -> None:
        """Verify the checksums of a chunk that is now in the pool. A mismatch fails the room."""
        room, pages, extents = self.room, self.pages_of(chunk), self.room.cut.destinations
        if fault := room.context.control.faults.fire("land", [room.request_id]):
            if fault.action == "fail":
                room.fail("an injected fault")
                return
            # Any other injected fault flips one bit, which the checksums must catch.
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
        """Apply the deadlines, retransmit if that is due, and return the status."""
        room, limit_s = self.room, self.room.context.settings.transfer_timeout_s
        if room.status is KVPoll.Bootstrapping:
            # Send nothing here: prefill may not have opened the room yet.
            room.check_deadlines("invitation")
        elif room.status is KVPoll.WaitingForInput:
            if room.check_deadlines("sign of life"):
                room.send_message(working=Working())
        elif (
            self.next_chunk() and room.context.clock() - self._chunks[self._next_page][1] > limit_s
        ):
            room.fail(f"KV from {room.peer.id} did not land in {limit_s:g} s (--transfer-timeout)")
        elif room.check_deadlines("KV"):
            if self.started:
                room.send_message(working=Working(awaited_page=self._next_page))
            else:
                room.send_message(destinations=self._requested)
        return room.status

    def abort(self, cause: str, *, cancelled: bool = False) -> None:
        """Fail the room and tell prefill. `cancelled` marks a choice rather than a fault."""
        self.room.fail(cause, cancelled=cancelled)

    def clear(self) -> None:
        """Forget the room, aborting it if it is open."""
        self._chunks.clear()
        self.room.clear()

    @property
    def _next_page(self) -> int:
        return self.first_page + self._num_verified

    def _finish_if_complete(self) -> None:
        if self._num_verified == len(self.pages):
            self.room.advance(KVPoll.Success)
            self.room.send_message(done=Done())
