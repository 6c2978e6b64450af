"""The prefill side of a room."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NoReturn

from kvrelay.cache.layout import NO_PAGE, PageMemory, pages_for
from kvrelay.proto.handoff_pb2 import Chunk, Destinations, Drained, Invite, RoomMessage, Working
from kvrelay.transfer.control.page_ranges import count_pages, decode_pages, encode_pages
from kvrelay.transfer.room import KVPoll, Room


@dataclass(frozen=True)
class PageWrite:
    """A run of the prompt's pages, for a backend to move."""

    first_page: int  # Counted within the prompt.
    sources: list[int]  # Pages of this pool.
    destinations: list[int]  # Pages of the receiver's.
    endpoint: bytes  # These two are the receiver's, from `expect_writes`.
    pool_address: int


class CommonKVSender(ABC):
    """Bootstrapping until decode names its pages, then WaitingForInput until the first `send`.

    Keep the pages that were sent until `clear`.
    """

    def __init__(self, room: Room, memory: PageMemory, num_tokens: int) -> None:
        self.room = room
        self.memory = memory
        self.invited = False
        self._num_tokens = num_tokens
        self._num_pages = pages_for(num_tokens, memory.group.page_size)
        self._wanted = Destinations()
        self._next_page = 0
        self._destinations: list[int] = []  # Of the pages from `_next_page` on.
        self._unstarted: deque[tuple[PageWrite, Chunk]] = deque()
        self._num_started = 0
        self._writing_since_s = 0.0
        # The background thread sets these two.
        self._written: dict[int, Chunk] = {}
        self._write_error: Exception | None = None

    @abstractmethod
    def poll(self) -> KVPoll:
        """Calls `start_writes`, and returns `self.status()`. Never blocks."""

    @abstractmethod
    def failure_exception(self) -> NoReturn:
        """After Failed, raises the `KVTransferError` that says why."""

    def invite(self) -> None:
        """Asks decode to reserve its pages."""
        if self.room.is_open:
            self.invited = True
            self.room.restart_deadline()
            self.room.tell(invite=Invite())

    def send(self, pages: list[int], num_computed: int, cached_tokens: int = 0) -> None:
        """Sends what decode still lacks of `num_computed` tokens, whose KV lies in `pages`."""
        if not self.room.is_open or not self._destinations:
            return
        # A page that is partly filled may still change, unless it is the prompt's last.
        complete = num_computed >= self._num_tokens
        stop = self._num_pages if complete else num_computed // self.memory.group.page_size
        first, wanted = self._next_page, self._wanted
        if stop <= first:
            return
        sources, destinations = pages[first:stop], self._destinations[: stop - first]
        if len(sources) < stop - first or NO_PAGE in sources:
            group = self.memory.group.name
            self.room.fail(f"{self.room.peer.id} asked for {group} pages that prefill has not kept")
            return
        write = PageWrite(first, sources, destinations, wanted.endpoint, wanted.pool_address)
        chunk = Chunk(
            first_page=first,
            pages=encode_pages(sources),
            cached_tokens=cached_tokens,
            checksums=self.room.context.checksums(self.memory, sources, self.room.cut.sources),
        )
        self._unstarted.append((write, chunk))
        self._next_page = stop
        del self._destinations[: stop - first]
        self.room.advance(KVPoll.Transferring)

    def start_writes(self, move: Callable[[PageWrite], None]) -> None:
        """Runs `move` in the background for each new write, and then tells decode.

        `move` must return or raise within --transfer-timeout. If decode does not copy the bytes
        itself, it must return only once they have landed.
        """
        while self._unstarted:
            if self._num_started == len(self._written):
                self._writing_since_s = self.room.context.clock()
            self._num_started += 1
            task = partial(self._write, move, *self._unstarted.popleft())
            self.room.context.in_background(self.room.peer, task)

    def on_message(self, message: RoomMessage) -> None:
        if not self.room.hear(message):
            return
        if message.HasField("destinations"):
            self._accept(message.destinations)
            self._announce(message.destinations.first_page)
        elif message.working.HasField("awaited_page"):
            self._announce(message.working.awaited_page)
        elif message.HasField("done"):
            self.room.advance(KVPoll.Success)

    def status(self) -> KVPoll:
        """The room's status, after applying its deadlines."""
        room = self.room
        if self._write_error:
            room.fail(f"cannot send KV to {room.peer.id}: {self._write_error}")
        elif self._is_stalled():
            room.fail(f"no write to {room.peer.id} ends in time (--transfer-timeout)")
        if room.status is KVPoll.Bootstrapping and self.invited:
            if room.keep_time("destinations"):
                room.tell(invite=Invite())
        elif room.keep_time("confirmation" if self.invited else None):
            room.tell(working=Working())
        return room.status

    def abort(self, cause: str, *, cancelled: bool = False) -> None:
        self.room.fail(cause, cancelled=cancelled)

    def clear(self) -> None:
        """Forgets the room, aborting it if it is open. The source pages may then be reused.

        A write that has begun may go on to read them, but is never announced.
        """
        self._unstarted.clear()
        self.room.clear()
        if self.invited and self.room.status is KVPoll.Failed:
            self.room.context.in_background(self.room.peer, self._report_drained)

    def _is_stalled(self) -> bool:
        """Waiting behind other rooms' writes is fine, so long as those end."""
        context = self.room.context
        if self._num_started == len(self._written):
            return False
        ended_s = context.writes.last_ended_s.get(self.room.peer.incarnation, 0)
        waited_s = context.clock() - max(self._writing_since_s, ended_s)
        return waited_s > context.settings.transfer_timeout_s + 1  # The library's error says more.

    def _accept(self, wanted: Destinations) -> None:
        if self.room.status is not KVPoll.Bootstrapping:
            return
        if wanted.first_page + count_pages(wanted.pages) != self._num_pages:
            self.room.fail(f"{self.room.peer.id} expects a prompt of another length")
            return
        self._wanted, self._next_page = wanted, wanted.first_page
        self._destinations = decode_pages(wanted.pages)
        self.room.advance(KVPoll.WaitingForInput)

    def _write(self, move: Callable[[PageWrite], None], write: PageWrite, chunk: Chunk) -> None:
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
            self._announce(write.first_page)
        context = self.room.context
        context.writes.note_write_ended(self.room.peer.incarnation, context.clock())

    def _announce(self, first_page: int) -> None:
        if first_page in self._written and self.room.is_open:
            self.room.tell(chunk=self._written[first_page])

    def _report_drained(self) -> None:
        """Runs after the room's writes."""
        write_failed = self._write_error is not None
        self.room.context.writes.note_drained(self.room.id, write_failed)
        self.room.tell(drained=Drained(write_failed=write_failed))
