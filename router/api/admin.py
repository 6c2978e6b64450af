"""The operators' routes: add, drain, switch and remove workers, inject faults, explain routing."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import asdict
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Request
from pydantic import ConfigDict, Field

from kvrelay.common.errors import InvalidRequestError
from kvrelay.common.faults import MAX_LIFETIME_S
from kvrelay.common.net.addresses import is_loopback
from kvrelay.common.net.http import has_bearer_key
from kvrelay.router.api.body_reader import BodyReader, read_body
from kvrelay.router.api.errors import HttpError
from kvrelay.router.api.replies import Json
from kvrelay.router.dispatch.explain import explain_routing
from kvrelay.router.dispatch.worker_selector import WorkerSelector
from kvrelay.router.observability.worker_report import describe_worker
from kvrelay.router.request.body.bodies import ChatBody, CompletionBody, JsonBody
from kvrelay.router.request.parser import RequestParser
from kvrelay.router.routing.prompt import HashedPrompt
from kvrelay.router.teams.directory import TeamDirectory
from kvrelay.router.workers.base import FaultSpec
from kvrelay.router.workers.discovery import WorkerDiscovery
from kvrelay.router.workers.handle import WorkerHandle
from kvrelay.router.workers.http.url import parse_worker_address
from kvrelay.router.workers.registry import WorkerRegistry
from kvrelay.router.workers.role_switch import switch_role

Count = Annotated[int, Field(ge=0, lt=2**31)]

# How the names of the headers that browsers and proxies add begin.
_RELAY_HEADERS = ("origin", "forwarded", "x-forwarded-", "x-real-ip", "via", "cf-connecting-ip")


def _is_relayed(request: Request) -> bool:
    """Whether a browser or a proxy sent the request. Both can connect from loopback for others."""
    is_plain_nginx = request.scope["http_version"] == "1.0"  # By default, nginx adds no header.
    return is_plain_nginx or any(name.startswith(_RELAY_HEADERS) for name in request.headers)


class _AdminBody(JsonBody):
    """An admin route's body. Unlike in OpenAI's routes, an unknown field is an error."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class AddWorkerBody(_AdminBody):
    """The body of `POST /workers`."""

    role: Literal["prefill", "decode"]
    address: str


class DrainBody(_AdminBody):
    """The body of `POST /workers/NAME/drain`."""

    timeout_s: float | None = Field(None, ge=0, le=86400)
    undo: bool = False
    force: bool = False


class RoleBody(_AdminBody):
    """The body of `POST /workers/NAME/role`."""

    role: Literal["prefill", "decode"]


class ScaleBody(_AdminBody):
    """The body of `POST /scale`: the number of workers wanted in each role."""

    prefill: int | None = Field(None, ge=0, le=256)
    decode: int | None = Field(None, ge=1, le=256)


class FaultBody(_AdminBody):
    """The body of `POST /workers/NAME/faults`."""

    point: str
    action: str
    times: Count = 1
    skip: Count = 0
    delay_s: float = 0
    spare_pages: Count = 0
    rank: Count = 0
    request_prefix: str = Field("", max_length=128)
    lifetime_s: float = Field(60, gt=0, le=MAX_LIFETIME_S)


class _ExplainBody(JsonBody):
    """Just enough of the body of `POST /explain` to tell a chat from a completion, and whose."""

    messages: object = None
    team: str | None = None


