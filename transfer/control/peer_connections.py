"""Connections to peers, made on first use and dropped once unused."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar


class Closable(Protocol):
    def close(self) -> None: ...


Link = TypeVar("Link", bound=Closable)


class PeerConnections(Generic[Link]):
    """A restarted peer has a new address, so its old link only grows stale."""

    def __init__(self, connect: Callable[[str], Link], stale_after_s: float = 600) -> None:
        self._connect = connect
        self._stale_after_s = stale_after_s
        self._links: OrderedDict[str, tuple[Link, float]] = OrderedDict()  # Least recent first.
        self._lock = threading.Lock()

    def get(self, address: str) -> Link:
        with self._lock:
            now_s, links = time.monotonic(), self._links
            link = links.pop(address)[0] if address in links else self._connect(address)
            while links and now_s - next(iter(links.values()))[1] > self._stale_after_s:
                links.popitem(last=False)[1][0].close()
            links[address] = link, now_s
            return link

    def close(self) -> None:
        with self._lock:
            while self._links:
                self._links.popitem()[1][0].close()
