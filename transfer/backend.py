"""What a transfer backend provides. The handshake, deadlines and checksums are not its concern."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from kvrelay.cache.layout import PageMemory
from kvrelay.common.config.settings import WorkerSettings
from kvrelay.proto.handoff_pb2 import BackendOffer
from kvrelay.transfer.base import CommonKVSender
from kvrelay.transfer.receiver import CommonKVReceiver
from kvrelay.transfer.room import Room


@dataclass(frozen=True)
class BackendContext:
    role: str
    memory: PageMemory
    host: str  # To listen on.
    advertised_host: str
    settings: WorkerSettings
    wake: Callable[[], None]  # From any thread: has the worker poll its rooms soon.
    secret: str | None = field(default=None, repr=False)  # The cluster's.


class Backend(Protocol):
    """Built from each pool's `BackendContext`. Raises `ConfigError` if it cannot run here."""

    @property
    def offer(self) -> BackendOffer: ...

    def sender(self, room: Room, num_tokens: int) -> CommonKVSender: ...

    def receiver(self, room: Room) -> CommonKVReceiver: ...

    def close(self) -> None: ...
