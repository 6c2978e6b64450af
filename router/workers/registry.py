"""The workers that a router knows: adding and removing them, polling them, and readiness.

A worker has *joined* once it has answered a poll without being rejected.
"""

import asyncio
import contextlib
import logging
import secrets
import time
from collections import Counter
from dataclasses import replace
from functools import partial
from typing import NoReturn

from kvrelay.common.errors import InvalidRequestError, NotFoundError, UnavailableError
from kvrelay.common.worker_state import WorkerState
from kvrelay.router.workers.grpc_worker import GrpcWorker
from kvrelay.router.workers.handle import HandleContext, WorkerHandle
from kvrelay.router.workers.http.settings import ServerSettings
from kvrelay.router.workers.http.url import ServerUrl
from kvrelay.router.workers.http.worker import HttpWorker
from kvrelay.router.workers.job import Job
from kvrelay.router.workers.model_pin import served_model
from kvrelay.router.workers.pairing import WorkerPairing

logger = logging.getLogger(__name__)

_POLL_INTERVAL_S = 1.0
_BUSY_POLL_INTERVAL_S = 0.25
_JOIN_POLL_INTERVAL_S = 0.1
_JOIN_POLLS_FOR_S = 30  # A worker that is new or has just gone down is polled often for this long.
_REFRESH_WAIT_S = 3.5
_REFRESH_WAIT_IF_UNREACHABLE_S = 0.2
_DUPLICATE = "is another address of"  # In the rejection of a worker that is listed twice.


