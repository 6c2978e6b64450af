"""A table of connections to peers, each made on first use and closed when long unused."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar


class Closable(Protocol):
    """Anything that `PeerConnections` can hold: a socket or a thread, for example."""

    def close(self) -> None: ...


Connection = TypeVar("Connection", bound=Closable)


class PeerConnections(Generic[Connection]):
    """Connections by address. Safe from any thread.

    A restarted peer has a new address, so its old connection is never used again, and expires.
    """

    def __init__(self, connect: Callable[[str], Connection], stale_after_s: float = 600) -> None:
        self._connect = connect
        self._stale_after_s = stale_after_s
        # Each connection with the time of its last use, least recent first.
        self._connections: OrderedDict[str, tuple[Connection, float]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, address: str) -> Connection:
        """The connection to `address`, made if need be. Also closes the stale ones."""
        with self._lock:
            now_s, known = time.monotonic(), self._connections.pop(address, None)
            connection = known[0] if known else self._connect(address)
            self._connections[address] = connection, now_s
            self._close_unused_since(now_s - self._stale_after_s)
            return connection

    def close(self) -> None:
        with self._lock:
            while self._connections:
                _, (connection, _) = self._connections.popitem()
                connection.close()

    def _close_unused_since(self, time_s: float) -> None:
        while self._connections:
            address, (connection, last_used_s) = next(iter(self._connections.items()))
            if last_used_s >= time_s:
                return
            del self._connections[address]
            connection.close()
