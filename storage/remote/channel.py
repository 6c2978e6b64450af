"""The messages between a rank and the child process that runs its store's client library."""

import enum
import socket
import struct
from collections.abc import Sequence

from kvrelay.storage.base import Buffer

_HEADER = struct.Struct("<BIQ")  # The code, and the lengths of the text and the body.


class StoreMessageCode(enum.IntEnum):
    """The kind of a message: four requests that match `Store`'s methods, then three answers."""

    CONTAINS = enum.auto()
    READ = enum.auto()
    WRITE = enum.auto()
    DELETE = enum.auto()
    DONE = enum.auto()
    MISSING = enum.auto()
    FAILED = enum.auto()


class StoreChannel:
    """One end of the socket between a rank and its child process.

    A message has a code, a text and a body. The text is a request's keys, joined by spaces, or an
    answer's error. The body is an entry's bytes, or a byte for each key in an answer to CONTAINS.
    """

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        connection.setblocking(True)

    def set_timeout(self, timeout_s: int) -> None:
        # Use the kernel's timeouts. Python's would split the transfer of a page into many calls,
        # each of which waits for the GIL.
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            self._socket.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", timeout_s, 0))

    def send(self, code: StoreMessageCode, text: str = "", parts: Sequence[Buffer] = ()) -> None:
        encoded = text.encode()
        self._socket.sendall(_HEADER.pack(code, len(encoded), sum(map(len, parts))) + encoded)
        for part in parts:
            self._socket.sendall(part)

    def receive(self) -> tuple[StoreMessageCode, str, bytearray]:
        code, text_bytes, body_bytes = _HEADER.unpack(self._receive(_HEADER.size))
        return StoreMessageCode(code), self._receive(text_bytes).decode(), self._receive(body_bytes)

    def _receive(self, num_bytes: int) -> bytearray:
        rest = memoryview(data := bytearray(num_bytes))
        while rest:
            try:
                count = self._socket.recv_into(rest, 0, socket.MSG_WAITALL)
            except BlockingIOError:
                raise TimeoutError("the store did not answer in time") from None
            if not count:
                raise ConnectionResetError("the store's client has ended")
            rest = rest[count:]
        return data
