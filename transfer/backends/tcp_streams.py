"""The connections and reader threads of the `tcp` backend. A frame is a header, then pages.

A *room* is one attempt to transfer a prompt's KV, and each frame names its room. To *fence* a room
is to stop all writes to its pages, so that decode can reuse them. An *extent* is a byte range
within a page.
"""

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

# Magic, room id, index of the first page within the prompt, number of pages, and bytes per page.
# The header is padded to a cache line, because the kernel packs frames end to end, and on some CPUs
# a misaligned copy takes four times as long.
HEADER = struct.Struct("<4sQIII40x")
MAGIC = b"KVR1"
_MAX_CONNECTIONS = 512
_HANDSHAKE_TIMEOUT_S = 5
_TLS_SCHEME = "tls://"


class PageConnection:
    """Prefill's connection to one `PageListener`, made on first use. For one thread at a time."""

    def __init__(self, endpoint: str, timeout_s: float, secret: str | None) -> None:
        """`endpoint` comes from `PageListener.endpoint`."""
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
        """Send these extents of each page as one frame."""
        try:
            connection = self._connection or self._connect()
            size = sum(length for _, length in extents)
            connection.send(HEADER.pack(MAGIC, room, first_page, len(pages), size))
            for buffers in memory.read_batches(pages, extents):
                for piece in _pieces(buffers, extents):
                    connection.send(piece)
        except Exception as error:
            self.close()  # After half a frame the stream is unusable. The next write reconnects.
            if isinstance(error, TimeoutError):
                raise TimeoutError(f"it took no byte for {self._timeout_s:g} s") from None
            raise

    def close(self) -> None:
        if connection := self._connection:
            self._connection = None
            interrupt(connection.socket)
            connection.socket.close()

    def _connect(self) -> PageSocket:
        raw_socket = socket.create_connection(self._address, self._timeout_s)
        raw_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._connection = connection = wrap(
            raw_socket, self._secret, tls=self._tls, is_server=False
        )
        connection.handshake(self._timeout_s)
        return connection


class ReceiveTarget:
    """The destination pages of one room, as a reader thread sees them.

    Each page is written once, in order, and never after `fence`. A page is *claimed* once the
    header of the frame that fills it has arrived.
    """

    def __init__(
        self, first_page: int, memory: PageMemory, pages: list[int], extents: list[Extent]
    ) -> None:
        self.next_page = first_page  # Every prompt page before this index is in the pool.
        self.error: Exception | None = None
        self._memory, self._extents = memory, extents
        self._lock = threading.Lock()  # Held while bytes are written to the pages.
        self._fenced = False
        self._unclaimed = pages
        self._first_unclaimed = first_page

    def claim(self, first_page: int, count: int, size: int) -> list[int] | None:
        """Take the pages that a frame will fill, or None if the room does not expect the frame."""
        with self._lock:
            if first_page != self._first_unclaimed or not 0 < count <= len(self._unclaimed):
                return None
            if size != sum(length for _, length in self._extents):
                return None
            claimed, self._unclaimed = self._unclaimed[:count], self._unclaimed[count:]
            self._first_unclaimed += count
            return claimed

    def land(self, pages: list[int], fill: Callable[[memoryview], None]) -> None:
        """Call `fill` to receive each extent of the claimed pages, and commit them to the pool."""
        for batch, buffers in self._memory.landing_batches(pages):
            for piece in _pieces(buffers, self._extents):
                fill(piece)
            with self._lock:
                if not self._fenced:
                    self._memory.commit(batch, buffers, self._extents)
        self.next_page += len(pages)

    def read(self, connection: PageSocket, buffer: memoryview, discard_buffer: memoryview) -> int:
        """Receive some bytes into `buffer`, or after the fence into `discard_buffer`."""
        if not self._fenced:
            with self._lock:
                if not self._fenced:
                    return connection.receive_some(buffer)
        return connection.receive_some(discard_buffer[: len(buffer)])

    def fence(self) -> None:
        """Stop all writes to the pages. None lands after this returns."""
        self._fenced = True
        with self._lock:  # Waits for a read that is in progress.
            self._unclaimed = []


class PageListener:
    """Decode's server socket. A thread for each sender puts its frames in their rooms' pages."""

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
        self._targets: dict[int, ReceiveTarget] = {}
        self._connections: set[socket.socket] = set()
        # Receives the frames that no room expects.
        self._discard_buffer = memoryview(bytearray(page_bytes))
        threading.Thread(target=self._accept, name="kv-tcp-accept", daemon=True).start()

    def endpoint(self, host: str) -> str:
        """The string that tells a sender where to connect, and whether to use TLS."""
        return (_TLS_SCHEME if self._tls else "") + join_address(host, self.port)

    def open(self, room: int, target: ReceiveTarget) -> None:
        self._targets[room] = target

    def fence(self, room: int) -> None:
        """Forget the room. Once this returns, no byte lands in its pages, even in mid-frame."""
        if target := self._targets.pop(room, None):
            target.fence()

    def close(self) -> None:
        for connection in (self._socket, *self._connections):
            interrupt(connection)
        self._socket.close()

    def _accept(self) -> None:
        while self._socket.fileno() >= 0:
            try:
                raw_socket, _ = self._socket.accept()
            except OSError:
                time.sleep(0.1)  # The listener was closed, or file descriptors ran out.
                continue
            if len(self._connections) >= _MAX_CONNECTIONS:
                raw_socket.close()
                continue
            with contextlib.suppress(OSError):  # The caller may be gone already.
                connection = wrap(raw_socket, self._secret, tls=self._tls, is_server=True)
                self._connections.add(connection.socket)
                threading.Thread(
                    target=self._serve, args=[connection], name="kv-tcp-reader", daemon=True
                ).start()

    def _serve(self, connection: PageSocket) -> None:
        header = memoryview(bytearray(HEADER.size))
        with connection.socket, contextlib.suppress(OSError, RuntimeError):
            connection.handshake(_HANDSHAKE_TIMEOUT_S)
            # Between frames a sender may be silent for any time. TCP keepalive detects a dead
            # sender.
            connection.socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            while connection.receive_header(header):
                magic, room, first_page, count, size = HEADER.unpack(header)
                if magic != MAGIC or not 0 < size <= len(self._discard_buffer):
                    break
                self._receive_frame(connection, room, first_page, count, size)
        self._connections.discard(connection.socket)

    def _receive_frame(
        self, connection: PageSocket, room: int, first_page: int, count: int, size: int
    ) -> None:
        target = self._targets.get(room)
        pages = target.claim(first_page, count, size) if target else None
        if target is None or pages is None:
            for _ in range(count):
                self._fill(connection, None, self._discard_buffer[:size])
            return
        try:
            target.land(pages, partial(self._fill, connection, target))
        except Exception as error:  # A failed copy to a GPU is not an OSError.
            target.error = error
            raise
        finally:
            self._wake()

    def _fill(self, connection: PageSocket, target: ReceiveTarget | None, page: memoryview) -> None:
        """Receive exactly one buffer's bytes, or raise `TimeoutError`."""
        filled, deadline_s = 0, time.monotonic() + self._timeout_s
        while filled < len(page):
            if time.monotonic() > deadline_s:
                raise TimeoutError(f"a page took over {self._timeout_s:g} s")
            if target:
                filled += target.read(connection, page[filled:], self._discard_buffer)
            else:
                filled += connection.receive_some(page[filled:])


def _pieces(pages: list[memoryview], extents: list[Extent]) -> list[memoryview]:
    return [page[at : at + size] for page in pages for at, size in extents]
