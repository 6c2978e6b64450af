"""The TCP connection between a worker's rank 0 and one follower, and the messages on it.

The link carries decisions and reports. The activations that ranks exchange within a step go
through the engine's `Communicator` (gloo or NCCL) instead.
"""

import contextlib
import socket
import threading
from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from kvrelay.cache.tier_moves import TierMove
from kvrelay.common.errors import KvrelayError, RankLostError
from kvrelay.engine.step import Step, SwapStats
from kvrelay.transfer.ranks.commands import RoomCommand, RoomVote
from kvrelay.transfer.safety.pending_fences import WriteHazard

HEALTH_INTERVAL_S = 0.5
START_TIMEOUT_S = 1800  # Long enough to load a large model from a slow disk.
_MAX_MESSAGE_BYTES = 256 << 20


@dataclass(frozen=True)
class JoinInfo:
    """What a follower needs to connect to its rank 0."""

    address: str
    token: str  # A secret that proves that the follower was started for this worker.
    rank: int


class _LinkMessage(msgspec.Struct, tag=True):
    """The base of the link's own messages. `RoomCommand`s travel on the link too."""


class StoreEntry(_LinkMessage):
    """In either direction: a new entry of the `ReplicatedStore`."""

    key: str
    value: bytes


class RunStep(_LinkMessage):
    """To a follower: run your part of this model step."""

    step: Step


class StartMove(_LinkMessage):
    """To a follower: copy your part of these pages between cache tiers."""

    number: int
    move: TierMove


class SetFault(_LinkMessage):
    """To a follower: arm an injected fault, or clear all faults."""

    request: bytes | None  # A serialized `FaultRequest`. None clears the faults.


class StartBackends(_LinkMessage):
    """To a follower: start the transfer backends of the role to which the worker will switch."""

    role: str


class BackendsStarted(_LinkMessage):
    """From a follower: its answer to `StartBackends`."""

    role: str
    peer: bytes = b""  # The follower's description in the role, as a serialized `Peer`.
    error: str = ""  # Why the backends could not start.


class JoinRequest(_LinkMessage):
    """A follower's first message."""

    token: str
    rank: int
    pid: int


class RankFailure(_LinkMessage):
    """From a follower: it has failed to load, or has crashed."""

    cause: str


class StepResult(_LinkMessage):
    """From the last pipeline stage: the hidden states from which rank 0 samples."""

    hidden: bytes


class MoveFinished(_LinkMessage):
    """From a follower: its part of the `StartMove` with this number is over."""

    number: int
    succeeded: list[bool]  # For each item of the move: whether it succeeded.


class TransferReport(_LinkMessage):
    """From a follower, whenever it changes: the state of all its rooms (KV transfers)."""

    commands_done: int = 0  # How many `RoomCommand`s the report takes into account.
    votes: dict[int, RoomVote] = {}  # How far each open room has come, by room id.
    # The closed rooms in whose pages a late write could still land, by room id.
    hazards: dict[int, WriteHazard] = {}


class RankHealth(_LinkMessage):
    """From a follower, every `HEALTH_INTERVAL_S`: a heartbeat with the follower's counters."""

    overdue_s: float = 0  # How far the follower's loop is past its watchdog's deadline.
    rss_bytes: int = 0
    faults_fired: dict[str, int] = {}
    swap_stats: SwapStats = SwapStats()
    checksum_mismatches: int = 0
    storage_failures: int = 0


LinkMessage = (
    StoreEntry
    | RunStep
    | StartMove
    | SetFault
    | StartBackends
    | BackendsStarted
    | RoomCommand
    | JoinRequest
    | RankFailure
    | StepResult
    | MoveFinished
    | TransferReport
    | RankHealth
)


class RankLink:
    """One end of a link: length-prefixed msgpack. Any thread may send, and one thread receives."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = connection
        self._incoming = connection.makefile("rb")
        self._decoder = msgspec.msgpack.Decoder(LinkMessage)
        self._send_lock = threading.Lock()

    def send(self, message: LinkMessage) -> None:
        """Never raises for a broken connection. It closes the link, so that `receive` raises."""
        data = msgspec.msgpack.encode(message)
        try:
            with self._send_lock:
                self.socket.sendall(len(data).to_bytes(4) + data)
        except OSError:
            self.close()

    def receive(self) -> LinkMessage:
        """Waits for the next message. Raises `OSError` once the link is closed or broken."""
        if not 0 < (size := int.from_bytes(self._incoming.read(4))) <= _MAX_MESSAGE_BYTES:
            raise ConnectionError("the connection was closed")
        try:
            message: LinkMessage = self._decoder.decode(self._incoming.read(size))
        except msgspec.DecodeError as error:
            raise ConnectionError(f"a message was broken: {error}") from error
        return message

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)


class ReplicatedStore:
    """The `RendezvousStore` in which a worker's ranks exchange addresses and sizes at start-up.

    Each rank has a full copy. A follower sends each of its entries to rank 0, which passes it on
    to all followers.
    """

    def __init__(self, publish: Callable[[StoreEntry], None]) -> None:
        """`publish` sends an entry to the other copies."""
        self._publish = publish
        self._values: dict[str, bytes] = {}
        self._error: KvrelayError | None = None
        self._changed = threading.Condition()

    def post(self, key: str, value: bytes) -> None:
        """Adds an entry to every rank's copy."""
        self.add_locally(StoreEntry(key, value))
        self._publish(StoreEntry(key, value))

    def add_locally(self, entry: StoreEntry) -> None:
        with self._changed:
            self._values[entry.key] = entry.value
            self._changed.notify_all()

    def read(self, key: str) -> bytes:
        """Waits until some rank has posted `key`."""
        with self._changed:
            self._changed.wait_for(lambda: key in self._values or self._error, START_TIMEOUT_S)
            if key not in self._values:
                raise self._error or RankLostError(f"a rank did not start in {START_TIMEOUT_S} s")
            return self._values[key]

    def has(self, key: str) -> bool:
        return key in self._values

    def close(self, error: KvrelayError) -> None:
        """Makes every `read` of a missing key, now or later, raise `error`."""
        with self._changed:
            self._error = self._error or error
            self._changed.notify_all()
