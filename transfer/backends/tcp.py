"""The `tcp` backend: one connection for each pair of pools, over TLS beyond loopback.

A thread of the receiver does the final copy into the pool, under a lock that `clear` also takes. So
no write lands after `clear`, and the pages of a failed transfer can be reused at once.
"""

from typing import NoReturn

from kvrelay.cache.layout import PageMemory
from kvrelay.common.errors import ConfigError
from kvrelay.common.net.addresses import is_loopback
from kvrelay.proto.handoff_pb2 import BackendOffer, Destinations
from kvrelay.transfer.backend import BackendContext
from kvrelay.transfer.backends.tcp_streams import PageConnection, PageListener, ReceiveTarget
from kvrelay.transfer.base import CommonKVReceiver, CommonKVSender, PageWrite
from kvrelay.transfer.control.peer_connections import PeerConnections
from kvrelay.transfer.room import KVPoll, Room


class TcpKVSender(CommonKVSender):
    """A sender that writes each run of pages as one frame on the peer's connection."""

    def __init__(
        self,
        room: Room,
        memory: PageMemory,
        num_tokens: int,
        connections: PeerConnections[PageConnection],
    ) -> None:
        super().__init__(room, memory, num_tokens)
        self._connections = connections

    def poll(self) -> KVPoll:
        self.start_writes(self._move)
        return self.status()

    def failure_exception(self) -> NoReturn:
        self.room.raise_cause()

    def _move(self, write: PageWrite) -> None:
        connection = self._connections.get(write.endpoint.decode())
        connection.write(
            self.room.id, write.first_page, self.memory, write.sources, self.room.cut.sources
        )


class TcpKVReceiver(CommonKVReceiver):
    """A receiver that verifies each announced chunk once the listener has put it in the pool."""

    def __init__(self, room: Room, memory: PageMemory, listener: PageListener, host: str) -> None:
        super().__init__(room, memory)
        self._listener = listener
        self._host = host
        self._target = ReceiveTarget(0, memory, [], [])

    def expect_writes(self, requested: Destinations) -> None:
        self._target = ReceiveTarget(
            self.first_page, self.memory, self.pages, self.room.cut.destinations
        )
        self._listener.open(self.room.id, self._target)
        requested.endpoint = self._listener.endpoint(self._host).encode()

    def poll(self) -> KVPoll:
        while (chunk := self.next_chunk()) and chunk.first_page < self._target.next_page:
            self.landed(chunk)
        if self._target.error:
            self.abort(f"the KV from {self.room.peer.id} was cut short: {self._target.error}")
        return self.status()

    def failure_exception(self) -> NoReturn:
        self.room.raise_cause()

    def clear(self) -> None:
        self._listener.fence(self.room.id)
        super().clear()


class TcpBackend:
    """The backend that holds prefill's outgoing connections, or decode's listener."""

    def __init__(self, context: BackendContext) -> None:
        self.offer = BackendOffer(name="tcp")
        self._context = context
        timeout_s, page_bytes = context.settings.transfer_timeout_s, context.memory.group.page_bytes
        self._connections = PeerConnections(
            lambda endpoint: PageConnection(endpoint, timeout_s, context.secret)
        )
        self._listener = None
        if context.role == "decode":
            # No other account can read loopback traffic, so encryption would only slow it.
            tls = not (is_loopback(context.host) or context.settings.trusted_network)
            if tls and not context.secret:
                raise ConfigError("beyond loopback, the tcp backend needs a cluster secret")
            self._listener = PageListener(
                context.host, page_bytes, timeout_s, context.wake, context.secret, tls=tls
            )

    def sender(self, room: Room, num_tokens: int) -> TcpKVSender:
        return TcpKVSender(room, self._context.memory, num_tokens, self._connections)

    def receiver(self, room: Room) -> TcpKVReceiver:
        assert self._listener is not None
        context = self._context
        return TcpKVReceiver(room, context.memory, self._listener, context.advertised_host)

    def close(self) -> None:
        self._connections.close()
        if self._listener:
            self._listener.close()
