"""A follower: a rank other than rank 0, which runs the steps and commands that rank 0 sends."""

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
from kvrelay.engine.loading import TorchRank
from kvrelay.engine.step import Step
from kvrelay.engine.tiers.assembly import build_mover
from kvrelay.proto.worker_pb2 import FaultRequest
from kvrelay.transfer.ranks.commands import RoomCommand
from kvrelay.transfer.room import RETRANSMIT_INTERVAL_S
from kvrelay.worker.fault_injection import arm_fault
from kvrelay.worker.ranks import link
from kvrelay.worker.ranks.link import JoinInfo, RankLink, ReplicatedStore
from kvrelay.worker.ranks.rank import WorkerRank

logger = logging.getLogger(__name__)

_CONNECT_TIMEOUT_S = 30


class FollowerRank:
    """Connects to rank 0, loads this rank's part of the model, and then follows in the background.

    Three threads run it: one reads the link, the `WorkerLoop` does the work in the order in which
    rank 0 sent it, and one sends heartbeats.
    """

    def __init__(
        self, plan: WorkerPlan, join_info: JoinInfo, on_disconnect: Callable[[], object]
    ) -> None:
        """`on_disconnect` is called, on another thread, once the link to rank 0 has closed."""
        try:
            connection = socket.create_connection(
                split_address(join_info.address), _CONNECT_TIMEOUT_S
            )
        except OSError as error:
            raise ConfigError(f"cannot reach rank 0 at {join_info.address}: {error}") from error
        connection.settimeout(None)  # Rank 0 sends nothing while the worker is idle.
        self._link = RankLink(connection)
        self._store = ReplicatedStore(self._link.send)
        self._on_disconnect = on_disconnect
        self._last_report = link.TransferReport()
        self._commands_done = 0
        self._process = psutil.Process()
        # Heartbeats start before the model is loaded. Until then their counters are all zero.
        self._health: Callable[[], link.RankHealth] = link.RankHealth
        self._link.send(link.JoinRequest(join_info.token, join_info.rank, os.getpid()))
        for target in (self._read_link, self._send_heartbeats):
            threading.Thread(target=target, name="kv-rank", daemon=True).start()
        try:
            self._rank = rank = WorkerRank(plan, join_info.rank, self._store)
            self._mover = build_mover(rank.loaded, plan.engine)
        except KvrelayError as error:
            self._link.send(link.RankFailure(str(error)))
            raise
        assert isinstance(rank.loaded, TorchRank), "only torch runs a worker as several ranks"
        self._stage = rank.loaded.stage
        self._health = self._measure_health
        rank.loop.ended.add_done_callback(self._report_crash)
        rank.loop.start(self._poll_transfers)
        peer = rank.transport.lane_registry.me
        self._store.post(f"peer {join_info.rank}", peer.SerializeToString())

    def _read_link(self) -> None:
        try:
            while True:
                self._on_message(self._link.receive())
        except OSError:
            self._store.close(RankLostError("rank 0 has ended"))
            self._on_disconnect()

    def _on_message(self, message: link.LinkMessage) -> None:
        """Queues work for the loop without a limit: rank 0's own queues already bound it."""
        if isinstance(message, link.StoreEntry):
            self._store.add_locally(message)
        elif isinstance(message, link.RunStep):
            self._rank.loop.enqueue_even_if_full(partial(self._run_step, message.step))
        elif isinstance(message, link.StartMove):
            # A copy between cache tiers starts on the loop, so that it comes after the steps that
            # wrote its pages.
            self._rank.loop.enqueue_even_if_full(partial(self._start_move, message))
        elif isinstance(message, RoomCommand):
            self._rank.loop.enqueue_even_if_full(partial(self._execute, message))
        elif isinstance(message, link.StartBackends):
            # A library may be slow to start, and the steps must go on meanwhile.
            start = partial(self._start_backends, message.role)
            threading.Thread(target=start, name="kv-rank", daemon=True).start()
        elif isinstance(message, link.SetFault):
            if message.request is None:
                self._rank.faults.clear()
            else:
                arm_fault(self._rank.faults, FaultRequest.FromString(message.request))
            self._rank.loop.wake()

    def _run_step(self, step: Step) -> None:
        if injector := self._rank.fault_injector:
            injector.before_step(span.request_id for span in step)
            # Only the first rank learns which draft tokens are accepted, so all of them count here.
            injector.on_draft_tokens((span.request_id, span.num_draft_tokens) for span in step)
        hidden = self._stage.run(step)
        if any(span.hot_buffer for span in step):
            # Report HiSparse's counters now, so that rank 0 has them before the step's tokens.
            self._link.send(self._health())
        if self._stage.has_final_hidden_states:
            self._link.send(link.StepResult(self._stage.pack(hidden)))

    def _start_move(self, message: link.StartMove) -> None:
        assert self._mover
        self._mover.start(
            message.move,
            lambda succeeded: self._link.send(link.MoveFinished(message.number, succeeded)),
        )

    def _start_backends(self, role: str) -> None:
        try:
            peer = self._rank.transport.start_role(role)
        except KvrelayError as error:
            self._link.send(link.BackendsStarted(role, error=str(error)))
        else:
            self._link.send(link.BackendsStarted(role, peer.SerializeToString()))

    def _execute(self, command: RoomCommand) -> None:
        self._rank.transfers.execute(command)
        self._commands_done += 1

    def _poll_transfers(self) -> float | None:
        """The loop's step: tells rank 0 of any change in this rank's KV transfers.

        Returns how long the loop may sleep; None means until woken.
        """
        transfers = self._rank.transfers
        self._rank.faults.fire("loop")
        transfers.advance_fences()
        report = link.TransferReport(self._commands_done, transfers.votes(), transfers.hazards())
        if report != self._last_report:
            self._last_report = report
            self._link.send(report)
        return RETRANSMIT_INTERVAL_S if len(transfers) else None

    def _send_heartbeats(self) -> None:
        while True:
            self._link.send(self._health())
            time.sleep(link.HEALTH_INTERVAL_S)

    def _measure_health(self) -> link.RankHealth:
        return link.RankHealth(
            overdue_s=self._stage.watchdog.overdue_s(),
            rss_bytes=self._process.memory_info().rss,
            faults_fired=self._rank.faults.fired(),
            swap_stats=self._stage.kv.swap_stats(),
            checksum_mismatches=self._rank.transfers.num_checksum_mismatches,
            storage_failures=self._mover.num_storage_failures if self._mover else 0,
        )

    def _report_crash(self, loop_ended: Future[None]) -> None:
        if not isinstance(error := loop_ended.exception(), RankLostError):
            logger.error("this rank has crashed", exc_info=error)
        self._link.send(link.RankFailure(f"{type(error).__name__}: {error}"))
        self._link.close()
