"""Rank 0's view of its worker's followers. Without pipeline or tensor parallelism it has none.

A *follower* is any rank other than rank 0. For each *room* (one KV transfer attempt), a follower
reports a *vote*, which says how far the transfer has come. After the room is cleared, the follower
reports a *hazard* for as long as a late write could still land in the room's pages.
"""

import contextlib
import hmac
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError

from kvrelay.cache.tier_moves import MoveOutcome, TierMove
from kvrelay.common.config.settings import WorkerPlan
from kvrelay.common.errors import ConfigError, KvrelayError, RankLostError
from kvrelay.common.net.addresses import join_address, listen
from kvrelay.engine.parallel.communicator import RANK_TIMEOUT_S
from kvrelay.engine.step import Step
from kvrelay.proto.handoff_pb2 import Peer
from kvrelay.transfer.ranks.commands import ClearRoom, RoomCommand, RoomVote
from kvrelay.transfer.safety.pending_fences import WriteHazard
from kvrelay.worker.ranks import link
from kvrelay.worker.ranks.link import JoinInfo, RankLink, ReplicatedStore
from kvrelay.worker.ranks.rank import host_between_ranks

_ALL_JOINED_TIMEOUT_S = 300
_JOIN_REQUEST_TIMEOUT_S = 10


class RemoteRank:
    """Rank 0's proxy for one follower. It implements `TransferRank`.

    The thread that reads the follower's link replaces `report`, `health` and `last_heard_s`. The
    methods of `TransferRank` are for the loop's thread.
    """

    def __init__(self, number: int, pid: int, rank_link: RankLink) -> None:
        self.number = number
        self.pid = pid
        self.link = rank_link
        self.report = link.TransferReport()
        self.health = link.RankHealth()
        self.last_heard_s = time.monotonic()
        self._commands_sent = 0
        self._peer_by_role: dict[str, Future[Peer]] = {}  # The latest `start_role` for each role.
        # (command number, room id) of each `ClearRoom` that no report has confirmed yet.
        self._unconfirmed_clears: deque[tuple[int, int]] = deque()

    @property
    def overdue_s(self) -> float:
        """How long the follower has been stuck, or late with its heartbeat."""
        silent_s = time.monotonic() - self.last_heard_s - link.HEALTH_INTERVAL_S
        return max(self.health.overdue_s, silent_s)

    def start_role(self, role: str) -> Future[Peer]:
        """Has the follower call `RankTransport.start_role`. For any thread."""
        self._peer_by_role[role] = peer = Future[Peer]()
        self.link.send(link.StartBackends(role))
        return peer

    def on_backends_started(self, answer: link.BackendsStarted) -> None:
        peer = self._peer_by_role[answer.role]
        with contextlib.suppress(InvalidStateError):  # The wait has timed out.
            if answer.error:
                peer.set_exception(ConfigError(f"rank {self.number}: {answer.error}"))
            else:
                peer.set_result(Peer.FromString(answer.peer))

    def execute(self, command: RoomCommand) -> None:
        self._commands_sent += 1
        if isinstance(command, ClearRoom):
            self._drop_confirmed_clears(self.report)
            self._unconfirmed_clears.append((self._commands_sent, command.room))
        self.link.send(command)

    def vote(self, room: int) -> RoomVote | None:
        return self.report.votes.get(room)

    def hazards(self) -> dict[int, WriteHazard]:
        """The follower's hazards. A room counts as unsafe until the follower has cleared it."""
        report = self.report  # Read once, since the link's thread may replace it.
        self._drop_confirmed_clears(report)
        return {room: WriteHazard.DRAINING for _, room in self._unconfirmed_clears} | report.hazards

    def _drop_confirmed_clears(self, report: link.TransferReport) -> None:
        while self._unconfirmed_clears and self._unconfirmed_clears[0][0] <= report.commands_done:
            self._unconfirmed_clears.popleft()


