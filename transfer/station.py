"""Puts a rank's handoffs together from real sockets, threads and backends."""

import secrets
import time
from collections.abc import Callable, Sequence
from itertools import chain

from kvrelay.cache.layout import CacheGroup
from kvrelay.common.faults import Faults
from kvrelay.common.network import join_address
from kvrelay.transfer.backend import BackendContext
from kvrelay.transfer.backends import BackendPlan
from kvrelay.transfer.channel import Channel
from kvrelay.transfer.handoffs import Handoffs
from kvrelay.transfer.mail import Heartbeats, Mail
from kvrelay.transfer.pairing import describe_kv
from kvrelay.transfer.room import RoomContext
from kvrelay.transfer.writers import Writers


class Station:
    def __init__(
        self,
        plan: BackendPlan,
        contexts: Sequence[BackendContext],
        identity: tuple[str, str, str, tuple[CacheGroup, ...]],
        on_loop: Callable[[Callable[[], None]], object],
    ) -> None:
        """`contexts` differ only in their memory: each pool gets backends of its own.

        `identity` is the model, its weights revision, its dtype and its whole cache groups.
        `on_loop` runs a command on the thread that uses `handoffs`.
        """
        context, settings = contexts[0], contexts[0].settings
        self._backends = {each.memory.group: plan.start(each) for each in contexts}
        self._channel = Channel(context.host, context.secret)
        self._writers = Writers(context.wake, settings.transfer_timeout_s)
        address = join_address(context.advertised_host, self._channel.port)
        faults = Faults(settings.enable_fault_injection)
        mail = Mail(secrets.token_hex(8), address, self._channel.post, faults)
        heartbeats = Heartbeats(mail, context.wake)
        checksums = context.memory.checksum_kind if settings.kv_checksums == "on" else "off"
        self.handoffs = handoffs = Handoffs(
            describe_kv(*identity, checksums),
            identity[-1],
            self._backends,
            RoomContext(mail, heartbeats, time.monotonic, self._writers.submit, settings),
        )
        self._channel.start(heartbeats, lambda message: on_loop(lambda: handoffs.dispatch(message)))

    def close(self) -> None:
        self._writers.close()
        self._channel.close()
        for backend in chain.from_iterable(self._backends.values()):
            backend.close()
