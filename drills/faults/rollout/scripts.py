"""The scripts of the drills that replace a cluster's model under load. `catalog.py` lists them."""

import asyncio
import contextlib
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path

from kvrelay.common.config.settings import ModelSettings
from kvrelay.common.model.source import open_model
from kvrelay.drills.faults.context import DrillContext, Json
from kvrelay.drills.faults.rollout.checkpoints import Change, changed_copy
from kvrelay.drills.faults.traffic import NUM_KINDS

_EVERY_STEP = 1 << 30  # A fault's repeat count, so large that the fault never runs out.
# With this delay in each step, a stream outlasts the drain timeout of the drills' cluster. So the
# stream survives only if the rollout waits for it.
_STEP_DELAY_S = 0.04


async def rollout(context: DrillContext, victims: list[str]) -> None:
    """Roll out other weights under load, and record the new model's reference outputs.

    The drill runner then checks that each request's output matches the old or the new model's.
    """
    traffic, before = context.traffic, dict(context.workers)
    for name in (name for name, worker in before.items() if worker["role"] == "decode"):
        await context.arm(name, "step", "delay", times=_EVERY_STEP, delay_s=_STEP_DELAY_S)
    async with _changed_model(context, "retrained") as model:
        result = await _roll_out_under_load(context, model)
        await traffic.finish(context.timeout_s)
        context.check("the rollout succeeded", result["state"] == "done", str(result["error"]))
        context.note_fault("replaced every worker")
        under_load = list(traffic.requests)
        references = [traffic.new(kind) for kind in range(NUM_KINDS)]
        await asyncio.gather(*map(traffic.send, references))
    old_references = context.references[0]
    context.references.append(references)
    after = (await context.refresh()).values()
    old_weights = {worker["weights_revision"] for worker in before.values()}
    stale = [worker["id"] for worker in after if worker["weights_revision"] in old_weights]
    context.check("no worker has the old weights", not stale, f"{', '.join(stale)} still do")
    roles, old_roles = (sorted(w["role"] for w in workers) for workers in (after, before.values()))
    context.check("each role has as many workers as before", roles == old_roles, f"now {roles}")
    if "prefill" in roles:
        received = any(worker["totals"]["received_tokens"] for worker in after)
        context.check("the new workers hand KV over", received, "no decode worker received any")
    if context.compares_tokens:
        is_new = {
            each.tokens == references[each.kind].tokens
            for each in under_load
            if references[each.kind].tokens != old_references[each.kind].tokens
        }
        context.check("both models answered requests", len(is_new) == 2, "only one did")


async def broken_rollout(context: DrillContext, victims: list[str]) -> None:
    """Roll out a checkpoint that does not load, and then one that loads but computes NaN."""
    before = {name: worker["weights_revision"] for name, worker in context.workers.items()}
    changes: list[Change] = ["truncated", "nan"]
    for change in changes:
        async with _changed_model(context, change) as model:
            result = await _roll_out_under_load(context, model)
        context.check(f"the {change} checkpoint failed", result["state"] == "failed", "it served")
        context.note_fault(result["error"])

    def is_as_before() -> bool:
        ready = [w["weights_revision"] for w in context.workers.values() if w["state"] == "ready"]
        return sorted(ready) == sorted(before.values()) and len(ready) == len(context.workers)

    await context.expect("as many workers as before serve the old weights", is_as_before)


@contextlib.asynccontextmanager
async def _changed_model(context: DrillContext, change: Change) -> AsyncIterator[Path]:
    """A changed copy of the cluster's model, which lasts for the length of the block."""
    assert context.own
    source = await asyncio.to_thread(open_model, ModelSettings(context.own.model_arguments[0]))
    with tempfile.TemporaryDirectory(prefix="model-", dir=context.own.logs) as parent:
        folder = Path(parent).absolute() / change
        yield await asyncio.to_thread(changed_copy, source, change, folder)


async def _roll_out_under_load(context: DrillContext, model: Path) -> Json:
    """Start the load and a rollout, and return the rollout's description once it has ended."""
    context.traffic.start()
    latest: Json = (await context.endpoint.call("POST", "/rollout", {"model": str(model)}))[
        "rollout"
    ]
    next_event = 0

    async def has_advanced() -> bool:
        nonlocal latest, next_event
        # A request that names a prefill worker in `x-kvrelay-prefer` is offered a handoff. Name the
        # old and the new prefill workers, so that both models' handoffs are tested.
        workers = context.workers.items()
        context.traffic.preferred = [name for name, w in workers if w["role"] == "prefill"]
        latest = (await context.endpoint.get("/rollout"))["rollout"]
        events = [event for event in latest["events"] if event["number"] >= next_event]
        for event in events:
            context.note(event["text"])
            next_event = event["number"] + 1
        return bool(events) or latest["state"] in ("done", "failed")

    while latest["state"] not in ("done", "failed"):
        if not await context.eventually(has_advanced):
            await context.endpoint.call("DELETE", "/rollout")
            context.check("the rollout advanced", False, f"not within {context.timeout_s:g} s")
    return latest
