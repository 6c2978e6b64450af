"""Runs one drill, and judges it."""

import asyncio
import contextlib
import time
from collections.abc import Collection
from dataclasses import asdict
from itertools import pairwise

from kvrelay.common.errors import KvrelayError
from kvrelay.drills.endpoint import EndpointClient
from kvrelay.drills.faults.catalog import Drill
from kvrelay.drills.faults.context import CheckFailedError, DrillCheck, DrillContext, Json
from kvrelay.drills.faults.own_cluster import OwnCluster
from kvrelay.drills.faults.traffic import NUM_KINDS, OUTPUT_TOKENS, PROMPT_TOKENS, DrillRequest

STALL_S = 0.5
_WATCH_INTERVAL_S = 0.2
_EXACT = "tokens, text and usage, with those of the same requests before any fault"
_INEXACT = (
    "only the number of tokens and the usage: with these kernels, shapes and dtype, a token "
    "depends on the batch or the worker that made it"
)


class DrillRunner:
    def __init__(
        self,
        endpoint: EndpointClient,
        own: OwnCluster | None,
        targets: Collection[str],
        force: bool,
        timeout_s: float,
    ) -> None:
        self.compared = _EXACT
        self._endpoint = endpoint
        self._own = own
        self._targets = targets
        self._force = force
        self._timeout_s = timeout_s
        self._references: list[DrillRequest] = []

    async def record_references(self) -> None:
        scene = self.new_scene()
        up = [worker for worker in (await scene.look()).values() if worker["state"] == "ready"]
        tuned = all(
            worker["kernels"] in ("avx512bf16", "avx512", "avx2", "portable") for worker in up
        )
        alike = len({(worker["kernels"], worker["tp_size"]) for worker in up}) == 1
        precise = {worker["dtype"] for worker in up} == {"float32"}
        selections = {_lossy_top_k(worker) for worker in up if worker["role"] == "decode"}
        if len(selections) > 1 or not (precise or (alike and tuned)):
            self.compared = _INEXACT
        self._references = [scene.traffic.new(kind) for kind in range(NUM_KINDS)]
        await asyncio.gather(*map(scene.traffic.send, self._references))
        if error := next((each.error for each in self._references if each.error), None):
            raise KvrelayError(f"a request failed before any fault: {error}")

    def new_scene(self) -> DrillContext:
        return DrillContext(self._endpoint, self._own, self._timeout_s)

    async def run(self, drill: Drill, linger_until_s: float = 0) -> Json:
        """The load goes on at least until `time.monotonic` reaches `linger_until_s`."""
        scene, victims = self.new_scene(), []
        watching = asyncio.create_task(_watch(scene))
        try:
            try:
                victims = await self._cast(scene, drill)
                await drill.script(scene, victims)
            except CheckFailedError:
                pass
            except KvrelayError as error:
                scene.checks.append(DrillCheck("the drill ran", False, str(error)))
            finally:
                await asyncio.shield(scene.undo())
            if (left_s := linger_until_s - time.monotonic()) > 0:
                scene.traffic.preferred = ()
                scene.traffic.start()
                await asyncio.sleep(left_s)
            await scene.traffic.finish(self._timeout_s)
            scene.checks.append(DrillCheck("the fault fired", scene.fired))
            scene.checks += [
                *self._judge_requests(scene.traffic.exchanges),
                await _judge_leaks(scene),
            ]
        finally:
            watching.cancel()
            await scene.traffic.finish(0)
        return _result(drill, victims, scene) | {"counts_only": self.compared != _EXACT}

    async def _cast(self, scene: DrillContext, drill: Drill) -> list[str]:
        """Picks the victims, and steers the load to them and to one worker of the other role."""
        if self._own:  # An earlier drill may have failed before its victim was back.
            await scene.eventually(
                lambda: all(w["state"] == "ready" for w in scene.workers.values())
            )
        workers = await scene.look()
        victims = drill.victims(workers, self._targets, self._force)
        partners = [
            name
            for name, worker in workers.items()
            if worker["state"] == "ready" and worker["role"] != workers[victims[0]]["role"]
        ]
        partners.sort(key=lambda name: name not in self._targets)
        scene.traffic.preferred = [*victims, *partners[:1]]
        return victims

    def _judge_requests(self, exchanges: list[DrillRequest]) -> list[DrillCheck]:
        wanted = [each for each in exchanges if not each.doomed]
        lost = [f"{e.id}: {e.error or 'it never ended'}" for e in wanted if e.error or not e.usage]
        wrong = [f"{each.id}: {fault}" for each in exchanges if (fault := self._difference(each))]
        exact = self.compared == _EXACT
        claim = "the output equals the reference" if exact else "the token counts are right"
        return [
            DrillCheck("every request finished", bool(wanted) and not lost, _first_of(lost)),
            DrillCheck(claim, not wrong, _first_of(wrong)),
        ]

    def _difference(self, exchange: DrillRequest) -> str | None:
        reference, tokens = self._references[exchange.kind], exchange.tokens
        if self.compared == _EXACT:
            for index, (token, right) in enumerate(zip(tokens, reference.tokens, strict=False)):
                if token != right:
                    return f"token {index} is {token}, not {right}"
        if exchange.usage is None:
            return None
        if (len(tokens), exchange.usage) != (OUTPUT_TOKENS, (PROMPT_TOKENS, OUTPUT_TOKENS)):
            return f"it has {len(tokens)} tokens, and its usage is {exchange.usage}"
        if self.compared == _EXACT and exchange.text != reference.text:
            return "its tokens are right, but its text is not"
        return None


