"""An engine whose ranks are threads of the test's process, joined by real gloo groups."""

import queue
import threading
import weakref
from copy import deepcopy

import torch

from kvrelay.common.config.settings import LOOPBACK
from kvrelay.engine.factory import build_engine
from kvrelay.engine.loading import load_rank
from kvrelay.engine.parallel.communicator import DistributedCommunicator
from kvrelay.worker.ranks.link import ReplicatedStore


class ThreadedRanks:
    """It waits for a result only when the pipeline can take no more, so that stays full."""

    def __init__(self, source, settings):
        board, results = ReplicatedStore(lambda note: None), queue.SimpleQueue()
        inboxes = [queue.SimpleQueue() for _ in range(settings.num_ranks - 1)]
        self._inboxes = inboxes

        def load(rank):
            communicator = DistributedCommunicator(
                rank, settings, board, LOOPBACK, torch.device("cpu")
            )
            return load_rank(source, settings, communicator=communicator)

        def follow(rank, inbox):
            stage = load(rank).stage
            for step in iter(inbox.get, None):
                hidden = stage.run(step)
                if stage.has_final_hidden_states:
                    results.put(stage.pack(hidden))

        for arguments in enumerate(inboxes, 1):
            threading.Thread(target=follow, args=arguments, daemon=True).start()
        weakref.finalize(self, lambda: [inbox.put(None) for inbox in inboxes]).atexit = False
        self.engine = engine = build_engine(source, settings, load(0), self, record_events=False)
        run_batch = engine.run_batch

        def run_or_wait():
            if (completed := run_batch()) is None and engine.scheduler.in_flight:
                self._ready.append(results.get(timeout=60))
                completed = run_batch()
            return completed

        self._ready = []
        object.__setattr__(engine, "run_batch", run_or_wait)

    def announce(self, step):
        for inbox in self._inboxes:
            inbox.put(deepcopy(step))

    def pop_result(self):
        return self._ready.pop() if self._ready else None
