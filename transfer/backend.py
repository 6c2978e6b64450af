"""The contract of a transfer backend. The handshake, deadlines and checksums are in base.py.

A backend makes a sender or a receiver for each *room*, which is one attempt to move a prompt's KV
from a prefill worker to a decode worker.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from kvrelay.cache.layout import PageMemory
from kvrelay.common.config.settings import WorkerSettings
from kvrelay.proto.handoff_pb2 import BackendOffer
from kvrelay.transfer.base import CommonKVReceiver, CommonKVSender
from kvrelay.transfer.room import Room


@dataclass(frozen=True)
class BackendContext:
    """What a backend is built from. Each KV pool of each rank gets a context of its own."""

    role: str  # "prefill" or "decode".
    memory: PageMemory  # The pool that the backend reads or fills.
    host: str  # The address to listen on.
    advertised_host: str  # The address at which peers reach this worker.
    settings: WorkerSettings
    wake: Callable[[], None]  # Makes the worker poll its rooms soon. Safe from any thread.
    secret: str | None = field(default=None, repr=False)  # The cluster secret.


class Backend(Protocol):
    """One way to move KV, for one pool. Its constructor raises `ConfigError` if it cannot run."""

    @property
    def offer(self) -> BackendOffer:
        """What peers need to choose and reach this backend.

        Two workers can use the backend if their offers have the same name and scope.
        """

    def sender(self, room: Room, num_tokens: int) -> CommonKVSender:
        """On prefill: a sender for the KV of a prompt's first `num_tokens` tokens."""

    def receiver(self, room: Room) -> CommonKVReceiver:
        """On decode: a receiver for one room."""

    def close(self) -> None:
        """Release the backend's sockets, threads and registered memory."""
