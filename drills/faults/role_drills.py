"""The script of the drill that switches workers' roles under load. `catalog.py` lists it."""

import asyncio
import contextlib

from kvrelay.common.errors import KvrelayError
from kvrelay.drills.faults.context import DrillContext

# Each of the victim's steps is delayed by this much, so that a switch finds it amid its streams.
_STEP_DELAY_S = 0.05
_EVERY_STEP = 1 << 30  # As a fault's `times`: fire at every chance.


async def switch_roles(context: DrillContext, victims: list[str]) -> None:
    """Swap the roles of a decode worker (the victim) and a prefill worker, and swap them back."""
    [victim] = victims
    # The runner has steered the load to the victim and to one prefill worker.
    [partner] = [worker for worker in context.traffic.preferred if worker != victim]
    if context.workers[victim]["hisparse"]:
        await _expect_refusal(context, victim)
        return
    try:
        await _swap_under_load(context, victim, partner)
        await _swap_back(context, victim, partner)
    finally:
        await asyncio.shield(_restore_roles(context, victim, partner))


async def _swap_under_load(context: DrillContext, victim: str, partner: str) -> None:
    await context.arm(victim, "step", "delay", times=_EVERY_STEP, delay_s=_STEP_DELAY_S)
    context.traffic.start()
    await context.expect(
        f"{victim} had streams", lambda: any(r.tokens for r in context.traffic.requests)
    )
    await _switch(context, partner, "decode")
    await context.expect(f"{victim} still had streams", lambda: context.workers[victim]["running"])
    failovers = context.failovers
    await _switch(context, victim, "prefill")
    await context.clear(victim)
    await context.expect_failover(failovers)
    await _expect_handoffs(context, partner)


async def _swap_back(context: DrillContext, victim: str, partner: str) -> None:
    traffic = context.traffic
    await traffic.finish(context.timeout_s)  # The load would evict the prompt that is cached next.
    warm = await traffic.send(traffic.new(0))
    # *Credit* is the tokens of a prompt that the router believes the worker has cached.
    await context.expect(f"{victim} had credit", lambda: context.overlap(victim, warm))
    await _switch(context, victim, "decode")
    context.check("it kept its credit", await context.overlap(victim, warm), "it has none")
    hits = _total(context, victim, "hit_tokens")
    traffic.preferred = [victim]
    await traffic.send(traffic.new(0, salt=warm.salt))
    await context.expect("it kept its cache", lambda: _total(context, victim, "hit_tokens") > hits)

    traffic.preferred = [partner]
    traffic.start()
    await context.expect(f"{partner} had requests", lambda: context.workers[partner]["running"])
    await _switch(context, partner, "prefill")
    traffic.preferred = [victim, partner]
    await _expect_handoffs(context, victim)


async def _switch(context: DrillContext, worker: str, role: str) -> None:
    before = context.workers[worker]
    await _ask_to_switch(context, worker, role)
    context.note_fault(f"switched to {role}", worker)
    now = (await context.refresh())[worker]
    context.check(f"{worker} became a {role} worker", now["role"] == role, f"it is {now['role']}")
    is_same = all(now[key] == before[key] for key in ("pids", "incarnation"))
    context.check(f"{worker} kept its processes", is_same, "it has restarted")


async def _expect_handoffs(context: DrillContext, decode: str) -> None:
    received = _total(context, decode, "received_tokens")
    await context.expect(
        f"{decode} received KV", lambda: _total(context, decode, "received_tokens") > received
    )


async def _expect_refusal(context: DrillContext, victim: str) -> None:
    """A worker with HiSparse cannot switch. Check that it refuses, and goes on serving."""
    context.traffic.start()
    await context.expect(f"{victim} had requests", lambda: context.workers[victim]["running"])
    try:
        await _ask_to_switch(context, victim, "prefill")
    except KvrelayError as error:
        context.note_fault(f"a refused switch: {error}", victim)
    role = (await context.refresh())[victim]["role"]
    context.check(f"{victim} refused to switch, as it uses HiSparse", role == "decode")


async def _restore_roles(context: DrillContext, decode: str, prefill: str) -> None:
    """Give both workers their first roles, even after a failed check or Ctrl-C."""
    for worker, role in ((decode, "decode"), (prefill, "prefill")):
        with contextlib.suppress(KvrelayError):
            await _ask_to_switch(context, worker, role)


async def _ask_to_switch(context: DrillContext, worker: str, role: str) -> None:
    await context.endpoint.call("POST", f"/workers/{worker}/role", {"role": role})


def _total(context: DrillContext, worker: str, name: str) -> int:
    """The sum of one of the worker's counters that is kept by tier or by backend."""
    return sum(context.workers[worker]["totals"][name].values())
