"""A router as a Ray actor. The controller tells it who the workers are."""

import asyncio
from dataclasses import dataclass, field

from kvrelay.common.config.exposure import check_router
from kvrelay.common.config.settings import RouterPlan
from kvrelay.common.errors import KvrelayError, UnavailableError
from kvrelay.common.model.source import open_model
from kvrelay.common.net.addresses import listen
from kvrelay.common.program import configure_logging
from kvrelay.router.router import Router
from kvrelay.router.workers.handle import WorkerHandle

_SCALE_TIMEOUT_S = 30
_FIRST_OWN_NUMBER = 1_000_000  # For workers that are added by hand, apart from the controller's.


@dataclass(frozen=True)
class ClusterMember:
    id: str
    role: str
    address: str | None
    node: str | None
    error: str | None


@dataclass(frozen=True)
class RouterSyncReply:
    in_use: set[str]  # Workers that may still have requests of this router.
    removed: set[str]  # Those that an operator has removed here.
    scalings: list[tuple[str, int]] = field(default_factory=list)


class RouterActor:
    def __init__(self, name: str) -> None:
        configure_logging(name)
        self._workers: dict[str, WorkerHandle] = {}
        self._unsent: list[tuple[tuple[str, int], asyncio.Future[str | None]]] = []
        self._unanswered: list[asyncio.Future[str | None]] = []

    async def start(self, plan: RouterPlan, members: list[ClusterMember]) -> KvrelayError | None:
        try:
            check_router(plan.http.host, plan.router, plan.access)  # For this node's files.
            listener = listen(plan.http.host, plan.http.port)
            self._router = Router(open_model(plan.model), plan, _FIRST_OWN_NUMBER)
        except KvrelayError as error:
            return type(error)(str(error))
        self._router.admin.scale_role = self._scale
        await self._follow(members)
        self._serving = asyncio.create_task(self._router.serve(listener))
        return None

    async def sync(
        self, members: list[ClusterMember], refusals: list[str | None]
    ) -> RouterSyncReply:
        """`refusals` answer the scalings of the last call."""
        if self._serving.done() and not self._serving.cancelled():
            self._serving.result()  # Raises if it has crashed.
        await self._follow(members)
        for answer, refusal in zip(self._unanswered, refusals, strict=True):
            answer.set_result(refusal)
        unsent, self._unsent = self._unsent, []
        self._unanswered = [answer for _, answer in unsent]
        workers = self._workers.values()
        in_use = {worker.id for worker in workers if not worker.removed.is_set()}
        return RouterSyncReply(
            in_use, {w.id for w in workers if w.leaving}, [each for each, _ in unsent]
        )

    async def drain(self) -> None:
        """A second call cuts it short."""
        self._router.stop()
        await asyncio.wait([self._serving])

    async def _follow(self, members: list[ClusterMember]) -> None:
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
        answer = asyncio.get_running_loop().create_future()
        self._unsent.append(((role, count), answer))
        if not (await asyncio.wait([answer], timeout=_SCALE_TIMEOUT_S))[0]:
            raise UnavailableError("the cluster's controller does not answer")
        if refusal := answer.result():
            raise UnavailableError(refusal)
