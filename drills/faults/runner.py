"""Runs one drill, and judges whether the cluster came through it.

A drill injects one kind of fault into the workers that are its *victims*. Each request's output is
then compared with a *reference*: the output of the same request before any fault.
"""

import asyncio
import contextlib
import time
from collections.abc import Collection
from dataclasses import asdict
from itertools import pairwise

from kvrelay.common.config.settings import INSTRUCTION_SET_NAMES
from kvrelay.common.errors import KvrelayError
from kvrelay.drills.endpoint import EndpointClient
from kvrelay.drills.faults.catalog import Drill
from kvrelay.drills.faults.context import CheckFailedError, DrillCheck, DrillContext, Json
from kvrelay.drills.faults.own_cluster import OwnCluster
from kvrelay.drills.faults.traffic import NUM_KINDS, OUTPUT_TOKENS, PROMPT_TOKENS, DrillRequest

STALL_S = 0.5  # A gap of this length between two tokens shows on the timeline as a stall.
_WATCH_INTERVAL_S = 0.2
# The report's two descriptions of what was compared with the reference outputs.
_EXACT = "tokens, text and usage, with those of the same requests before any fault"
_INEXACT = (
    "only the number of tokens and the usage: with these kernels, shapes and dtype, a token "
    "depends on the batch or the worker that made it"
)


class DrillRunner:
    """Runs drills on one cluster. Call `record_references` first, then `run` for each drill."""

    def __init__(
        self,
        endpoint: EndpointClient,
        own: OwnCluster | None,
        targets: Collection[str],
        force: bool,
        timeout_s: float,
    ) -> None:
        """`own` is the cluster that `kvrelay drill` started, or None for one given by --url.

        `targets` are the ids of the workers that may be victims, or empty for any worker. `force`
        lets a drill take down the last worker of a role.
        """
        self.comparison_note = _EXACT  # Tells the reader of the report what was compared.
        self._endpoint = endpoint
        self._own = own
        self._targets = targets
        self._force = force
        self._timeout_s = timeout_s
        self._references: list[DrillRequest] = []

    async def record_references(self) -> None:
        """Send each kind of request once with no fault, and keep the outputs as references.

        Also decides whether tokens can be compared. They are reproducible if the dtype is float32,
        or if all workers have the same C++ CPU kernels and TP size. They never are if decode
        workers differ in how many tokens HiSparse's lossy selector keeps.
        """
        context = self._new_context()
        up = [worker for worker in (await context.refresh()).values() if worker["state"] == "ready"]
        has_cpp_kernels = all(worker["kernels"] in INSTRUCTION_SET_NAMES for worker in up)
        same_kernels_and_tp = len({(worker["kernels"], worker["tp_size"]) for worker in up}) == 1
        is_float32 = {worker["dtype"] for worker in up} == {"float32"}
        lossy_top_ks = {_lossy_top_k(worker) for worker in up if worker["role"] == "decode"}
        if len(lossy_top_ks) > 1 or not (is_float32 or (same_kernels_and_tp and has_cpp_kernels)):
            self.comparison_note = _INEXACT
        self._references = [context.traffic.new(kind) for kind in range(NUM_KINDS)]
        await asyncio.gather(*map(context.traffic.send, self._references))
        if error := next((each.error for each in self._references if each.error), None):
            raise KvrelayError(f"a request failed before any fault: {error}")

    def _new_context(self) -> DrillContext:
        context = DrillContext(self._endpoint, self._own, self._timeout_s)
        context.references = [self._references]
        context.compares_tokens = self.comparison_note == _EXACT
        return context

    async def run(self, drill: Drill, linger_until_s: float = 0) -> Json:
        """Run a drill's script and the common checks. Return the drill's entry in the report.

        The load goes on at least until `time.monotonic` reaches `linger_until_s`.
        """
        context, victims = self._new_context(), []
        watching = asyncio.create_task(_watch(context))
        try:
            try:
                victims = await self._choose_victims(context, drill)
                await drill.script(context, victims)
            except CheckFailedError:  # The failed check is in `context.checks` already.
                pass
            except KvrelayError as error:
                context.checks.append(DrillCheck("the drill ran", False, str(error)))
            finally:
                await asyncio.shield(context.undo())
            if (left_s := linger_until_s - time.monotonic()) > 0:
                context.traffic.preferred = ()
                context.traffic.start()
                await asyncio.sleep(left_s)
            await context.traffic.finish(self._timeout_s)
            context.checks.append(DrillCheck("the fault fired", context.fired))
            context.checks += [
                *self._judge_requests(context),
                await _judge_leaks(context),
            ]
        finally:
            watching.cancel()
            await context.traffic.finish(0)
        return _result(drill, victims, context) | {"counts_only": self.comparison_note != _EXACT}

    async def _choose_victims(self, context: DrillContext, drill: Drill) -> list[str]:
        """Choose the victims, and steer the load to them and to one worker of the other role."""
        if self._own:  # An earlier drill may have failed before its victim was back.
            await context.eventually(
                lambda: all(w["state"] == "ready" for w in context.workers.values())
            )
        workers = await context.refresh()
        victims = drill.victims(workers, self._targets, self._force)
        partners = [
            name
            for name, worker in workers.items()
            if worker["state"] == "ready" and worker["role"] != workers[victims[0]]["role"]
        ]
        partners.sort(key=lambda name: name not in self._targets)
        context.traffic.preferred = [*victims, *partners[:1]]
        return victims

    def _judge_requests(self, context: DrillContext) -> list[DrillCheck]:
        requests = context.traffic.requests
        # A request is "cut short" if the drill ended it on purpose.
        must_finish = [each for each in requests if not each.is_cut_short]
        lost = [
            f"{e.id}: {e.error or 'it never ended'}" for e in must_finish if e.error or not e.usage
        ]
        wrong = []
        for each in requests:
            # After a rollout, an output must be wholly one model's or wholly the other's.
            differences = [self._difference(each, model[each.kind]) for model in context.references]
            if all(differences):
                wrong.append(f"{each.id}: {differences[0]}")
        exact = self.comparison_note == _EXACT
        claim = "the output equals the reference" if exact else "the token counts are right"
        return [
            DrillCheck("every request finished", bool(must_finish) and not lost, _first_of(lost)),
            DrillCheck(claim, not wrong, _first_of(wrong)),
        ]

    def _difference(self, request: DrillRequest, reference: DrillRequest) -> str | None:
        """How a request's output differs from a reference, or None if it does not."""
        tokens = request.tokens
        if self.comparison_note == _EXACT:
            for index, (token, expected) in enumerate(zip(tokens, reference.tokens, strict=False)):
                if token != expected:
                    return f"token {index} is {token}, not {expected}"
        if request.usage is None:
            return None
        if (len(tokens), request.usage) != (OUTPUT_TOKENS, (PROMPT_TOKENS, OUTPUT_TOKENS)):
            return f"it has {len(tokens)} tokens, and its usage is {request.usage}"
        if self.comparison_note == _EXACT and request.text != reference.text:
            return "its tokens are right, but its text is not"
        return None


