"""`DrillContext`, through which a drill's script arms faults, sends load and records checks.

To *arm* a fault is to tell a worker to perform an action, such as "kill", when it next reaches a
named point in its code, such as "step". The fault then *fires*. common/faults.py lists the points
and their actions.
"""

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
    """Ends a drill's script after a failed check, which has been recorded already."""


@dataclass(frozen=True)
class DrillCheck:
    """A claim about the cluster's behaviour in a drill, and whether it held."""

    name: str
    passed: bool
    detail: str = ""


@dataclass(frozen=True)
class TimelineEvent:
    """Something that happened during a drill, for the report's timeline."""

    time_s: float
    kind: str  # "fault", "note", or the state that `worker` has entered.
    text: str
    worker: str | None = None


@dataclass(frozen=True)
class ArmedFault:
    """A fault that a drill has armed on a worker."""

    worker: str
    name: str  # POINT:ACTION
    before: Json  # The worker's entry in `GET /cluster`, just before the fault was armed.


class DrillContext:
    """One run of one drill: its view of the cluster, its load, and what it has recorded."""

    def __init__(self, endpoint: EndpointClient, own: OwnCluster | None, timeout_s: float) -> None:
        self.endpoint = endpoint
        # The cluster that the drill started. None if it was already running, and so has other
        # clients.
        self.own = own
        self.timeout_s = timeout_s
        self.traffic = DrillTraffic(endpoint, f"drill-{secrets.token_hex(4)}-")
        self.start_s = time.monotonic()
        self.checks: list[DrillCheck] = []
        self.timeline: list[TimelineEvent] = []
        self.workers: dict[str, Json] = {}  # By id, as of the last `refresh`.
        self.router: Json = {}
        self.fired = False  # Whether the drill's fault was seen to happen.
        # For each model that a request may be answered by: one reference output of each kind.
        self.references: list[list[DrillRequest]] = []
        self.compares_tokens = True  # False if this cluster's tokens are not reproducible.
        self._armed_workers: set[str] = set()
        self._refreshed_s = 0.0

    async def refresh(self) -> dict[str, Json]:
        """Fetch `GET /cluster`, record the workers' changes of state, and return the workers."""
        asked_s = time.monotonic()
        cluster = await self.endpoint.get("/cluster")
        if asked_s > self._refreshed_s:  # Concurrent calls may be answered out of order.
            self._refreshed_s = asked_s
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
        """Add an event to the timeline."""
        self.timeline.append(TimelineEvent(time.monotonic(), kind, text, worker))

    def check(self, name: str, passed: object, detail: str = "") -> None:
        """Record a check. If it failed, end the script with `CheckFailedError`."""
        self.checks.append(DrillCheck(name, bool(passed), "" if passed else detail))
        if not passed:
            raise CheckFailedError

    async def eventually(
        self, condition: Callable[[], object | Awaitable[object]], timeout_s: float | None = None
    ) -> bool:
        """Refresh the view of the cluster until `condition` holds. Return False on a timeout."""
        deadline_s = time.monotonic() + (timeout_s or self.timeout_s)
        while True:
            await self.refresh()
            result = condition()
            if await result if isinstance(result, Awaitable) else result:
                return True
            if time.monotonic() > deadline_s:
                return False
            await asyncio.sleep(_POLL_S)

    async def expect(self, name: str, condition: Callable[[], object | Awaitable[object]]) -> None:
        """Record a check that passes if `condition` comes to hold within the timeout."""
        self.check(name, await self.eventually(condition), f"not within {self.timeout_s:g} s")

    async def arm(self, worker: str, point: str, action: str, **options: Any) -> ArmedFault:
        """Arm a fault. At a point that handles requests, only the drill's requests fire it.

        `options` are further keys of the body of `POST /workers/ID/faults`.
        """
        before = (await self.refresh())[worker]
        body = {"request_prefix": self.traffic.prefix, "lifetime_s": self.lifetime_s, **options}
        self._armed_workers.add(worker)
        path = f"/workers/{worker}/faults"
        await self.endpoint.call("POST", path, {"point": point, "action": action, **body})
        self.note(f"armed {point}:{action}", worker=worker)
        return ArmedFault(worker, f"{point}:{action}", before)

    @property
    def lifetime_s(self) -> float:
        """How long an armed fault lasts if the drill is killed before it can clear the fault."""
        return min(self.timeout_s, MAX_DELAY_S)

    async def expect_firing(self, armed: ArmedFault, *, at_s: float | None = None) -> None:
        """Check that the fault fires, and put it on the timeline.

        Give `at_s`, the time of the firing, if the worker could confirm the fault only later.
        """

        def has_fired() -> bool:
            now, before, name = self.workers[armed.worker], armed.before, armed.name
            # The worker's counters die with its process, so look for an outage or for a new
            # `incarnation`, the random id that a worker takes at each start.
            if name.endswith((":kill", ":restart")):
                gone = now["state"] not in ("ready", "draining")
                return gone or now["incarnation"] != before["incarnation"]
            return bool(now["faults_fired"].get(name, 0) > before["faults_fired"].get(name, 0))

        await self.expect(f"{armed.name} fired on {armed.worker}", has_fired)
        self.note_fault(armed.name, armed.worker)
        if at_s:
            self.timeline[-1] = replace(self.timeline[-1], time_s=at_s)

    def note_fault(self, text: str, worker: str | None = None) -> None:
        """Record that the drill's fault has happened."""
        self.fired = True
        self.note(text, "fault", worker)

    @property
    def failovers(self) -> int:
        return int(self.router["totals"]["failovers"])

    async def expect_failover(self, before: int) -> None:
        await self.expect("requests failed over", lambda: self.failovers > before)

    async def overlap(
        self, worker: str, request: DrillRequest, via: EndpointClient | None = None
    ) -> int:
        """How many tokens of a request's prompt the router believes a worker has cached."""
        body = {"prompt": prompt_of(request.kind), "cache_salt": request.salt}
        rows = (await (via or self.endpoint).call("POST", "/explain", body))["workers"]
        return sum(next(row for row in rows if row["id"] == worker)["overlap_tokens"].values())

    async def holdings(self) -> dict[str, int]:
        """The nonzero counts of what the drill's own requests still hold on each worker."""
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
        """Disarm all faults on a worker, and end any pause or delay there."""
        await self.endpoint.call("DELETE", f"/workers/{worker}/faults")
        self._armed_workers.discard(worker)

    async def undo(self) -> None:
        """Clear the faults of every worker on which this drill armed one.

        Errors are ignored: an unreachable worker has lost its faults, or they expire by themselves.
        """

        async def try_to_clear(worker: str) -> None:
            with contextlib.suppress(KvrelayError):
                await self.clear(worker)

        await asyncio.gather(*map(try_to_clear, list(self._armed_workers)))
