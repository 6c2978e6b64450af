"""The line between a worker's first rank and one of its followers. Tensors take the mesh."""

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
START_TIMEOUT_S = 1800  # A large model on a slow disk.
_MAX_MESSAGE_BYTES = 256 << 20


@dataclass(frozen=True)
class JoinInfo:
    """How a follower finds its first rank."""

    address: str
    token: str
    rank: int


class _Message(msgspec.Struct, tag=True):
    pass


class Note(_Message):
    """Either way: for the `ReplicatedStore`."""

    key: str
    value: bytes


class Compute(_Message):
    step: Step


class StartMove(_Message):
    number: int
    move: TierMove


class Moved(_Message):
    number: int
    worked: list[bool]


class Arm(_Message):
    request: bytes | None  # A `FaultRequest`. None clears the faults.


class Hello(_Message):
    token: str
    rank: int
    pid: int


class Failure(_Message):
    cause: str


class Result(_Message):
    hidden: bytes


class Report(_Message):
    orders_done: int = 0
    votes: dict[int, RoomVote] = {}
    hazards: dict[int, WriteHazard] = {}


class Health(_Message):
    overdue_s: float = 0
    rss_bytes: int = 0
    faults_fired: dict[str, int] = {}
    swaps: SwapStats = SwapStats()
    checksum_mismatches: int = 0
    storage_failures: int = 0


Message = (
    Note
    | Compute
    | StartMove
    | Arm
    | RoomCommand
    | Hello
    | Failure
    | Result
    | Moved
    | Report
    | Health
)


class RankLink:
    """Any thread may send. One receives."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = connection
        self._incoming = connection.makefile("rb")
        self._decoder = msgspec.msgpack.Decoder(Message)
        self._sending = threading.Lock()

    def send(self, message: Message) -> None:
        """A broken line is for the receiving thread to report."""
        data = msgspec.msgpack.encode(message)
        try:
            with self._sending:
                self.socket.sendall(len(data).to_bytes(4) + data)
        except OSError:
            self.close()

    def receive(self) -> Message:
        """Raises `OSError` once the line is of no more use."""
        if not 0 < (size := int.from_bytes(self._incoming.read(4))) <= _MAX_MESSAGE_BYTES:
            raise ConnectionError("the connection was closed")
        try:
            message: Message = self._decoder.decode(self._incoming.read(size))
        except msgspec.DecodeError as error:
            raise ConnectionError(f"a message was broken: {error}") from error
        return message

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)


class ReplicatedStore:
    """Each rank has a copy. The first passes each note on to the others."""

    def __init__(self, publish: Callable[[Note], None]) -> None:
        self._publish = publish
        self._notes: dict[str, bytes] = {}
        self._error: KvrelayError | None = None
        self._changed = threading.Condition()

    def post(self, key: str, value: bytes) -> None:
        self.keep(Note(key, value))
        self._publish(Note(key, value))

    def keep(self, note: Note) -> None:
        with self._changed:
            self._notes[note.key] = note.value
            self._changed.notify_all()

    def read(self, key: str) -> bytes:
        with self._changed:
            self._changed.wait_for(lambda: key in self._notes or self._error, START_TIMEOUT_S)
            if key not in self._notes:
                raise self._error or RankLostError(f"a rank did not start in {START_TIMEOUT_S} s")
            return self._notes[key]

    def has(self, key: str) -> bool:
        return key in self._notes

    def close(self, error: KvrelayError) -> None:
        with self._changed:
            self._error = self._error or error
            self._changed.notify_all()
