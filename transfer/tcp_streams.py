"""The sockets and threads of the `tcp` backend. A frame is a header, then pages."""

import contextlib
import socket
import struct
import threading
import time
from collections.abc import Callable
from functools import partial

from kvrelay.cache.layout import Extent, PageMemory
from kvrelay.common.network import listen, split_address
from kvrelay.common.secret import authenticate

# Magic, room, first page within the prompt, number of pages, bytes of each. Padded to a cache line:
# the kernel packs frames end to end, and on some CPUs a misaligned copy takes four times as long.
HEADER = struct.Struct("<4sQIII40x")
MAGIC = b"KVR1"
_MAX_CONNECTIONS = 512
_HANDSHAKE_TIMEOUT_S = 5
_READ_SLICE_S = 0.01  # The longest that a stalled sender can hold up a fence.


class PageConnection:
    """To one receiver, for one thread at a time."""

    def __init__(self, address: str, timeout_s: float, secret: str | None) -> None:
        self._secret = secret
        self._address = split_address(address)
        self._timeout_s = timeout_s
        self._socket: socket.socket | None = None

    def write(
        self,
        room: int,
        first_page: int,
        memory: PageMemory,
        pages: list[int],
        extents: list[Extent],
    ) -> None:
        try:
            if self._socket is None:
                self._socket = socket.create_connection(self._address, self._timeout_s)
                authenticate(self._socket, self._secret, is_server=False)
                _block_for(self._socket, socket.SO_SNDTIMEO, self._timeout_s)
                self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            size = sum(length for _, length in extents)
            self._socket.sendall(HEADER.pack(MAGIC, room, first_page, len(pages), size))
            for buffers in memory.read_batches(pages, extents):
                for piece in _pieces(buffers, extents):
                    self._socket.sendall(piece)
        except Exception as error:
            self.close()  # Half a frame spoils this connection, but not the next.
            if isinstance(error, BlockingIOError):
                raise TimeoutError(f"it took no byte for {self._timeout_s:g} s") from None
            raise

    def close(self) -> None:
        if connection := self._socket:
            self._socket = None
            _interrupt(connection)
            connection.close()


class Landing:
    """A room's pages. Each is written once, in order, and never after the fence."""

    def __init__(
        self, first_page: int, memory: PageMemory, pages: list[int], extents: list[Extent]
    ) -> None:
        self.next_page = first_page  # The frames before it have landed whole.
        self.error: Exception | None = None
        self._memory, self._extents = memory, extents
        self._lock = threading.Lock()  # Held while bytes land.
        self._fenced = False
        self._unclaimed = pages
        self._first_unclaimed = first_page

    def claim(self, first_page: int, count: int, size: int) -> list[int] | None:
        """The pages that a frame fills, or None if the room does not expect that frame."""
        with self._lock:
            if first_page != self._first_unclaimed or not 0 < count <= len(self._unclaimed):
                return None
            if size != sum(length for _, length in self._extents):
                return None
            claimed, self._unclaimed = self._unclaimed[:count], self._unclaimed[count:]
            self._first_unclaimed += count
            return claimed

    def land(self, pages: list[int], fill: Callable[[memoryview], None]) -> None:
        """Has `fill` receive each piece of the claimed pages, and puts the pieces in the pool."""
        for batch, buffers in self._memory.landing_batches(pages):
            for piece in _pieces(buffers, self._extents):
                fill(piece)
            with self._lock:
                if not self._fenced:
                    self._memory.commit(batch, buffers, self._extents)
        self.next_page += len(pages)

    def read(self, connection: socket.socket, buffer: memoryview, waste: memoryview) -> int:
        if not self._fenced:
            with self._lock:
                if not self._fenced:
                    return connection.recv_into(buffer, 0, socket.MSG_WAITALL)
        return connection.recv_into(waste, len(buffer), socket.MSG_WAITALL)

    def fence(self) -> None:
        self._fenced = True
        with self._lock:  # Waits for a read that began before.
            self._unclaimed = []


