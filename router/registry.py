"""The workers that a router knows, and which of them can work together."""

import asyncio
import logging
from typing import NoReturn

from kvrelay.common.errors import UnavailableError
from kvrelay.router.client import WorkerClient
from kvrelay.transfer.pairing import choose_backend

logger = logging.getLogger(__name__)

_POLL_INTERVAL_S = 1.0
_JOIN_POLL_INTERVAL_S = 0.1


class Registry:
    def __init__(self, model: str) -> None:
        """`model` is the fingerprint that a worker's must equal."""
        self.workers: list[WorkerClient] = []
        self.all_joined = asyncio.Event()
        self._model = model
        self._partners: dict[WorkerClient, list[WorkerClient]] = {}
        self._mismatch: str | None = None
        self._pairings: dict[tuple[str, str], str] = {}  # As last logged.

    def add(self, role: str) -> WorkerClient:
        """It is `starting` until it has been connected and has answered."""
        number = sum(worker.role == role for worker in self.workers)
        self.workers.append(WorkerClient(f"{role}-{number}", role, self._model, self._pair_up))
        return self.workers[-1]

    def partners(self) -> dict[WorkerClient, list[WorkerClient]]:
        """The decode workers that can serve, each with the prefill workers that can feed it."""
        if self._partners:
            return self._partners
        states = "; ".join(
            f"{w.id} is {w.status}" + (f" ({w.last_error})" if w.last_error else "")
            for w in self.workers
            if w.role == "decode"
        )
        raise UnavailableError(self._mismatch or f"no decode worker is ready: {states}")

    def check_ready(self) -> None:
        """Raises, saying why, unless all have joined once and a request can be served now."""
        self.partners()
        if not self.all_joined.is_set():
            missing = ", ".join(w.id for w in self.workers if not w.state.role)
            raise UnavailableError(f"waiting for {missing} to join")

    async def refresh(self) -> None:
        await asyncio.gather(*(worker.refresh() for worker in self.workers))

    async def watch(self) -> NoReturn:
        while True:
            await self.refresh()
            joined = self.all_joined.is_set()
            await asyncio.sleep(_POLL_INTERVAL_S if joined else _JOIN_POLL_INTERVAL_S)

    async def close(self) -> None:
        await asyncio.gather(*(worker.close() for worker in self.workers))

    def _pair_up(self) -> None:
        ready = [worker for worker in self.workers if worker.status == "ready"]
        prefills = [worker for worker in ready if worker.role == "prefill"]
        self._partners, self._mismatch = {}, None
        for worker in self.workers:
            worker.mismatch = None
        for decode in (worker for worker in ready if worker.role == "decode"):
            feeders = [prefill for prefill in prefills if self._can_feed(prefill, decode)]
            # With no prefill worker up, decode prefills. With only unsuitable ones, doing so
            # would hide a mistake in the flags.
            if feeders or not prefills:
                self._partners[decode] = feeders
        if all(worker.state.role for worker in self.workers):
            self.all_joined.set()

    def _can_feed(self, prefill: WorkerClient, decode: WorkerClient) -> bool:
        one, other, usable = prefill.state.peer, decode.state.peer, True
        try:
            backend = choose_backend(one, other)
        except UnavailableError as error:
            news = self._mismatch = prefill.mismatch = decode.mismatch = str(error)
            level, usable = logging.WARNING, False
        else:
            news = f"{prefill.id} sends KV to {decode.id} over {backend}, the best that both offer"
            level = logging.INFO
            if decode.state.device == "cuda" and backend == "tcp":
                news += ". It is staged through the host: install the nixl extra to avoid that"
                level = logging.WARNING
        if self._pairings.get((prefill.id, decode.id)) != news:
            self._pairings[prefill.id, decode.id] = news
            logger.log(level, news)
        return usable
