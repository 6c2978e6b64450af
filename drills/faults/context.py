"""What a drill's script acts through: the cluster's admin routes, its load and its checks."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any

from kvrelay.common.errors import KvrelayError
from kvrelay.common.faults import MAX_DELAY_S
from kvrelay.drills.endpoint import EndpointClient
from kvrelay.drills.faults.own_cluster import OwnCluster
from kvrelay.drills.faults.traffic import DrillRequest, DrillTraffic, prompt_of

Json = dict[str, Any]
_POLL_S = 0.1


class CheckFailedError(Exception):
    """Ends a script. The check has been recorded."""


@dataclass(frozen=True)
class DrillCheck:
    name: str
    passed: bool
    detail: str = ""


@dataclass(frozen=True)
class TimelineEvent:
    time_s: float
    kind: str  # "fault", "note", or the state that `worker` has entered.
    text: str
    worker: str | None = None


@dataclass(frozen=True)
class ArmedFault:
    worker: str
    name: str  # POINT:ACTION
    before: Json  # The worker's entry in /cluster.


class DrillContext:
    def __init__(self, endpoint: EndpointClient, own: OwnCluster | None, timeout_s: float) -> None:
        self.endpoint = endpoint
        self.own = own
        self.timeout_s = timeout_s
        self.traffic = DrillTraffic(endpoint, f"drill-{secrets.token_hex(4)}-")
        self.start_s = time.monotonic()
        self.checks: list[DrillCheck] = []
        self.moments: list[TimelineEvent] = []
        self.workers: dict[str, Json] = {}
        self.router: Json = {}
        self.fired = False
        self._struck: set[str] = set()
        self._looked_s = 0.0

    async def look(self) -> dict[str, Json]:
        asked_s = time.monotonic()
        cluster = await self.endpoint.get("/cluster")
        if asked_s > self._looked_s:
            self._looked_s = asked_s
            for worker in cluster["workers"]:
                if worker["state"] != self.workers.get(worker["id"], {}).get("state"):
                    cause = (
                        worker["last_error"] if worker["state"] in ("unreachable", "dead") else None
                    )
                    self.note(cause or "", worker["state"], worker["id"])
            self.workers = {worker["id"]: worker for worker in cluster["workers"]}
            self.router = cluster["router"]
        return self.workers

    def note(self, text: str, kind: str = "note", worker: str | None = None) -> None:
        self.moments.append(TimelineEvent(time.monotonic(), kind, text, worker))

    def check(self, name: str, passed: object, detail: str = "") -> None:
        """Ends the script unless it passed."""
        self.checks.append(DrillCheck(name, bool(passed), "" if passed else detail))
        if not passed:
            raise CheckFailedError

    async def eventually(
        self, condition: Callable[[], object | Awaitable[object]], timeout_s: float | None = None
    ) -> bool:
        deadline_s = time.monotonic() + (timeout_s or self.timeout_s)
        while True:
            await self.look()
            result = condition()
            if await result if isinstance(result, Awaitable) else result:
                return True
            if time.monotonic() > deadline_s:
                return False
            await asyncio.sleep(_POLL_S)

    async def expect(self, name: str, condition: Callable[[], object | Awaitable[object]]) -> None:
        self.check(name, await self.eventually(condition), f"not within {self.timeout_s:g} s")

    async def arm(self, worker: str, point: str, action: str, **options: Any) -> ArmedFault:
        """Where a point serves requests, only the drill's own set it off."""
        before = (await self.look())[worker]
        body = {"request_prefix": self.traffic.prefix, "lifetime_s": self.lifetime_s, **options}
        self._struck.add(worker)
        path = f"/workers/{worker}/faults"
        await self.endpoint.call("POST", path, {"point": point, "action": action, **body})
        self.note(f"armed {point}:{action}", worker=worker)
        return ArmedFault(worker, f"{point}:{action}", before)

    @property
    def lifetime_s(self) -> float:
        return min(self.timeout_s, MAX_DELAY_S)

    async def expect_firing(self, armed: ArmedFault, *, at_s: float | None = None) -> None:
        """`at_s` is when it was seen to strike, if it could be confirmed only later."""

        def has_fired() -> bool:
            now, before, name = self.workers[armed.worker], armed.before, armed.name
            if name.endswith((":kill", ":restart")):  # Its counters go with it.
                gone = now["state"] not in ("ready", "draining")
                return gone or now["incarnation"] != before["incarnation"]
            return bool(now["faults_fired"].get(name, 0) > before["faults_fired"].get(name, 0))

        await self.expect(f"{armed.name} fired on {armed.worker}", has_fired)
        self.note_fault(armed.name, armed.worker)
        if at_s:
            self.moments[-1] = replace(self.moments[-1], time_s=at_s)

    def note_fault(self, text: str, worker: str | None = None) -> None:
        self.fired = True
        self.note(text, "fault", worker)

    @property
    def failovers(self) -> int:
        return int(self.router["totals"]["failovers"])

    async def expect_failover(self, before: int) -> None:
        await self.expect("requests failed over", lambda: self.failovers > before)

    async def overlap(
        self, worker: str, exchange: DrillRequest, via: EndpointClient | None = None
    ) -> int:
        """The tokens of a request's prompt that the router credits to a worker."""
        body = {"prompt": prompt_of(exchange.kind), "cache_salt": exchange.salt}
        rows = (await (via or self.endpoint).call("POST", "/explain", body))["workers"]
        return sum(next(row for row in rows if row["id"] == worker)["overlap_tokens"].values())

    async def holdings(self) -> dict[str, int]:
        """What the drill's own requests hold, where that is not nothing."""
        reply = await self.endpoint.get(f"/holdings?request_prefix={self.traffic.prefix}")
        return {
            f"{worker['id']} {name}": count
            for worker in reply["workers"]
            for name, count in worker.items()
            if name != "id" and count
        }

    async def holds_nothing(self) -> bool:
        return not await self.holdings()

    async def clear(self, worker: str) -> None:
        await self.endpoint.call("DELETE", f"/workers/{worker}/faults")
        self._struck.discard(worker)

    async def undo(self) -> None:
        """A worker that cannot be reached has no faults left, or they expire by themselves."""

        async def attempt(worker: str) -> None:
            with contextlib.suppress(KvrelayError):
                await self.clear(worker)

        await asyncio.gather(*map(attempt, list(self._struck)))