def _lossy_top_k(worker: Json) -> int | None:
    """How many tokens the worker's lossy HiSparse selector keeps, or None if it has none."""
    sparse = worker["hisparse"]
    return sparse["top_k"] if sparse and sparse["selector"] == "quest" else None


async def _watch(context: DrillContext) -> None:
    """Keep refreshing the view of the cluster, so that the timeline has each change of state."""
    while True:
        with contextlib.suppress(KvrelayError):
            await context.refresh()
        await asyncio.sleep(_WATCH_INTERVAL_S)


async def _judge_leaks(context: DrillContext) -> DrillCheck:
    """Check that the drill has left no request, KV transfer or page behind.

    On a cluster that was running already, other clients hold pages too, so only the drill's own
    requests are counted.
    """
    left: dict[str, object] = {}

    async def is_clean() -> bool:
        left.clear()
        try:
            left.update(await context.holdings())
        except KvrelayError as error:
            left["no answer"] = error
        if context.own:
            left.update(_in_use(context))
        return not left

    try:
        await context.eventually(is_clean)
    except KvrelayError as error:
        left["no answer"] = error
    return DrillCheck(
        "nothing leaked", not left, ", ".join(f"{name}: {n}" for name, n in left.items())
    )


def _in_use(context: DrillContext) -> dict[str, int]:
    """Every count that should be 0 on an idle cluster, and is not."""
    counts = {"the router's requests": context.router["requests"]}
    for name, worker in context.workers.items():
        figures = {f"load {key}": n for key, n in worker["load"].items()}
        # Pages that the router counts as cached before the worker's KV events have confirmed them.
        figures["expected pages"] = worker["index"]["expected_pages"]
        if worker["state"] == "ready":
            # A room is one attempt at a KV transfer. Quarantined pages are kept out of use while a
            # failed transfer could still write to them.
            figures |= {key: worker[key] for key in ("running", "waiting", "rooms")}
            figures |= {f"{key} pages": worker["pages"][key] for key in ("held", "quarantined")}
            figures["held device pages"] = (worker["hisparse"] or {}).get("held_device_pages", 0)
        counts |= {f"{name} {key}": n for key, n in figures.items()}
    return {key: n for key, n in counts.items() if n}


def _first_of(problems: list[str]) -> str:
    return "".join(problems[:1]) + (f" (and {len(problems) - 1} more)" if problems[1:] else "")


def _result(drill: Drill, victims: list[str], context: DrillContext) -> Json:
    """Build a drill's entry in the report, with times in seconds since the drill began."""

    def since_start(time_s: float) -> float:
        return round(time_s - context.start_s, 3)

    requests = context.traffic.requests
    entries = [
        {
            "id": each.id,
            "start_s": since_start(each.start_s),
            "first_token_s": since_start(each.arrivals_s[0]) if each.arrivals_s else None,
            "end_s": since_start(each.end_s or time.monotonic()),
            "stalls_s": [
                [since_start(a), since_start(b)]
                for a, b in pairwise(each.arrivals_s)
                if b - a >= STALL_S
            ],
            "tokens": len(each.tokens),
            "outcome": "cut short" if each.is_cut_short else "finished" if each.usage else "lost",
            "error": each.error,
        }
        for each in requests
    ]
    gaps_s = [each.longest_gap_s for each in requests if not each.is_cut_short]
    ttfts_s = [each.arrivals_s[0] - each.start_s for each in requests if each.arrivals_s]
    return {
        "name": drill.name,
        "passed": all(check.passed for check in context.checks),
        "fired": context.fired,
        "victims": victims,
        "duration_s": since_start(time.monotonic()),
        "longest_stall_s": round(max(gaps_s, default=0), 3),
        "longest_ttft_s": round(max(ttfts_s, default=0), 3),
        "rss_bytes": {"router": context.router.get("rss_bytes", 0)}
        | {name: worker["rss_bytes"] for name, worker in context.workers.items()},
        "checks": [asdict(check) for check in context.checks],
        "moments": [
            {**asdict(each), "time_s": since_start(each.time_s)} for each in context.timeline
        ],
        "requests": entries,
    }
