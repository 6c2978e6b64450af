"""Which prefill workers can feed which decode workers."""

import logging
import time
from collections import Counter
from itertools import pairwise

from kvrelay.common.errors import UnavailableError
from kvrelay.router.workers.handle import WorkerHandle
from kvrelay.router.workers.model_pin import ServedModel, difference, served_model
from kvrelay.transfer.pairing import choose_backend

logger = logging.getLogger(__name__)

# One failed transfer says little. But a pair that fails them all has no load, and would draw every
# request: so it rests, and after each rest one more failure renews that.
_FAILURES_BEFORE_REST = 4
_REST_S = 5.0

Pair = tuple[str, str]


class WorkerPairing:
    def __init__(self) -> None:
        self.mismatch: str | None = None
        self.decodes: list[WorkerHandle] = []  # Those that take new requests.
        self._feeders: dict[WorkerHandle, list[WorkerHandle]] = {}  # Of every ready decode worker.
        self._logged: dict[Pair, str] = {}
        self._failures: Counter[Pair] = Counter()  # In a row.
        self._resting_until_s: dict[Pair, float] = {}

    def decodes_for(self, model: ServedModel | None) -> list[WorkerHandle]:
        """Those that may take a request that is pinned to `model`, or to none."""
        if model is None:
            return self.decodes
        paired = [worker for worker in self.decodes if served_model(worker.state) == model]
        return paired or [w for w in self._feeders if served_model(w.state) == model]

    def feeders(self, decode: WorkerHandle, *, or_resting: bool = False) -> list[WorkerHandle]:
        now_s, resting, feeders = time.monotonic(), self._resting_until_s, self._feeders[decode]
        rested = [p for p in feeders if resting.get((p.id, decode.id), 0) < now_s]
        return rested or (feeders if or_resting else [])

    def note_handoff(self, pair: Pair, *, succeeded: bool) -> None:
        if succeeded:
            self._failures.pop(pair, None)
            self._resting_until_s.pop(pair, None)
            return
        self._failures[pair] += 1
        if self._failures[pair] >= _FAILURES_BEFORE_REST:
            self._resting_until_s[pair] = time.monotonic() + _REST_S

    def update(self, workers: list[WorkerHandle], *, has_started: bool) -> None:
        """Once the cluster `has_started`, decode workers prefill if no pair matches.

        Before that, doing so would hide a mistake in the flags.
        """
        ready = [worker for worker in workers if worker.status == "ready"]
        prefills = [worker for worker in ready if worker.role == "prefill"]
        self._feeders, self.mismatch = {}, None
        for worker in workers:
            worker.mismatch = None
        for decode in (worker for worker in ready if worker.role == "decode"):
            self._feeders[decode] = [p for p in prefills if self._can_feed(p, decode)]
        self.decodes = [decode for decode, feeders in self._feeders.items() if feeders]
        if not self.decodes and (has_started or not prefills):
            self.decodes = list(self._feeders)
        for one, other in pairwise(self._feeders):
            self._compare_decodes(one, other)
        up = {worker.id for worker in ready}
        for table in (self._logged, self._failures, self._resting_until_s):
            for pair in [pair for pair in table if not up.issuperset(pair)]:
                del table[pair]

    def _compare_decodes(self, one: WorkerHandle, other: WorkerHandle) -> None:
        if differs := difference(one.id, served_model(one.state), other):
            news = f"{differs}, so neither can continue the other's streams."
            other.mismatch = other.mismatch or news
            if self._logged.get((one.id, other.id)) != news:
                self._logged[one.id, other.id] = news
                logger.warning(news)

    def _can_feed(self, prefill: WorkerHandle, decode: WorkerHandle) -> bool:
        one, other, usable = prefill.state.peer, decode.state.peer, True
        try:
            backend = choose_backend(one, other)
        except UnavailableError as error:
            news = self.mismatch = prefill.mismatch = decode.mismatch = str(error)
            level, usable = logging.WARNING, False
        else:
            news = f"{prefill.id} sends KV to {decode.id} over {backend}, the best that both offer"
            level = logging.INFO
            if decode.state.device == "cuda" and backend == "tcp":
                news += (
                    ". KV goes through the host; the nixl extra and --trusted-network avoid that"
                )
                level = logging.WARNING
        if self._logged.get((prefill.id, decode.id)) != news:
            self._logged[prefill.id, decode.id] = news
            logger.log(level, news)
        return usable