class AdminRoutes:
    """The admin routes. They need --admin-key, or without one a caller on the router's host."""

    def __init__(
        self,
        registry: WorkerRegistry,
        discovery: WorkerDiscovery,
        selector: WorkerSelector,
        body_reader: BodyReader,
        parser: RequestParser,
        teams: TeamDirectory,
        admin_key: str | None,
    ) -> None:
        # Sets a role's number of workers. Only `kvrelay serve`, which starts workers, provides it.
        self.scale_role: Callable[[str, int], Awaitable[None]] | None = None
        self._registry = registry
        self._discovery = discovery
        self._selector = selector
        self._body_reader = body_reader
        self._parser = parser
        self._teams = teams
        self._admin_key = admin_key

    def routes(self) -> APIRouter:
        routes = APIRouter(dependencies=[Depends(self._check_caller)])
        routes.post("/workers")(self._add_worker)
        routes.delete("/workers/{name}")(self._remove_worker)
        routes.post("/workers/{name}/drain")(self._drain)
        routes.post("/workers/{name}/role")(self._switch_role)
        routes.post("/workers/{name}/faults")(self._arm_fault)
        routes.delete("/workers/{name}/faults")(self._clear_faults)
        routes.get("/holdings")(self._holdings)
        routes.post("/explain")(self._explain)
        routes.post("/scale")(self._scale)
        routes.post("/flush_cache")(self._flush_cache)
        return routes

    async def _check_caller(self, request: Request) -> None:
        """Raise unless the caller has the admin key or, if none is set, is a local program."""
        if self._admin_key:
            authorization = request.headers.get("authorization", "").encode("latin-1")
            if not has_bearer_key(authorization, [self._admin_key]):
                raise HttpError(401, "this route needs the router's --admin-key")
            return
        if _is_relayed(request) or not request.client or not is_loopback(request.client.host):
            raise HttpError(
                403, "only programs on the router's host may do this without --admin-key"
            )

    async def _add_worker(self, request: Request) -> Json:
        body = AddWorkerBody.parse(await read_body(request))
        try:
            address = parse_worker_address(body.role, body.address)
        except ValueError as error:
            raise InvalidRequestError(str(error), "address") from None
        added = await self._discovery.add(body.role, address)
        return {"workers": list(map(describe_worker, added))}

    async def _remove_worker(self, name: str, force: str = "false") -> Json:
        if force not in ("true", "false"):
            raise InvalidRequestError("force must be true or false", "force")
        worker = self._registry.find(name)
        async with self._registry.last_decode_lock:
            if force == "false":
                await self._refuse_last_decode(worker)
            self._registry.remove(worker)
        await worker.removed.wait()  # This takes the drain timeout at most.
        return {"removed": worker.id}

    async def _drain(self, name: str, request: Request) -> Json:
        body, worker = DrainBody.parse(await read_body(request) or b"{}"), self._registry.find(name)
        async with self._registry.last_decode_lock:
            if not (body.undo or body.force):
                await self._refuse_last_decode(worker)
            timeout_s = await worker.connection.drain(body.timeout_s, undo=body.undo)
            await self._registry.refresh([worker])
        return {"worker": describe_worker(worker), "timeout_s": timeout_s}

    async def _switch_role(self, name: str, request: Request) -> Json:
        body, worker = RoleBody.parse(await read_body(request)), self._registry.find(name)
        await switch_role(self._registry, worker, body.role)
        return {"worker": describe_worker(worker)}

    async def _refuse_last_decode(self, worker: WorkerHandle) -> None:
        """Raise if `worker` is the only ready decode worker.

        A decode worker counts even if no prefill worker can send it KV, because it can compute
        prompts itself.
        """
        if worker.role != "decode":
            return
        await self._registry.refresh()  # Another router may have drained the other workers.
        ready = [w for w in self._registry.workers if w.role == "decode" and w.status == "ready"]
        if ready == [worker]:
            raise InvalidRequestError(
                f"{worker.id} is the last decode worker that is ready, so no request "
                "could be served. Add another first, or give --force.",
                "force",
            )

    async def _arm_fault(self, name: str, request: Request) -> Json:
        body, worker = FaultBody.parse(await read_body(request)), self._registry.find(name)
        await worker.connection.arm_fault(FaultSpec(**body.model_dump()))
        return {"armed": worker.id}

    async def _clear_faults(self, name: str) -> Json:
        worker = self._registry.find(name)
        await worker.connection.clear_faults()
        return {"cleared": worker.id}

    async def _holdings(self, request_prefix: str = "") -> Json:
        """Report what the requests with this id prefix still hold on each worker, to find leaks.

        The key "claims" counts those requests' jobs that this router still has open on the worker.
        """

        async def describe(worker: WorkerHandle) -> Json:
            held = await worker.connection.get_holdings(request_prefix)
            return {"id": worker.id, **asdict(held), "claims": worker.count_jobs(request_prefix)}

        return {"workers": await asyncio.gather(*map(describe, self._workers_up()))}

    async def _explain(self, request: Request) -> Json:
        def first_prompt(data: bytes) -> HashedPrompt:
            explained = _ExplainBody.parse(data)
            body = (CompletionBody if explained.messages is None else ChatBody).parse(data)
            body.max_tokens = body.max_tokens or 1
            team = self._teams.team_named(explained.team)
            return self._parser.parse("explain", body, team=team).prompts[0].hashed

        prompt = await self._body_reader.read_and_parse(request, first_prompt)
        await self._registry.refresh()
        workers = explain_routing(prompt, self._registry, self._selector)
        # A hashed prompt leaves out its last token.
        return {"prompt_tokens": prompt.num_tokens + 1, "workers": workers}

    async def _scale(self, request: Request) -> Json:
        counts = ScaleBody.parse(await read_body(request)).model_dump(exclude_none=True)
        if not self.scale_role:
            raise InvalidRequestError(
                "only `kvrelay serve` starts workers. Use `kvrelay-router workers add`."
            )
        for role, count in counts.items():
            await self.scale_role(role, count)
        return {"workers": list(map(describe_worker, self._registry.workers))}

    async def _flush_cache(self, worker: str | None = None) -> Json:
        workers = self._workers_up() if worker is None else [self._registry.find(worker)]
        await asyncio.gather(*(each.flush_cache() for each in workers))
        await self._registry.refresh(workers)
        return {"flushed": [each.id for each in workers]}

    def _workers_up(self) -> list[WorkerHandle]:
        return [worker for worker in self._registry.workers if worker.is_up]