def _lossy_top_k(worker: Json) -> int | None:
    sparse = worker["hisparse"]
    return sparse["top_k"] if sparse and sparse["selector"] == "quest" else None


async def _watch(scene: DrillContext) -> None:
    while True:
        with contextlib.suppress(KvrelayError):
            await scene.look()
        await asyncio.sleep(_WATCH_INTERVAL_S)


async def _judge_leaks(scene: DrillContext) -> DrillCheck:
    """On a live cluster, only what the drill's own requests hold can be told from honest work."""
    left: dict[str, object] = {}

    async def is_clean() -> bool:
        left.clear()
        try:
            left.update(await scene.holdings())
        except KvrelayError as error:
            left["no answer"] = error
        if scene.own:
            left.update(_in_use(scene))
        return not left

    try:
        await scene.eventually(is_clean)
    except KvrelayError as error:
        left["no answer"] = error
    return DrillCheck(
        "nothing leaked", not left, ", ".join(f"{name}: {n}" for name, n in left.items())
    )


def _in_use(scene: DrillContext) -> dict[str, int]:
    counts = {"the router's requests": scene.router["requests"]}
    for name, worker in scene.workers.items():
        figures = {f"load {key}": n for key, n in worker["load"].items()}
        figures["expected pages"] = worker["index"]["expected_pages"]
        if worker["state"] == "ready":
            figures |= {key: worker[key] for key in ("running", "waiting", "rooms")}
            figures |= {f"{key} pages": worker["pages"][key] for key in ("held", "quarantined")}
            figures["held device pages"] = (worker["hisparse"] or {}).get("held_device_pages", 0)
        counts |= {f"{name} {key}": n for key, n in figures.items()}
    return {key: n for key, n in counts.items() if n}


def _first_of(problems: list[str]) -> str:
    return "".join(problems[:1]) + (f" (and {len(problems) - 1} more)" if problems[1:] else "")


def _result(drill: Drill, victims: list[str], scene: DrillContext) -> Json:
    def at(time_s: float) -> float:
        return round(time_s - scene.start_s, 3)

    exchanges = scene.traffic.exchanges
    requests = [
        {
            "id": each.id,
            "start_s": at(each.start_s),
            "first_token_s": at(each.arrivals_s[0]) if each.arrivals_s else None,
            "end_s": at(each.end_s or time.monotonic()),
            "stalls_s": [[at(a), at(b)] for a, b in pairwise(each.arrivals_s) if b - a >= STALL_S],
            "tokens": len(each.tokens),
            "outcome": "cut short" if each.doomed else "finished" if each.usage else "lost",
            "error": each.error,
        }
        for each in exchanges
    ]
    gaps_s = [each.longest_gap_s for each in exchanges if not each.doomed]
    ttfts_s = [each.arrivals_s[0] - each.start_s for each in exchanges if each.arrivals_s]
    return {
        "name": drill.name,
        "passed": all(check.passed for check in scene.checks),
        "fired": scene.fired,
        "victims": victims,
        "duration_s": at(time.monotonic()),
        "longest_stall_s": round(max(gaps_s, default=0), 3),
        "longest_ttft_s": round(max(ttfts_s, default=0), 3),
        "rss_bytes": {"router": scene.router.get("rss_bytes", 0)}
        | {name: worker["rss_bytes"] for name, worker in scene.workers.items()},
        "checks": [asdict(check) for check in scene.checks],
        "moments": [{**asdict(each), "time_s": at(each.time_s)} for each in scene.moments],
        "requests": requests,
    }
