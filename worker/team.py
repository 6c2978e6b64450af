"""A worker's followers, as its first rank sees them. Without PP or TP there are none."""

import contextlib
import hmac
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError

from kvrelay.cache.moves import Move
from kvrelay.common.errors import ConfigError, KvrelayError, RankLostError
from kvrelay.common.network import join_address, listen
from kvrelay.common.settings import WorkerPlan
from kvrelay.engine.mesh import RANK_TIMEOUT_S
from kvrelay.engine.step import Step
from kvrelay.engine.tiers.crew import Outcome
from kvrelay.proto.handoff_pb2 import Peer
from kvrelay.transfer.orders import Clear, Order, Vote
from kvrelay.transfer.pursuits import Hazard
from kvrelay.worker import link
from kvrelay.worker.link import Invitation, Link, SharedBoard
from kvrelay.worker.rank import host_between_ranks

_JOIN_TIMEOUT_S = 300
_HELLO_TIMEOUT_S = 10


class RemoteRank:
    """Its link's thread sets `report` and `health`. The rest is for the loop's."""

    def __init__(self, number: int, pid: int, line: Link) -> None:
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

    def order(self, order: Order) -> None:
        self._orders_given += 1
        if isinstance(order, Clear):
            self._forget_clears(self.report)
            self._clears.append((self._orders_given, order.room))
        self.link.send(order)

    def vote(self, room: int) -> Vote | None:
        return self.report.votes.get(room)

    def hazards(self) -> dict[int, Hazard]:
        self._forget_clears(report := self.report)
        return {room: Hazard.DRAINING for _, room in self._clears} | report.hazards

    def _forget_clears(self, report: link.Report) -> None:
        while self._clears and self._clears[0][0] <= report.orders_done:
            self._clears.popleft()


class Team:
    """Whoever makes it starts a `Follower` for each of its `invitations`."""

    def __init__(self, plan: WorkerPlan) -> None:
        self.ranks: list[RemoteRank] = []
        self.board = SharedBoard(self._send_to_all)
        self.lost: Future[KvrelayError] = Future()
        self.wake: Callable[[], None] = lambda: None
        self.invitations: list[Invitation] = []
        self._results: deque[bytes] = deque()  # At most one for each stage.
        self._outcomes: deque[Outcome] = deque()  # One for each rank and move that was ordered.
        self._token = secrets.token_hex(16)
        if followers := range(1, plan.engine.num_ranks):
            self._listener = listen(host_between_ranks(plan))
            address = join_address(*self._listener.getsockname()[:2])
            self.invitations = [Invitation(address, self._token, rank) for rank in followers]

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

    def order_move(self, number: int, move: Move) -> None:
        self._send_to_all(link.StartMove(number, move))

    def pop_outcome(self) -> Outcome | None:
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
        line = Link(self._listener.accept()[0])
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
