"""Builds one rank's transfer machinery from real sockets, threads and backends."""

import contextlib
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from kvrelay.cache.layout import KVCacheSpec
from kvrelay.common.faults import FaultPoints
from kvrelay.common.net.addresses import join_address
from kvrelay.proto.handoff_pb2 import Peer
from kvrelay.transfer.backend import BackendContext
from kvrelay.transfer.backends.registry import BackendPlan
from kvrelay.transfer.control.channel import ControlChannel
from kvrelay.transfer.control.heartbeats import Heartbeats
from kvrelay.transfer.control.sender import ControlSender
from kvrelay.transfer.pairing import describe_kv
from kvrelay.transfer.ranks.lane_registry import LaneRegistry, PoolBackends
from kvrelay.transfer.room import RoomContext
from kvrelay.transfer.writer_threads import WriterThreads


class RankTransport:
    """The owner of one rank's backends, control channel and writer threads.

    It wires them into `lane_registry`, the table of the rank's open KV senders and receivers, which
    the rest of the worker uses. Tests build a `LaneRegistry` on their own I/O and clock instead.
    """

    def __init__(
        self,
        plan: BackendPlan,
        contexts: Sequence[BackendContext],
        identity: tuple[str, str, str | None, str, tuple[KVCacheSpec, ...]],
        on_loop: Callable[[Callable[[], None]], object],
    ) -> None:
        """Start the planned backends on each of `contexts`, which differ only in their pool.

        `identity` is the model's name, its weights revision, its quantization, its dtype and its
        unsharded cache groups. `on_loop` runs a function on the thread that uses
        `lane_registry`.
        """
        context, settings = contexts[0], contexts[0].settings
        self._plan, self._contexts = plan, contexts
        self._open_backends = contextlib.ExitStack()
        self._lock = threading.Lock()  # Held while `start_role` starts backends.
        backends = self._start_backends(context.role)
        self._channel = ControlChannel(context.host, context.secret)
        self._writers = WriterThreads(context.wake, settings.transfer_timeout_s)
        address = join_address(context.advertised_host, self._channel.port)
        faults = FaultPoints(settings.enable_fault_injection)
        control = ControlSender(secrets.token_hex(8), address, self._channel.post, faults)
        heartbeats = Heartbeats(control, context.wake)
        checksums = context.memory.checksum_kind if settings.kv_checksums == "on" else "off"
        self.lane_registry = lane_registry = LaneRegistry(
            describe_kv(*identity, checksums),
            identity[-1],
            backends,
            RoomContext(control, heartbeats, time.monotonic, self._writers.submit, settings),
        )
        self._peer_by_role = {context.role: lane_registry.me}
        self._channel.start(
            heartbeats, lambda message: on_loop(lambda: lane_registry.dispatch(message))
        )

    def start_role(self, role: str) -> Peer:
        """Start the backends of `role`, unless they run. Return this rank's description in `role`.

        Raises `ConfigError` if they cannot start. For any thread. The other role's backends stay
        open, because the fences of that role's failed transfers still need them.
        """
        with self._lock:
            if role not in self._peer_by_role:
                self._contexts[0].memory.bind_thread()
                backends = self._start_backends(role)
                self._peer_by_role[role] = self.lane_registry.add_role(role, backends)
            return self._peer_by_role[role]

    def close(self) -> None:
        self._writers.close()
        self._channel.close()
        self._open_backends.close()

    def _start_backends(self, role: str) -> PoolBackends:
        """Start the planned backends on every pool, or on none."""
        by_pool = {}
        with contextlib.ExitStack() as started:
            for context in self._contexts:
                by_pool[context.memory.group] = self._plan.start(replace(context, role=role))
                for backend in by_pool[context.memory.group]:
                    started.callback(backend.close)
            self._open_backends.push(started.pop_all())
        return by_pool
