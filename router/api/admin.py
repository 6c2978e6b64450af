"""The operators' routes: workers, drains, faults and explanations."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Request
from pydantic import ConfigDict, Field

from kvrelay.common.errors import InvalidRequestError
from kvrelay.common.faults import MAX_LIFETIME_S
from kvrelay.common.net.addresses import is_loopback, split_address
from kvrelay.common.net.http import has_bearer_key
from kvrelay.proto import worker_pb2 as pb
from kvrelay.router.api.body_reader import read_body
from kvrelay.router.api.completions import CompletionHandler
from kvrelay.router.api.replies import HttpError, Json
from kvrelay.router.dispatch.worker_selector import WorkerSelector
from kvrelay.router.observability.worker_report import describe_worker, explain
from kvrelay.router.request.bodies import ChatBody, CompletionBody, JsonBody
from kvrelay.router.routing.prompt import HashedPrompt
from kvrelay.router.workers.discovery import WorkerDiscovery
from kvrelay.router.workers.handle import WorkerHandle
from kvrelay.router.workers.registry import WorkerRegistry

Count = Annotated[int, Field(ge=0, lt=2**31)]
_QUICK_TIMEOUT_S = 10


class _Strict(JsonBody):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class AddWorkerBody(_Strict):
    role: Literal["prefill", "decode"]
    address: str


class DrainBody(_Strict):
    timeout_s: float | None = Field(None, ge=0, le=86400)
    undo: bool = False
    force: bool = False


class ScaleBody(_Strict):
    prefill: int | None = Field(None, ge=0, le=256)
    decode: int | None = Field(None, ge=1, le=256)


class FaultBody(_Strict):
    point: str
    action: str
    times: Count = 1
    skip: Count = 0
    delay_s: float = 0
    spare_pages: Count = 0
    rank: Count = 0
    request_prefix: str = Field("", max_length=128)
    lifetime_s: float = Field(60, gt=0, le=MAX_LIFETIME_S)


class _Either(JsonBody):
    messages: object = None


class AdminRoutes:
    def __init__(
        self,
        registry: WorkerRegistry,
        discovery: WorkerDiscovery,
        routing: WorkerSelector,
        completions: CompletionHandler,
        key: str | None,
    ) -> None:
        self.scale_role: Callable[[str, int], Awaitable[None]] | None = None  # By a controller.
        self._registry = registry
        self._discovery = discovery
        self._routing = routing
        self._completions = completions
        self._key = key
        # Without the lock, two drains or removals could each count on the other's worker.
        self._one_leaves_at_a_time = asyncio.Lock()

    def routes(self) -> APIRouter:
        guarded = APIRouter(dependencies=[Depends(self._check_caller)])
        guarded.post("/workers")(self._add)
        guarded.delete("/workers/{name}")(self._remove)
        guarded.post("/workers/{name}/drain")(self._drain)
        guarded.post("/workers/{name}/faults")(self._arm)
        guarded.delete("/workers/{name}/faults")(self._clear_faults)
        guarded.get("/holdings")(self._holdings)
        guarded.post("/explain")(self._explain)
        guarded.post("/scale")(self._scale)
        guarded.post("/flush_cache")(self._flush_cache)
        return guarded

    async def _check_caller(self, request: Request) -> None:
        given = request.headers.get("authorization", "").encode("latin-1")
        if self._key and not has_bearer_key(given, [self._key]):
            raise HttpError(401, "this route needs the router's --admin-key")
        # A web page in a local browser, and a local proxy, also connect from loopback.
        relayed = {"origin", "forwarded", "x-forwarded-for"}.intersection(request.headers)
        if not self._key and (
            relayed or not request.client or not is_loopback(request.client.host)
        ):
            raise HttpError(
                403, "only programs on the router's host may do this without --admin-key"
            )

    async def _add(self, request: Request) -> Json:
        body = AddWorkerBody.parse(await read_body(request))
        try:
            host, port = split_address(body.address)
        except ValueError as error:
            raise InvalidRequestError(str(error), "address") from None
        return {
            "workers": list(map(describe_worker, await self._discovery.add(body.role, host, port)))
        }

    async def _remove(self, name: str, force: str = "false") -> Json:
        if force not in ("true", "false"):
            raise InvalidRequestError("force must be true or false", "force")
        worker = self._registry.find(name)
        async with self._one_leaves_at_a_time:
            if force == "false":
                await self._refuse_last_decode(worker)
            self._registry.remove(worker)
        await worker.removed.wait()  # For the drain timeout at most.
        return {"removed": worker.id}

    async def _drain(self, name: str, request: Request) -> Json:
        body, worker = DrainBody.parse(await read_body(request) or b"{}"), self._registry.find(name)
        drain = pb.DrainRequest(timeout_s=body.timeout_s, undo=body.undo)
        async with self._one_leaves_at_a_time:
            if not (body.undo or body.force):
                await self._refuse_last_decode(worker)
            reply = await worker.call("Drain", drain, _QUICK_TIMEOUT_S)
            await self._registry.refresh([worker])
        return {"worker": describe_worker(worker), "timeout_s": reply.timeout_s}

    async def _refuse_last_decode(self, worker: WorkerHandle) -> None:
        """Any other ready decode worker will do: one with no prefill partner prefills by itself."""
        if worker.role != "decode":
            return
        await self._registry.refresh()  # Another router may have drained the others.
        ready = [w for w in self._registry.workers if w.role == "decode" and w.status == "ready"]
        if ready == [worker]:
            raise InvalidRequestError(
                f"{worker.id} is the last decode worker that is ready, so no request "
                "could be served. Add another first, or give --force.",
                "force",
            )

    async def _arm(self, name: str, request: Request) -> Json:
        body, worker = FaultBody.parse(await read_body(request)), self._registry.find(name)
        await worker.call("ArmFault", pb.FaultRequest(**body.model_dump()), _QUICK_TIMEOUT_S)
        return {"armed": worker.id}

    async def _clear_faults(self, name: str) -> Json:
        worker = self._registry.find(name)
        await worker.end_pause()
        await worker.call("ClearFaults", pb.ClearRequest(), _QUICK_TIMEOUT_S)
        return {"cleared": worker.id}

    async def _holdings(self, request_prefix: str = "") -> Json:
        async def of(worker: WorkerHandle) -> Json:
            held = await worker.call(
                "GetHoldings", pb.HoldingsRequest(request_prefix=request_prefix)
            )
            counts = {field.name: getattr(held, field.name) for field in held.DESCRIPTOR.fields}
            return {"id": worker.id, **counts, "claims": worker.count_jobs(request_prefix)}

        return {"workers": await asyncio.gather(*map(of, self._up()))}

    async def _explain(self, request: Request) -> Json:
        def first_prompt(data: bytes) -> HashedPrompt:
            kind = CompletionBody if _Either.parse(data).messages is None else ChatBody
            body = kind.parse(data)
            body.max_tokens = body.max_tokens or 1
            return self._completions.orders.make("explain", body).groups[0].prompt

        prompt = await self._completions.intake.take(request, first_prompt)
        await self._registry.refresh()
        workers = explain(prompt, self._registry, self._routing)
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
        workers = self._up() if worker is None else [self._registry.find(worker)]
        await asyncio.gather(*(each.call("FlushCache", pb.FlushRequest()) for each in workers))
        await self._registry.refresh(workers)
        return {"flushed": [each.id for each in workers]}

    def _up(self) -> list[WorkerHandle]:
        return [worker for worker in self._registry.workers if worker.is_up]
