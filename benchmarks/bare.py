"""The baseline of benchmarks/transfer.py: each transfer backend's library, used directly.

It moves 1 MiB blocks, with none of kvrelay's transfer protocol.
"""

import socket
import time
from typing import Any

from kvrelay.common.config.settings import LOOPBACK
from kvrelay.common.net.addresses import listen
from kvrelay.engine.memory.pool import HostPool
from kvrelay.transfer import BackendContext
from kvrelay.transfer.backends.mooncake import MooncakeLibrary
from kvrelay.transfer.backends.nixl import NixlLibrary
from kvrelay.transfer.backends.tcp_sockets import TlsSocket

BLOCK = 1 << 20
TLS = "tcp+tls"  # The tcp backend as it runs between machines.


class BareEndpoint:
    """One end of a direct transfer, with its library set up as kvrelay's backend sets it up."""

    def __init__(self, backend: str, context: BackendContext) -> None:
        self._backend, self._memory = backend, context.memory
        self._secret = context.secret or ""
        self._bytes = _bytes_of(context.memory)
        self.endpoint: Any = None
        if backend == "shm":
            other = HostPool(self._memory.group, len(self._bytes) // self._memory.group.page_bytes)
            other.tensor.fill_(1)
            self._other = _bytes_of(other)
        elif backend in ("tcp", TLS):
            self._listener = listen(LOOPBACK)
            self.endpoint = self._listener.getsockname()
        else:
            self._library: Any = (MooncakeLibrary if backend == "mooncake" else NixlLibrary)(
                context
            )
            self._library.register(self._memory.address)
            self.endpoint = self._library.endpoint(), self._memory.address

    def connect(self, endpoint: Any) -> None:
        self._peer = endpoint
        if self._backend in ("tcp", TLS):
            self._socket = socket.create_connection(endpoint)
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._start_tls(is_server=False)
        elif self._backend == "nixl":
            self._name = self._library.agent.add_remote_agent(endpoint[0].split(b" ", 2)[2])

    def accept(self) -> None:
        if self._backend in ("tcp", TLS):
            self._socket, _ = self._listener.accept()
            self._start_tls(is_server=True)

    def receive(self, offsets: list[int]) -> None:
        if self._backend in ("tcp", TLS):
            flags = 0 if self._backend == TLS else socket.MSG_WAITALL
            for at in offsets:
                rest = self._bytes[at : at + BLOCK]
                while rest:
                    rest = rest[self._socket.recv_into(rest, len(rest), flags) :]
            self._socket.sendall(b".")

    def send(self, sources: list[int], destinations: list[int]) -> float:
        """Send the blocks, and return the seconds until the sender knows that all have arrived."""
        started_s = time.monotonic()
        if self._backend == "shm":
            for source, at in zip(sources, destinations, strict=True):
                self._other[at : at + BLOCK] = self._bytes[source : source + BLOCK]
        elif self._backend in ("tcp", TLS):
            for at in sources:
                self._socket.sendall(self._bytes[at : at + BLOCK])
            self._socket.recv(1)
        else:
            local = [self._memory.address + at for at in sources]
            self._write(local, [self._peer[1] + at for at in destinations])
        return time.monotonic() - started_s

    def _start_tls(self, *, is_server: bool) -> None:
        """Wrap the socket for TLS. The handshake happens in the first round, which is not timed."""
        if self._backend == TLS:
            self._socket = TlsSocket(self._socket, self._secret, is_server=is_server).socket

    def _write(self, local: list[int], remote: list[int]) -> None:
        if self._backend == "mooncake":
            write = self._library.engine.batch_transfer_sync_write
            if write(self._peer[0].decode(), local, remote, [BLOCK] * len(local)):
                raise OSError("Mooncake's write failed")
            return
        agent = self._library.agent
        lists = [
            agent.get_xfer_descs([(at, BLOCK, 0) for at in side], "DRAM")
            for side in (local, remote)
        ]
        state = agent.transfer(handle := agent.initialize_xfer("WRITE", *lists, self._name))
        while state == "PROC":
            state = agent.check_xfer_state(handle)
        agent.release_xfer_handle(handle)


def _bytes_of(pool: Any) -> memoryview:
    return memoryview(pool.tensor.numpy()).cast("B")
