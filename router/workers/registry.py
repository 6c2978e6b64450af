"""The workers that a router knows, as they join and leave."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections import Counter
from dataclasses import replace
from typing import NoReturn

from kvrelay.common.errors import NotFoundError, UnavailableError
from kvrelay.proto.worker_pb2 import State
from kvrelay.router.workers.handle import HandleContext, WorkerHandle
from kvrelay.router.workers.pairing import WorkerPairing

logger = logging.getLogger(__name__)

_POLL_INTERVAL_S = 1.0
_JOIN_POLL_INTERVAL_S = 0.1
_EAGER_POLLS_S = 30  # For this long after a worker has gone, its return is watched for closely.
_MAX_REFRESH_S = 3.5


class WorkerRegistry:
    def __init__(
        self,
        model: str,
        hang_timeout_s: float,
        drain_timeout_s: float,
        secret: str | None = None,
        first_number: int = 0,
        vocabulary: str = "",
    ) -> None:
        """A worker must have the `model` fingerprint, and a decode worker the `vocabulary` too."""
        self.workers: list[WorkerHandle] = []
        self.pairs = WorkerPairing()
        self.all_joined = asyncio.Event()
        self.has_served = False  # Some decode worker has been ready.
        self.named_roles: set[str] = set()  # Of the DNS names that are followed.
        self._unresolved: list[str] = []
        self._model = model
        self._vocabulary = vocabulary
        self._has_started = False  # All workers have joined, and could serve together.
        self._drain_timeout_s = drain_timeout_s
        self._fleet = HandleContext(
            secrets.token_hex(8), hang_timeout_s, self._objection, self._update, secret
        )
        self._first_number = first_number
        self._numbers: Counter[str] = Counter()
        self._change = asyncio.Event()
        self._removals: dict[WorkerHandle, asyncio.Task[None]] = {}

    @property
    def expects_prefill(self) -> bool:
        return "prefill" in self.named_roles or any(w.role == "prefill" for w in self.workers)

    def disable_kv_events(self) -> None:
        """For a registry that routes nothing. Call it before `add`."""
        self._fleet = replace(self._fleet, follows_events=False)

    def add(self, role: str, worker_id: str | None = None) -> WorkerHandle:
        """It is `starting` until it has been connected and has answered. No id is used twice."""
        worker_id = worker_id or f"{role}-{self._first_number + self._numbers[role]}"
        self.workers.append(WorkerHandle(worker_id, role, self._fleet))
        self._numbers[role] += 1
        return self.workers[-1]

    def find(self, name: str) -> WorkerHandle:
        for worker in self.workers:
            if name in (worker.id, worker.address):
                return worker
        known = ", ".join(worker.id for worker in self.workers) or "none"
        raise NotFoundError(f"there is no worker {name!r}. The workers are: {known}.")

    def remove(self, worker: WorkerHandle) -> None:
        """It gets no more requests, and goes when ours have finished, or at the drain timeout."""
        if not worker.leaving:
            worker.leaving = True
            if worker.status == "ready":
                worker.set_status("draining", None)
            self._removals[worker] = asyncio.create_task(self._remove(worker))

    def await_names(self, names: list[str]) -> None:
        """The DNS names, given at the start, that have had no address yet."""
        self._unresolved = names
        self._update()

    def check_serving(self) -> None:
        """Raises, saying why, unless a request can be served now."""
        if not self.pairs.decodes:
            states = "; ".join(
                f"{w.id} is {w.status}" + (f" ({w.last_error})" if w.last_error else "")
                for w in self.workers
                if w.role == "decode"
            )
            cause = f"no decode worker is ready: {states or 'none has been added'}"
            raise UnavailableError(self.pairs.mismatch or cause)

    def check_ready(self) -> None:
        """Also raises until all that were asked for at the start have joined once."""
        if self._unresolved and not self.all_joined.is_set():
            raise UnavailableError(f"waiting for {', '.join(self._unresolved)} to have an address")
        self.check_serving()
        if not self.all_joined.is_set():
            missing = ", ".join(w.id for w in self.workers if not w.state.role)
            raise UnavailableError(f"waiting for {missing} to join")

    async def wait_for_change(self, timeout_s: float) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._change.wait(), timeout_s)

    async def refresh(self, workers: list[WorkerHandle] | None = None) -> None:
        """Does not wait long for those that are silent, and hardly for those known to be."""
        polls = {w.refresh(): w.status for w in (self.workers if workers is None else workers)}
        if polls:
            await asyncio.wait(polls, timeout=_JOIN_POLL_INTERVAL_S * 2)
        if awaited := [poll for poll, status in polls.items() if status != "unreachable"]:
            await asyncio.wait(awaited, timeout=_MAX_REFRESH_S)

    async def watch(self) -> NoReturn:
        """Polls each worker by itself, so that a silent one delays no news of the others."""
        polls: dict[WorkerHandle, tuple[asyncio.Task[None], float]] = {}
        while True:
            now_s, sleep_s = time.monotonic(), _POLL_INTERVAL_S
            polls = {worker: polls[worker] for worker in self.workers if worker in polls}
            for worker in self.workers:
                interval_s = self._poll_interval_s(worker, now_s)
                poll, asked_s = polls.get(worker, (None, 0.0))
                if not poll or (poll.done() and now_s - asked_s >= 0.9 * interval_s):
                    polls[worker] = worker.refresh(), now_s
                sleep_s = min(sleep_s, interval_s)
            await asyncio.sleep(sleep_s)

    async def close(self) -> None:
        for removal in self._removals.values():
            removal.cancel()
        await asyncio.gather(*(worker.disconnect("is out of reach") for worker in self.workers))

    def _poll_interval_s(self, worker: WorkerHandle, now_s: float) -> float:
        if worker.is_up:
            # In use, its load matters to other routers, and a hang to our requests.
            return _POLL_INTERVAL_S / (4 if worker.view.load_tokens else 1)
        eager = now_s - worker.status_since_s < _EAGER_POLLS_S
        return _JOIN_POLL_INTERVAL_S if eager else _POLL_INTERVAL_S

    async def _remove(self, worker: WorkerHandle) -> None:
        deadline_s = time.monotonic() + self._drain_timeout_s
        while worker.view.requests and time.monotonic() < deadline_s:
            await asyncio.sleep(0.05)
        self.workers.remove(worker)
        await worker.disconnect("was removed")
        logger.info("%s was removed", worker.id)
        self._update()
        worker.removed.set()
        del self._removals[worker]

    def _objection(self, worker: WorkerHandle, state: State) -> str | None:
        if state.role != worker.role:
            return f"{worker.address} is a {state.role} worker"
        if (model := state.peer.spec.model) != self._model:
            return f"it serves the model {model}, but the router has {self._model}"
        if state.role == "decode" and state.vocabulary not in ("", self._vocabulary):
            return (
                f"its tokenizer.json has the vocabulary {state.vocabulary}, but the router's has "
                f"{self._vocabulary}. Start both from the same files."
            )
        for other in self.workers:
            same = other.state.peer.incarnation == state.peer.incarnation
            if same and other is not worker and not (other.leaving or worker.leaving):
                return f"{worker.address} is another address of {other.id}"
        return None

    def _update(self) -> None:
        self.pairs.update(self.workers, has_started=self._has_started)
        self.has_served |= bool(self.pairs.decodes)
        joined = all(w.state.role or "another address" in (w.objection or "") for w in self.workers)
        if joined and not self._unresolved and any(w.role == "decode" for w in self.workers):
            self.all_joined.set()
        self._has_started |= self.all_joined.is_set() and bool(self.pairs.decodes)
        self._change.set()
        self._change = asyncio.Event()