class RankGroup:
    """Rank 0's connections to all its followers.

    Whoever creates the group must start a `FollowerRank` for each of its `join_infos`. The engine
    then sends its steps and tier moves through the group, and takes the followers' results from it.
    """

    def __init__(self, plan: WorkerPlan) -> None:
        self.ranks: list[RemoteRank] = []  # Rank 1 and up, once all have joined.
        self.store = ReplicatedStore(self._send_to_all)
        self.failure: Future[KvrelayError] = Future()  # Done once a rank is lost.
        self.wake: Callable[[], None] = lambda: None  # Wakes rank 0's loop, once it has one.
        self.join_infos: list[JoinInfo] = []
        self._step_results: deque[bytes] = deque()  # At most one for each pipeline stage.
        self._move_outcomes: deque[MoveOutcome] = deque()  # One for each follower and move.
        self._token = secrets.token_hex(16)
        if followers := range(1, plan.engine.num_ranks):
            self._listener = listen(host_between_ranks(plan))
            address = join_address(*self._listener.getsockname()[:2])
            self.join_infos = [JoinInfo(address, self._token, rank) for rank in followers]

    def wait_for_followers(self) -> None:
        """Waits until every follower has connected, and then stops listening."""
        if not self.join_infos:
            return
        joined: dict[int, RemoteRank] = {}
        deadline_s = time.monotonic() + _ALL_JOINED_TIMEOUT_S
        with self._listener:
            self._listener.settimeout(0.2)
            while len(joined) < len(self.join_infos):
                if self.failure.done():
                    raise self.failure.result()
                if time.monotonic() > deadline_s:
                    raise ConfigError(f"not every rank has joined in {_ALL_JOINED_TIMEOUT_S} s")
                with contextlib.suppress(OSError):
                    rank = self._accept()
                    joined[rank.number] = rank
        self.ranks = [joined[number] for number in sorted(joined)]
        for rank in self.ranks:
            threading.Thread(target=self._read, args=[rank], name="kv-rank", daemon=True).start()

    def peers(self) -> list[tuple[RemoteRank, Peer]]:
        """Each follower, with its description for KV transfers. Waits until all have loaded."""
        return [(r, Peer.FromString(self.store.read(f"peer {r.number}"))) for r in self.ranks]

    def announce(self, step: Step) -> None:
        """Makes every follower run its part of the step."""
        self._send_to_all(link.RunStep(step))

    def pop_result(self) -> bytes | None:
        """The oldest step's hidden states from the last pipeline stage, or None if not here yet."""
        return self._step_results.popleft() if self._step_results else None

    def announce_move(self, number: int, move: TierMove) -> None:
        """Makes every follower start its part of a move between cache tiers."""
        self._send_to_all(link.StartMove(number, move))

    def pop_move_outcome(self) -> MoveOutcome | None:
        return self._move_outcomes.popleft() if self._move_outcomes else None

    def fail(self, error: KvrelayError) -> None:
        """Records that a rank is lost, which ends the whole worker. The first error is kept."""
        self.store.close(error)
        with contextlib.suppress(InvalidStateError):
            self.failure.set_result(error)

    def close(self) -> None:
        """Closes the links, which makes the followers exit."""
        for rank in self.ranks:
            rank.link.close()

    def _accept(self) -> RemoteRank:
        """Accepts one connection. Raises `OSError` if none comes, or if it lacks the token."""
        rank_link = RankLink(self._listener.accept()[0])
        rank_link.socket.settimeout(_JOIN_REQUEST_TIMEOUT_S)
        with contextlib.suppress(OSError):
            match rank_link.receive():
                case link.JoinRequest() as request if hmac.compare_digest(
                    request.token.encode(), self._token.encode()
                ):
                    rank_link.socket.settimeout(RANK_TIMEOUT_S)
                    return RemoteRank(request.rank, request.pid, rank_link)
        rank_link.close()
        raise ConnectionError("a connection did not present this worker's token")

    def _send_to_all(self, message: link.LinkMessage) -> None:
        for rank in self.ranks:
            rank.link.send(message)

    def _read(self, rank: RemoteRank) -> None:
        """The body of the thread that reads one follower's link."""
        try:
            while True:
                self._on_message(rank, rank.link.receive())
                rank.last_heard_s = time.monotonic()
        except OSError as error:
            self.fail(RankLostError(f"rank {rank.number} has died or is cut off: {error}"))

    def _on_message(self, rank: RemoteRank, message: link.LinkMessage) -> None:
        match message:
            case link.StoreEntry():
                self.store.post(message.key, message.value)
            case link.RankFailure():
                self.fail(RankLostError(f"rank {rank.number}: {message.cause}"))
            case link.RankHealth():
                rank.health = message
                if message.overdue_s > RANK_TIMEOUT_S:
                    self.fail(RankLostError(f"rank {rank.number} is stuck"))
            case link.BackendsStarted():
                rank.on_backends_started(message)
            case link.TransferReport():
                rank.report = message
                self.wake()
            case link.MoveFinished():
                self._move_outcomes.append((message.number, message.succeeded))
                self.wake()
            case link.StepResult():
                self._step_results.append(message.hidden)
                self.wake()
