"""The background threads on which prefill writes KV, while its loop computes the next chunk."""

import queue
import threading
from collections.abc import Callable

from kvrelay.proto.handoff_pb2 import Peer
from kvrelay.transfer.control.peer_connections import PeerConnections


class _WriterThread:
    """A thread that runs one peer's tasks in order, and wakes the worker's loop after each."""

    def __init__(self, wake: Callable[[], None]) -> None:
        # The queue needs no limit. Open transfers queue at most one task for each page that they
        # hold, and the tasks of an ended transfer return at once.
        self.tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(
            target=self._run, args=[wake], name="kv-writer", daemon=True
        )
        self._thread.start()

    def close(self) -> None:
        self.tasks.put(None)
        # Give the thread time to tell decode that the writes of aborted transfers are over.
        self._thread.join(0.5)

    def _run(self, wake: Callable[[], None]) -> None:
        for task in iter(self.tasks.get, None):
            task()
            wake()


class WriterThreads:
    """One writer thread for each peer, so that a stalled peer holds up no other."""

    def __init__(self, wake: Callable[[], None], task_timeout_s: float) -> None:
        # An idle peer's thread is dropped, and replaced on demand. The old thread must have
        # finished long before, or the new thread's tasks could overtake the old thread's.
        self._writers = PeerConnections(
            lambda _: _WriterThread(wake), stale_after_s=600 + 10 * task_timeout_s
        )

    def submit(self, peer: Peer, task: Callable[[], None]) -> None:
        """Queue `task` on the thread for this peer process. A restarted peer gets a new thread."""
        self._writers.get(peer.incarnation).tasks.put(task)

    def close(self) -> None:
        self._writers.close()
