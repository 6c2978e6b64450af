"""The connections and threads of the `tcp` backend. A frame is a header, then pages."""

import contextlib
import socket
import struct
import threading
import time
from collections.abc import Callable
from functools import partial

from kvrelay.cache.layout import Extent, PageMemory
from kvrelay.common.net.addresses import join_address, listen, split_address
from kvrelay.transfer.backends.tcp_sockets import PageSocket, interrupt, wrap

# Magic, room, first page within the prompt, number of pages, bytes of each. Padded to a cache line:
# the kernel packs frames end to end, and on some CPUs a misaligned copy takes four times as long.
HEADER = struct.Struct("<4sQIII40x")
MAGIC = b"KVR1"
_MAX_CONNECTIONS = 512
_HANDSHAKE_TIMEOUT_S = 5
_TLS_SCHEME = "tls://"


class PageConnection:
    """To one receiver, for one thread at a time."""

    def __init__(self, endpoint: str, timeout_s: float, secret: str | None) -> None:
        """`endpoint` is a `PageListener`'s."""
        self._secret = secret
        self._tls = endpoint.startswith(_TLS_SCHEME)
        self._address = split_address(endpoint.removeprefix(_TLS_SCHEME))
        self._timeout_s = timeout_s
        self._connection: PageSocket | None = None

    def write(
        self,
        room: int,
        first_page: int,
        memory: PageMemory,
        pages: list[int],
        extents: list[Extent],
    ) -> None:
        try:
            connection = self._connection or self._connect()
            size = sum(length for _, length in extents)
            connection.send(HEADER.pack(MAGIC, room, first_page, len(pages), size))
            for buffers in memory.read_batches(pages, extents):
                for piece in _pieces(buffers, extents):
                    connection.send(piece)
        except Exception as error:
            self.close()  # Half a frame spoils this connection, but not the next.
            if isinstance(error, TimeoutError):
                raise TimeoutError(f"it took no byte for {self._timeout_s:g} s") from None
            raise

    def close(self) -> None:
        if connection := self._connection:
            self._connection = None
            interrupt(connection.socket)
            connection.socket.close()

    def _connect(self) -> PageSocket:
        bare = socket.create_connection(self._address, self._timeout_s)
        bare.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._connection = connection = wrap(bare, self._secret, tls=self._tls, is_server=False)
        connection.shake_hands(self._timeout_s)
        return connection


class ReceiveTarget:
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

    def read(self, connection: PageSocket, buffer: memoryview, waste: memoryview) -> int:
        if not self._fenced:
            with self._lock:
                if not self._fenced:
                    return connection.receive_some(buffer)
        return connection.receive_some(waste[: len(buffer)])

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
        *,
        tls: bool = False,
    ) -> None:
        self._secret, self._tls = secret, tls
        self._socket = listen(host)
        self.port: int = self._socket.getsockname()[1]
        self._timeout_s = timeout_s
        self._wake = wake
        self._landings: dict[int, ReceiveTarget] = {}
        self._connections: set[socket.socket] = set()
        self._bin = memoryview(bytearray(page_bytes))  # For pages that nobody wants.
        threading.Thread(target=self._accept, name="kv-tcp-accept", daemon=True).start()

    def endpoint(self, host: str) -> str:
        """Tells senders where to connect, and whether with TLS."""
        return (_TLS_SCHEME if self._tls else "") + join_address(host, self.port)

    def open(self, room: int, landing: ReceiveTarget) -> None:
        self._landings[room] = landing

    def fence(self, room: int) -> None:
        """Once this returns, no byte lands in the room's buffers, whatever is on its way."""
        if landing := self._landings.pop(room, None):
            landing.fence()

    def close(self) -> None:
        for connection in (self._socket, *self._connections):
            interrupt(connection)
        self._socket.close()

    def _accept(self) -> None:
        while self._socket.fileno() >= 0:
            try:
                bare, _ = self._socket.accept()
            except OSError:
                time.sleep(0.1)  # Closed, or out of file descriptors.
                continue
            if len(self._connections) >= _MAX_CONNECTIONS:
                bare.close()
                continue
            with contextlib.suppress(OSError):  # The caller may be gone already.
                connection = wrap(bare, self._secret, tls=self._tls, is_server=True)
                self._connections.add(connection.socket)
                threading.Thread(
                    target=self._serve, args=[connection], name="kv-tcp-reader", daemon=True
                ).start()

    def _serve(self, connection: PageSocket) -> None:
        header = memoryview(bytearray(HEADER.size))
        with connection.socket, contextlib.suppress(OSError, RuntimeError):
            connection.shake_hands(_HANDSHAKE_TIMEOUT_S)
            # Between frames a sender may be silent for good; keepalive finds one that is gone.
            connection.socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            while connection.receive_header(header):
                magic, room, first_page, count, size = HEADER.unpack(header)
                if magic != MAGIC or not 0 < size <= len(self._bin):
                    break
                self._land(connection, room, first_page, count, size)
        self._connections.discard(connection.socket)

    def _land(
        self, connection: PageSocket, room: int, first_page: int, count: int, size: int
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

    def _fill(
        self, connection: PageSocket, landing: ReceiveTarget | None, page: memoryview
    ) -> None:
        filled, deadline_s = 0, time.monotonic() + self._timeout_s
        while filled < len(page):
            if time.monotonic() > deadline_s:
                raise TimeoutError(f"a page took over {self._timeout_s:g} s")
            if landing:
                filled += landing.read(connection, page[filled:], self._bin)
            else:
                filled += connection.receive_some(page[filled:])


def _pieces(pages: list[memoryview], extents: list[Extent]) -> list[memoryview]:
    return [page[at : at + size] for page in pages for at, size in extents]
