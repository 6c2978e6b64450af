"""A worker's followers, as its first rank sees them. Without PP or TP there are none."""

import contextlib
import hmac
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError

from kvrelay.cache.tier_moves import TierMove
from kvrelay.common.config.settings import WorkerPlan
from kvrelay.common.errors import ConfigError, KvrelayError, RankLostError
from kvrelay.common.net.addresses import join_address, listen
from kvrelay.engine.parallel.communicator import RANK_TIMEOUT_S
from kvrelay.engine.step import Step
from kvrelay.engine.tiers.all_ranks_mover import MoveOutcome
from kvrelay.proto.handoff_pb2 import Peer
from kvrelay.transfer.ranks.commands import ClearRoom, RoomCommand, RoomVote
from kvrelay.transfer.safety.pending_fences import WriteHazard
from kvrelay.worker.ranks import link
from kvrelay.worker.ranks.link import JoinInfo, RankLink, ReplicatedStore
from kvrelay.worker.ranks.rank import host_between_ranks

_JOIN_TIMEOUT_S = 300
_HELLO_TIMEOUT_S = 10


class RemoteRank:
    """Its link's thread sets `report` and `health`. The rest is for the loop's."""

    def __init__(self, number: int, pid: int, line: RankLink) -> None:
        self.number = number
        self.pid = pid
        self.link = line
        self.report = link.Report()
        self.health = link.Health()
        self.heard_s = time.monotonic()
        self._orders_given = 0
        self._clears: deque[tuple[int, int]] = deque()  # Each one's number, and its room.

    @property
    def overdue_s(self) -> float:
        silent_s = time.monotonic() - self.heard_s - link.HEALTH_INTERVAL_S
        return max(self.health.overdue_s, silent_s)

    def order(self, order: RoomCommand) -> None:
        self._orders_given += 1
        if isinstance(order, ClearRoom):
            self._forget_clears(self.report)
            self._clears.append((self._orders_given, order.room))
        self.link.send(order)

    def vote(self, room: int) -> RoomVote | None:
        return self.report.votes.get(room)

    def hazards(self) -> dict[int, WriteHazard]:
        self._forget_clears(report := self.report)
        return {room: WriteHazard.DRAINING for _, room in self._clears} | report.hazards

    def _forget_clears(self, report: link.Report) -> None:
        while self._clears and self._clears[0][0] <= report.orders_done:
            self._clears.popleft()


class RankGroup:
    """Whoever makes it starts a `Follower` for each of its `invitations`."""

    def __init__(self, plan: WorkerPlan) -> None:
        self.ranks: list[RemoteRank] = []
        self.board = ReplicatedStore(self._send_to_all)
        self.lost: Future[KvrelayError] = Future()
        self.wake: Callable[[], None] = lambda: None
        self.invitations: list[JoinInfo] = []
        self._results: deque[bytes] = deque()  # At most one for each stage.
        self._outcomes: deque[MoveOutcome] = deque()  # One for each rank and move that was ordered.
        self._token = secrets.token_hex(16)
        if followers := range(1, plan.engine.num_ranks):
            self._listener = listen(host_between_ranks(plan))
            address = join_address(*self._listener.getsockname()[:2])
            self.invitations = [JoinInfo(address, self._token, rank) for rank in followers]

    def gather(self) -> None:
        """Waits until all have called."""
        if not self.invitations:
            return
        joined: dict[int, RemoteRank] = {}
        deadline_s = time.monotonic() + _JOIN_TIMEOUT_S
        with self._listener:
            self._listener.settimeout(0.2)
            while len(joined) < len(self.invitations):
                if self.lost.done():
                    raise self.lost.result()
                if time.monotonic() > deadline_s:
                    raise ConfigError(f"not every rank has joined in {_JOIN_TIMEOUT_S} s")
                with contextlib.suppress(OSError):
                    rank = self._accept()
                    joined[rank.number] = rank
        self.ranks = [joined[number] for number in sorted(joined)]
        for rank in self.ranks:
            threading.Thread(target=self._listen, args=[rank], name="kv-rank", daemon=True).start()

    def peers(self) -> list[tuple[RemoteRank, Peer]]:
        """Waits until all have loaded."""
        return [(r, Peer.FromString(self.board.read(f"peer {r.number}"))) for r in self.ranks]

    def announce(self, step: Step) -> None:
        self._send_to_all(link.Compute(step))

    def pop_result(self) -> bytes | None:
        return self._results.popleft() if self._results else None

    def order_move(self, number: int, move: TierMove) -> None:
        self._send_to_all(link.StartMove(number, move))

    def pop_move_outcome(self) -> MoveOutcome | None:
        return self._outcomes.popleft() if self._outcomes else None

    def lose(self, error: KvrelayError) -> None:
        self.board.close(error)
        with contextlib.suppress(InvalidStateError):  # The first cause counts.
            self.lost.set_result(error)

    def close(self) -> None:
        """The followers then end."""
        for rank in self.ranks:
            rank.link.close()

    def _accept(self) -> RemoteRank:
        line = RankLink(self._listener.accept()[0])
        line.socket.settimeout(_HELLO_TIMEOUT_S)
        with contextlib.suppress(OSError):
            match line.receive():
                case link.Hello() as hello if hmac.compare_digest(
                    hello.token.encode(), self._token.encode()
                ):
                    line.socket.settimeout(RANK_TIMEOUT_S)
                    return RemoteRank(hello.rank, hello.pid, line)
        line.close()
        raise ConnectionError("a stranger has called")

    def _send_to_all(self, message: link.Message) -> None:
        for rank in self.ranks:
            rank.link.send(message)

    def _listen(self, rank: RemoteRank) -> None:
        try:
            while True:
                self._hear(rank, rank.link.receive())
                rank.heard_s = time.monotonic()
        except OSError as error:
            self.lose(RankLostError(f"rank {rank.number} has died or is cut off: {error}"))

    def _hear(self, rank: RemoteRank, message: link.Message) -> None:
        match message:
            case link.Note():
                self.board.post(message.key, message.value)
            case link.Failure():
                self.lose(RankLostError(f"rank {rank.number}: {message.cause}"))
            case link.Health():
                rank.health = message
                if message.overdue_s > RANK_TIMEOUT_S:
                    self.lose(RankLostError(f"rank {rank.number} is stuck"))
            case link.Report():
                rank.report = message
                self.wake()
            case link.Moved():
                self._outcomes.append((message.number, message.worked))
                self.wake()
            case link.Result():
                self._results.append(message.hidden)
                self.wake()
