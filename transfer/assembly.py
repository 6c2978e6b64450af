"""Builds one rank's transfer machinery from real sockets, threads and backends."""

import secrets
import time
from collections.abc import Callable, Sequence
from itertools import chain

from kvrelay.cache.layout import KVCacheSpec
from kvrelay.common.faults import FaultPoints
from kvrelay.common.net.addresses import join_address
from kvrelay.transfer.backend import BackendContext
from kvrelay.transfer.backends.registry import BackendPlan
from kvrelay.transfer.control.channel import ControlChannel
from kvrelay.transfer.control.heartbeats import Heartbeats
from kvrelay.transfer.control.sender import ControlSender
from kvrelay.transfer.pairing import describe_kv
from kvrelay.transfer.ranks.lane_registry import LaneRegistry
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
        self._backends = {each.memory.group: plan.start(each) for each in contexts}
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
            self._backends,
            RoomContext(control, heartbeats, time.monotonic, self._writers.submit, settings),
        )
        self._channel.start(
            heartbeats, lambda message: on_loop(lambda: lane_registry.dispatch(message))
        )

    def close(self) -> None:
        self._writers.close()
        self._channel.close()
        for backend in chain.from_iterable(self._backends.values()):
            backend.close()