class WorkerRegistry:
    """A router's list of workers. DNS discovery, admin routes and `kvrelay serve` change it."""

    def __init__(
        self,
        model_fingerprint: str,
        hang_timeout_s: float,
        drain_timeout_s: float,
        secret: str | None = None,
        first_number: int = 0,
        vocabulary_digest: str = "",
        server_settings: ServerSettings | None = None,
    ) -> None:
        """Workers must match `model_fingerprint`, and decode workers `vocabulary_digest` too.

        The ids that `add` generates count from `first_number`, as in "decode-0". Other
        engines' servers can be workers only if `server_settings` is given.
        """
        self.workers: list[WorkerHandle] = []
        self.pairing = WorkerPairing()
        self.all_joined = asyncio.Event()  # Every worker given at the start has answered once.
        self.has_served = False  # Whether some decode worker has ever been able to take requests.
        self.roles_in_dns: set[str] = set()  # The roles for which discovery follows a DNS name.
        self._unresolved_names: list[str] = []
        # The models that workers may have. A rollout adds the model that it brings.
        self.model_fingerprints = {model_fingerprint}
        self.vocabulary_digest = vocabulary_digest
        # Held while a decode worker is drained, removed or switched. Otherwise two concurrent calls
        # could each see the other's decode worker as ready, and together leave none.
        self.last_decode_lock = asyncio.Lock()
        self._has_started = False  # All workers have joined, and could serve together.
        self._drain_timeout_s = drain_timeout_s
        self._server_settings = server_settings
        self._context = HandleContext(
            open_connection=partial(GrpcWorker, router_id=secrets.token_hex(8), secret=secret),
            open_server=self._open_server,
            hang_timeout_s=hang_timeout_s,
            find_rejection=self._find_rejection,
            on_change=self._on_change,
            secret=secret,
        )
        self._first_number = first_number
        self._num_added: Counter[str] = Counter()  # By role.
        self._changed = asyncio.Event()
        self._removals: dict[WorkerHandle, asyncio.Task[None]] = {}

    @property
    def expects_prefill(self) -> bool:
        """Whether the cluster is meant to have prefill workers, even if none is up."""
        return "prefill" in self.roles_in_dns or any(w.role == "prefill" for w in self.workers)

    def disable_kv_events(self) -> None:
        """Keep no KV index, for a registry that routes nothing. Call this before `add`."""
        self._context = replace(self._context, follows_kv_events=False)

    def add(self, role: str, worker_id: str | None = None) -> WorkerHandle:
        """Add a worker, which the caller then connects. A generated id is never reused.

        A `worker_id` comes from the cluster's controller, which may restart the worker in a role to
        which the worker has switched unseen by this router. So that worker may have either role.
        """
        generated_id = f"{role}-{self._first_number + self._num_added[role]}"
        self.workers.append(worker := WorkerHandle(worker_id or generated_id, role, self._context))
        if worker_id:
            worker.known_roles = {"prefill", "decode"}
        self._num_added[role] += 1
        return worker

    def find(self, name: str) -> WorkerHandle:
        """The worker with this id or address. Raises `NotFoundError` or `InvalidRequestError`."""
        for worker in self.workers:
            if name in (worker.id, worker.address):
                return worker
        servers = [w for w in self.workers if w.server_url and w.server_url.matches(name)]
        if len(servers) > 1:
            ids = ", ".join(server.id for server in servers)
            raise InvalidRequestError(f"{name} stands for several servers. Name one of: {ids}.")
        if servers:
            return servers[0]
        known = ", ".join(worker.id for worker in self.workers) or "none"
        raise NotFoundError(f"there is no worker {name!r}. The workers are: {known}.")

    def remove(self, worker: WorkerHandle) -> None:
        """Stop routing to the worker. Drop it when our requests end, or at the drain timeout."""
        if not worker.leaving:
            worker.leaving = True
            if worker.status == "ready":
                worker.set_status("draining", None)
            self._removals[worker] = asyncio.create_task(self._remove_when_idle(worker))

    def set_unresolved_names(self, names: list[str]) -> None:
        """Record the DNS names that have had no address yet. They keep the router unready."""
        self._unresolved_names = names
        self._on_change()

    def check_serving(self) -> None:
        """Raise `UnavailableError`, with the cause, unless a request can be served now."""
        if not self.pairing.decodes:
            states = "; ".join(
                f"{w.id} is {w.status}" + (f" ({w.last_error})" if w.last_error else "")
                for w in self.workers
                if w.role == "decode"
            )
            cause = f"no decode worker is ready: {states or 'none has been added'}"
            raise UnavailableError(self.pairing.mismatch or cause)

    def check_ready(self) -> None:
        """Like `check_serving`, but also raise until every worker given at the start has joined."""
        if self._unresolved_names and not self.all_joined.is_set():
            names = ", ".join(self._unresolved_names)
            raise UnavailableError(f"waiting for {names} to have an address")
        self.check_serving()
        if not self.all_joined.is_set():
            missing = ", ".join(worker.id for worker in self.workers if not worker.has_joined)
            raise UnavailableError(f"waiting for {missing} to join")

    async def wait_for_change(self, timeout_s: float) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._changed.wait(), timeout_s)

    async def refresh(self, workers: list[WorkerHandle] | None = None) -> None:
        """Poll these workers, or all, now.

        Wait a few seconds at most for the answers, and only briefly for unreachable workers.
        """
        polls = {w.refresh(): w.status for w in (self.workers if workers is None else workers)}
        if polls:
            await asyncio.wait(polls, timeout=_REFRESH_WAIT_IF_UNREACHABLE_S)
        if awaited := [poll for poll, status in polls.items() if status != "unreachable"]:
            await asyncio.wait(awaited, timeout=_REFRESH_WAIT_S)

    async def watch(self) -> NoReturn:
        """Poll for ever. Each poll is its own task, so a silent worker delays no other poll."""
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

    def _open_server(self, worker: WorkerHandle, url: ServerUrl) -> HttpWorker:
        def has_successor(job: Job) -> bool:
            peers = self.pairing.decodes_for(served_model(worker.state))
            others = (peer.connection for peer in peers if peer is not worker)
            return any(isinstance(other, HttpWorker) and other.can_run(job) for other in others)

        assert self._server_settings
        return HttpWorker(worker.id, url, self._server_settings, has_successor)

    def _poll_interval_s(self, worker: WorkerHandle, now_s: float) -> float:
        if worker.is_up:
            # A busy worker's load changes fast, and a hang there would stall requests.
            return _BUSY_POLL_INTERVAL_S if worker.load.load_tokens else _POLL_INTERVAL_S
        may_join_soon = now_s - worker.status_since_s < _JOIN_POLLS_FOR_S
        # Poll a rejected server slowly: a wrong key or model lasts, and the server logs each poll.
        may_join_soon &= not (worker.server_url and worker.rejection)
        return _JOIN_POLL_INTERVAL_S if may_join_soon else _POLL_INTERVAL_S

    async def _remove_when_idle(self, worker: WorkerHandle) -> None:
        deadline_s = time.monotonic() + self._drain_timeout_s
        while worker.load.num_requests and time.monotonic() < deadline_s:
            await asyncio.sleep(0.05)
        self.workers.remove(worker)
        await worker.disconnect("was removed")
        logger.info("%s was removed", worker.id)
        self._on_change()
        worker.removed.set()
        del self._removals[worker]

    def _find_rejection(self, worker: WorkerHandle, state: WorkerState) -> str | None:
        """Why this router must not use a worker that reports `state`. None if it may."""
        if worker.server_url:  # `HttpWorker` has checked the server's model and tokenizer.
            return None
        # A worker may be given in the role that it started in, or in the one that it has switched
        # to. A worker that has never had the given role was given to the wrong flag.
        if not worker.known_roles & {state.role, state.started_as}:
            return f"{worker.address} is a {state.role} worker"
        if (model := state.model_fingerprint) not in self.model_fingerprints:
            expected = " or ".join(sorted(self.model_fingerprints))
            return f"it serves the model {model}, but the router has {expected}"
        if state.role == "decode" and state.vocabulary_digest not in ("", self.vocabulary_digest):
            return (
                f"its tokenizer.json has the vocabulary {state.vocabulary_digest}, but the "
                f"router's has {self.vocabulary_digest}. Start both from the same files."
            )
        for other in self.workers:
            is_same_process = other.state.incarnation == state.incarnation
            if is_same_process and other is not worker and not (other.leaving or worker.leaving):
                return f"{worker.address} {_DUPLICATE} {other.id}"
        return None

    def _on_change(self) -> None:
        self.pairing.update(self.workers, has_started=self._has_started)
        self.has_served |= bool(self.pairing.decodes)
        # A second address of a known worker will never join, so it is not waited for.
        joined = all(w.has_joined or _DUPLICATE in (w.rejection or "") for w in self.workers)
        joined &= not self._unresolved_names and any(w.role == "decode" for w in self.workers)
        # During an upgrade, a DNS name also lists workers of another release or model. Those never
        # join, and their routers are about to lose them, so one decode worker is enough.
        is_upgrade = any(
            w.role in self.roles_in_dns and w.rejection and _DUPLICATE not in w.rejection
            for w in self.workers
        )
        if joined or (is_upgrade and self.pairing.decodes):
            self.all_joined.set()
        self._has_started |= self.all_joined.is_set() and bool(self.pairing.decodes)
        self._changed.set()
        self._changed = asyncio.Event()