class PageListener:
    """Accepts senders, and lands their frames in the rooms that expect them."""

    def __init__(
        self,
        host: str,
        page_bytes: int,
        timeout_s: float,
        wake: Callable[[], None],
        secret: str | None = None,
    ) -> None:
        self._secret = secret
        self._socket = listen(host)
        self.port: int = self._socket.getsockname()[1]
        self._timeout_s = timeout_s
        self._wake = wake
        self._landings: dict[int, Landing] = {}
        self._connections: set[socket.socket] = set()
        self._bin = memoryview(bytearray(page_bytes))  # For pages that nobody wants.
        threading.Thread(target=self._accept, name="kv-tcp-accept", daemon=True).start()

    def open(self, room: int, landing: Landing) -> None:
        self._landings[room] = landing

    def fence(self, room: int) -> None:
        """Once this returns, no byte lands in the room's buffers, whatever is on its way."""
        if landing := self._landings.pop(room, None):
            landing.fence()

    def close(self) -> None:
        for connection in (self._socket, *self._connections):
            _interrupt(connection)
        self._socket.close()

    def _accept(self) -> None:
        while self._socket.fileno() >= 0:
            try:
                connection, _ = self._socket.accept()
            except OSError:
                time.sleep(0.1)  # Closed, or out of file descriptors.
                continue
            if len(self._connections) >= _MAX_CONNECTIONS:
                connection.close()
                continue
            self._connections.add(connection)
            threading.Thread(
                target=self._serve, args=[connection], name="kv-tcp-reader", daemon=True
            ).start()

    def _serve(self, connection: socket.socket) -> None:
        header = memoryview(bytearray(HEADER.size))
        with connection, contextlib.suppress(OSError, RuntimeError):
            connection.settimeout(_HANDSHAKE_TIMEOUT_S)
            authenticate(connection, self._secret, is_server=True)
            # Between frames a sender may be silent for good; keepalive finds one that is gone.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            while True:
                _block_for(connection, socket.SO_RCVTIMEO, 0)
                if connection.recv_into(header, HEADER.size, socket.MSG_WAITALL) < HEADER.size:
                    break
                magic, room, first_page, count, size = HEADER.unpack(header)
                if magic != MAGIC or not 0 < size <= len(self._bin):
                    break
                _block_for(connection, socket.SO_RCVTIMEO, _READ_SLICE_S)
                self._land(connection, room, first_page, count, size)
        self._connections.discard(connection)

    def _land(
        self, connection: socket.socket, room: int, first_page: int, count: int, size: int
    ) -> None:
        landing = self._landings.get(room)
        pages = landing.claim(first_page, count, size) if landing else None
        if landing is None or pages is None:
            for _ in range(count):
                self._fill(connection, None, self._bin[:size])
            return
        try:
            landing.land(pages, partial(self._fill, connection, landing))
        except Exception as error:  # A GPU's copy raises no OSError.
            landing.error = error
            raise
        finally:
            self._wake()

    def _fill(self, connection: socket.socket, landing: Landing | None, page: memoryview) -> None:
        filled, deadline_s = 0, time.monotonic() + self._timeout_s
        while filled < len(page):
            if time.monotonic() > deadline_s:
                raise TimeoutError(f"a page took over {self._timeout_s:g} s")
            with contextlib.suppress(BlockingIOError):
                if landing:
                    count = landing.read(connection, page[filled:], self._bin)
                else:
                    count = connection.recv_into(page[filled:], 0, socket.MSG_WAITALL)
                if not count:
                    raise ConnectionError("the sender closed the connection")
                filled += count


def _pieces(pages: list[memoryview], extents: list[Extent]) -> list[memoryview]:
    return [page[at : at + size] for page in pages for at, size in extents]


def _block_for(connection: socket.socket, option: int, timeout_s: float) -> None:
    """The kernel's own timeout; 0 for none. Python's polls before each call, at half the speed."""
    connection.settimeout(None)
    timeval = struct.pack("ll", int(timeout_s), int(timeout_s % 1 * 1e6))
    connection.setsockopt(socket.SOL_SOCKET, option, timeval)


def _interrupt(connection: socket.socket) -> None:
    """Wakes a thread that is blocked on the socket."""
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
