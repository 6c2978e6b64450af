"""A rank other than the first. It computes each step and carries out each order, as they come."""

import logging
import os
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

import psutil

from kvrelay.common.config.settings import WorkerPlan
from kvrelay.common.errors import ConfigError, KvrelayError, RankLostError
from kvrelay.common.net.addresses import split_address
from kvrelay.engine.step import Step
from kvrelay.engine.tiers.assembly import build_mover
from kvrelay.proto.worker_pb2 import FaultRequest
from kvrelay.transfer.ranks.commands import RoomCommand
from kvrelay.transfer.room import REPEAT_INTERVAL_S
from kvrelay.worker.fault_injection import FaultInjector, arm_fault
from kvrelay.worker.ranks import link
from kvrelay.worker.ranks.link import JoinInfo, RankLink, ReplicatedStore
from kvrelay.worker.ranks.rank import WorkerRank

logger = logging.getLogger(__name__)

_CONNECT_TIMEOUT_S = 30


class FollowerRank:
    def __init__(self, plan: WorkerPlan, invitation: JoinInfo, end: Callable[[], object]) -> None:
        """Loads its share, and starts to follow. Any thread may call `end`, once that is over."""
        try:
            connection = socket.create_connection(
                split_address(invitation.address), _CONNECT_TIMEOUT_S
            )
        except OSError as error:
            raise ConfigError(f"cannot reach rank 0 at {invitation.address}: {error}") from error
        connection.settimeout(None)  # An idle worker has nothing to say.
        self._link = RankLink(connection)
        self._board = ReplicatedStore(self._link.send)
        self._end = end
        self._report = link.Report()
        self._orders_done = 0
        self._process = psutil.Process()
        self._health: Callable[[], link.Health] = link.Health
        self._link.send(link.Hello(invitation.token, invitation.rank, os.getpid()))
        for target in (self._listen, self._beat):
            threading.Thread(target=target, name="kv-rank", daemon=True).start()
        try:
            self._rank = rank = WorkerRank(plan, invitation.rank, self._board)
            self._mover = build_mover(rank.loaded, plan.engine)
        except KvrelayError as error:
            self._link.send(link.Failure(str(error)))
            raise
        self._stage = rank.loaded.stage
        self._sabotage = (
            FaultInjector(rank.faults, rank.host, plan.access.cluster_secret)
            if rank.faults.enabled
            else None
        )
        self._health = self._check_health
        rank.loop.ended.add_done_callback(self._crashed)
        rank.loop.start(self._step)
        self._board.post(
            f"peer {invitation.rank}", rank.rank_transfers.lane_registry.me.SerializeToString()
        )

    def _listen(self) -> None:
        try:
            while True:
                self._hear(self._link.receive())
        except OSError:
            self._board.close(RankLostError("rank 0 has ended"))
            self._end()

    def _hear(self, message: link.Message) -> None:
        """What it queues is bounded by the first rank's own queues and by the number of stages."""
        if isinstance(message, link.Note):
            self._board.keep(message)
        elif isinstance(message, link.Compute):
            self._rank.loop.call_even_if_full(partial(self._compute, message.step))
        elif isinstance(message, link.StartMove):  # On the loop, to follow the steps before it.
            self._rank.loop.call_even_if_full(partial(self._move, message))
        elif isinstance(message, RoomCommand):
            self._rank.loop.call_even_if_full(partial(self._obey, message))
        elif isinstance(message, link.Arm):
            if message.request is None:
                self._rank.faults.clear()
            else:
                arm_fault(self._rank.faults, FaultRequest.FromString(message.request))
            self._rank.loop.wake()

    def _compute(self, step: Step) -> None:
        if self._sabotage:
            self._sabotage.before_step(span.request_id for span in step)
        hidden = self._stage.run(step)
        if any(span.hot for span in step):
            self._link.send(self._health())  # So that its swaps are counted with the step's tokens.
        if self._stage.has_results:
            self._link.send(link.Result(self._stage.pack(hidden)))

    def _move(self, order: link.StartMove) -> None:
        assert self._mover
        self._mover.start(order.move, lambda ok: self._link.send(link.Moved(order.number, ok)))

    def _obey(self, order: RoomCommand) -> None:
        self._rank.rank_transfers.order(order)
        self._orders_done += 1

    def _step(self) -> float | None:
        rank_transfers = self._rank.rank_transfers
        self._rank.faults.fire("loop")
        rank_transfers.advance_fences()
        report = link.Report(self._orders_done, rank_transfers.votes(), rank_transfers.hazards())
        if report != self._report:
            self._report = report
            self._link.send(report)
        return REPEAT_INTERVAL_S if len(rank_transfers) else None

    def _beat(self) -> None:
        while True:
            self._link.send(self._health())
            time.sleep(link.HEALTH_INTERVAL_S)

    def _check_health(self) -> link.Health:
        overdue_s, rss_bytes = self._stage.watchdog.overdue_s(), self._process.memory_info().rss
        fired, mismatches = (
            self._rank.faults.fired(),
            self._rank.rank_transfers.lane_registry.context.mismatches,
        )
        swaps, failures = self._stage.kv.swaps(), self._mover and self._mover.num_storage_failures
        return link.Health(overdue_s, rss_bytes, fired, swaps, mismatches.chunks, failures or 0)

    def _crashed(self, ended: Future[None]) -> None:
        if not isinstance(error := ended.exception(), RankLostError):
            logger.error("this rank has crashed", exc_info=error)
        self._link.send(link.Failure(f"{type(error).__name__}: {error}"))
        self._link.close()
