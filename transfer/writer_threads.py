"""A background thread for each peer: prefill computes on, and a stalled peer holds up no other."""

import queue
import threading
from collections.abc import Callable

from kvrelay.proto.handoff_pb2 import Peer
from kvrelay.transfer.control.peer_connections import PeerConnections


class _Writer:
    def __init__(self, wake: Callable[[], None]) -> None:
        # Bounded by the pages that rooms hold; an ended room's tasks return at once.
        self.tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(
            target=self._run, args=[wake], name="kv-writer", daemon=True
        )
        self._thread.start()

    def close(self) -> None:
        self.tasks.put(None)
        self._thread.join(0.5)  # For the acks of the rooms that have just ended.

    def _run(self, wake: Callable[[], None]) -> None:
        for task in iter(self.tasks.get, None):
            task()
            wake()


class WriterThreads:
    def __init__(self, wake: Callable[[], None], task_timeout_s: float) -> None:
        # A thread must be long finished before another takes its place, or tasks could overtake.
        self._writers = PeerConnections(
            lambda _: _Writer(wake), stale_after_s=600 + 10 * task_timeout_s
        )

    def submit(self, peer: Peer, task: Callable[[], None]) -> None:
        self._writers.get(peer.incarnation).tasks.put(task)

    def close(self) -> None:
        self._writers.close()
