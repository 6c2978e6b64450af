"""The Ray actor that runs one router under `--routers N`, and the messages that it exchanges."""

import asyncio
from dataclasses import dataclass
from typing import Any

from kvrelay.common.config.exposure import check_router
from kvrelay.common.config.settings import RouterPlan
from kvrelay.common.errors import KvrelayError, UnavailableError
from kvrelay.common.model.source import open_model
from kvrelay.common.model.tokenizer.auto import import_transformers_without_torch
from kvrelay.common.net.addresses import listen
from kvrelay.common.program import configure_logging
from kvrelay.router.api.controller_routes import RolloutBody
from kvrelay.router.api.errors import HttpError
from kvrelay.router.router import Router
from kvrelay.router.workers.handle import WorkerHandle
from kvrelay.router.workers.pairing import RolloutRouting

_CALL_TIMEOUT_S = 30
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
class ClusterView:
    """All that the controller tells the routers at each sync."""

    members: list[ClusterMember]
    model_fingerprints: frozenset[str]  # Of the models that the workers may have.
    rollout: RolloutRouting | None
    description: dict[str, Any]  # The controller's entries of `GET /cluster`.


@dataclass(frozen=True)
class ControllerCall:
    """A call of a `ControlPlane` method, which an admin route of a router needs."""

    method: str
    arguments: tuple[Any, ...]


@dataclass(frozen=True)
class ControllerAnswer:
    status: int  # The HTTP status of the call's error, or 200.
    value: Any  # The call's result, or its error's text.


@dataclass(frozen=True)
class RouterSyncReply:
    """What a router tells the controller in reply to `RouterActor.sync`."""

    in_use: set[str]  # The ids of workers that may still run requests from this router.
    # The ids of workers that this router is removing or has removed, as at an operator's request.
    leaving: set[str]
    retired: set[str]  # The ids of a rollout's retiring workers that this router is done with.
    calls: list[ControllerCall]  # Those since the last sync.


class RouterActor:
    """A router's process. `RouterSupervisor` starts it, and calls `sync` several times a second.

    The actor is also its router's `Controller`, and passes each call on with the next sync.
    """

    def __init__(self, name: str) -> None:
        configure_logging(name)
        self._workers: dict[str, WorkerHandle] = {}
        # The calls that the next `sync` will pass to the controller, each with its future answer.
        self._unsent_calls: list[tuple[ControllerCall, asyncio.Future[ControllerAnswer]]] = []
        # The futures of the calls that the last `sync` passed on.
        self._unanswered: list[asyncio.Future[ControllerAnswer]] = []

    async def start(self, plan: RouterPlan, view: ClusterView) -> KvrelayError | None:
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
        self._router.controller_routes.controller = self
        await self._apply(view)
        self._serving = asyncio.create_task(self._router.serve(listener))
        return None

    async def sync(self, view: ClusterView, answers: list[ControllerAnswer]) -> RouterSyncReply:
        """Take the controller's view, and report what has happened on this router.

        `answers` has one entry for each call of the previous reply.
        """
        if self._serving.done() and not self._serving.cancelled():
            self._serving.result()  # Raises if the router has crashed.
        await self._apply(view)
        for future, answer in zip(self._unanswered, answers, strict=True):
            future.set_result(answer)
        unsent, self._unsent_calls = self._unsent_calls, []
        self._unanswered = [future for _, future in unsent]
        workers, pairing = self._workers.values(), self._router.registry.pairing
        return RouterSyncReply(
            in_use={worker.id for worker in workers if not worker.removed.is_set()},
            leaving={worker.id for worker in workers if worker.leaving},
            retired={worker.id for worker in workers if pairing.is_retired(worker)},
            calls=[call for call, _ in unsent],
        )

    async def drain(self) -> None:
        """Stop the router once its requests have finished. A second call stops it at once."""
        self._router.stop()
        await asyncio.wait([self._serving])

    async def start_rollout(self, request: RolloutBody) -> dict[str, Any]:
        return dict(await self._call("start_rollout", request))

    async def cancel_rollout(self) -> dict[str, Any]:
        return dict(await self._call("cancel_rollout"))

    def describe(self) -> dict[str, Any]:
        return self._view.description

    async def _apply(self, view: ClusterView) -> None:
        """Add, reconnect and remove workers until the router's registry matches the view."""
        registry, members, self._view = self._router.registry, view.members, view
        registry.model_fingerprints |= view.model_fingerprints
        registry.pairing.set_rollout(view.rollout)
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
        await self._call("scale", role, count)

    async def _call(self, method: str, *arguments: Any) -> Any:
        """Pass a call to the controller, and wait for the answer."""
        future: asyncio.Future[ControllerAnswer] = asyncio.get_running_loop().create_future()
        self._unsent_calls.append((ControllerCall(method, arguments), future))
        if not (await asyncio.wait([future], timeout=_CALL_TIMEOUT_S))[0]:
            # The caller is told that the call failed, so the call must not be made later.
            self._unsent_calls = [each for each in self._unsent_calls if each[1] is not future]
            raise UnavailableError("the cluster's controller does not answer")
        if (answer := future.result()).status == 200:
            return answer.value
        if answer.status >= 500:
            raise UnavailableError(answer.value)
        raise HttpError(answer.status, answer.value)
