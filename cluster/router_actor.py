"""The Ray actor that runs one router under `--routers N`, and the messages that it exchanges."""

import asyncio
from dataclasses import dataclass, field

from kvrelay.common.config.exposure import check_router
from kvrelay.common.config.settings import RouterPlan
from kvrelay.common.errors import KvrelayError, UnavailableError
from kvrelay.common.model.source import open_model
from kvrelay.common.model.tokenizer.auto import import_transformers_without_torch
from kvrelay.common.net.addresses import listen
from kvrelay.common.program import configure_logging
from kvrelay.router.router import Router
from kvrelay.router.workers.handle import WorkerHandle

_SCALE_TIMEOUT_S = 30
# Workers that an operator adds to this router are numbered from here, so that their ids cannot
# clash with those that the controller gives.
_FIRST_MANUAL_WORKER_NUMBER = 1_000_000


@dataclass(frozen=True)
class ClusterMember:
    """One worker, as the controller describes it to the routers."""

    id: str
    role: str
    address: str | None  # None until the worker has started.
    node: str | None
    error: str | None  # The worker's last error.


@dataclass(frozen=True)
class RouterSyncReply:
    """What a router tells the controller in reply to `RouterActor.sync`."""

    in_use: set[str]  # The ids of workers that may still run requests from this router.
    # The ids of workers that this router is removing or has removed, as at an operator's request.
    leaving: set[str]
    # The role and count of each `POST /scale` since the last sync.
    scale_requests: list[tuple[str, int]] = field(default_factory=list)


class RouterActor:
    """A router's process. `RouterSupervisor` starts it, and calls `sync` several times a second."""

    def __init__(self, name: str) -> None:
        configure_logging(name)
        self._workers: dict[str, WorkerHandle] = {}
        # The (role, count) of each `POST /scale` that the next `sync` will pass to the controller,
        # with a future of the controller's answer: an error text, or None on success.
        self._unsent_scales: list[tuple[tuple[str, int], asyncio.Future[str | None]]] = []
        # The futures of the scale requests that the last `sync` passed on.
        self._unanswered_scales: list[asyncio.Future[str | None]] = []

    async def start(self, plan: RouterPlan, members: list[ClusterMember]) -> KvrelayError | None:
        """Start serving. Returns an error instead of raising it, which Ray would log at length."""
        try:
            # Check again here, because this node needs the certificate's files too.
            check_router(plan.http.host, plan.router, plan.access)
            listener = listen(plan.http.host, plan.http.port)
            source = open_model(plan.model)
            import_transformers_without_torch()
            self._router = Router(source, plan, _FIRST_MANUAL_WORKER_NUMBER)
        except KvrelayError as error:
            # A copy with only the message, so that Ray need not serialize the original's traceback
            # or cause.
            return type(error)(str(error))
        self._router.admin.scale_role = self._scale
        await self._update_registry(members)
        self._serving = asyncio.create_task(self._router.serve(listener))
        return None

    async def sync(
        self, members: list[ClusterMember], scale_errors: list[str | None]
    ) -> RouterSyncReply:
        """Take the current list of workers, and report what has happened on this router.

        `scale_errors` answers each scale request of the previous reply, with an error text or None.
        """
        if self._serving.done() and not self._serving.cancelled():
            self._serving.result()  # Raises if the router has crashed.
        await self._update_registry(members)
        for answer, error_text in zip(self._unanswered_scales, scale_errors, strict=True):
            answer.set_result(error_text)
        unsent, self._unsent_scales = self._unsent_scales, []
        self._unanswered_scales = [answer for _, answer in unsent]
        workers = self._workers.values()
        in_use = {worker.id for worker in workers if not worker.removed.is_set()}
        return RouterSyncReply(
            in_use, {w.id for w in workers if w.leaving}, [each for each, _ in unsent]
        )

    async def drain(self) -> None:
        """Stop the router once its requests have finished. A second call stops it at once."""
        self._router.stop()
        await asyncio.wait([self._serving])

    async def _update_registry(self, members: list[ClusterMember]) -> None:
        """Add, reconnect and remove workers until the router's registry matches `members`."""
        registry = self._router.registry
        for member in members:
            if member.id not in self._workers:
                self._workers[member.id] = registry.add(member.role, member.id)
            worker = self._workers[member.id]
            worker.node = member.node
            if member.address and member.address != worker.address and not worker.leaving:
                await worker.disconnect("has moved")
                worker.connect(member.address)
            elif not worker.address:
                worker.last_error = member.error
        for worker_id in self._workers.keys() - {member.id for member in members}:
            registry.remove(self._workers[worker_id])
            if self._workers[worker_id].removed.is_set():
                del self._workers[worker_id]

    async def _scale(self, role: str, count: int) -> None:
        """Serve `POST /scale`: pass the request to the controller, and wait for the answer."""
        answer = asyncio.get_running_loop().create_future()
        self._unsent_scales.append(((role, count), answer))
        if not (await asyncio.wait([answer], timeout=_SCALE_TIMEOUT_S))[0]:
            raise UnavailableError("the cluster's controller does not answer")
        if error_text := answer.result():
            raise UnavailableError(error_text)
