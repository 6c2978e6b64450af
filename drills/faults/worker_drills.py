"""The scripts of the drills that disturb workers, routers and nodes. `catalog.py` lists them.

A script's `victims` are the ids of the workers to inject faults into. common/faults.py lists the
fault points, such as "step" and "loop", and their actions.
"""

import asyncio
import random
from contextlib import aclosing

from kvrelay.drills.endpoint import EndpointClient
from kvrelay.drills.faults.context import ArmedFault, DrillContext
from kvrelay.drills.faults.traffic import NUM_KINDS, OUTPUT_TOKENS, PROMPT_TOKENS

_UNSUPERVISED_WAIT_S = 30
_EVERY_STEP = 1 << 30  # As a fault's `times`: fire at every chance.


async def inject_under_load(
    context: DrillContext, worker: str, point: str, action: str, **options: float
) -> ArmedFault:
    """Arm a fault, start the load, and expect the fault to fire and requests to fail over."""
    armed = await context.arm(worker, point, action, **options)
    failovers = context.failovers
    context.traffic.start()
    await context.expect_firing(armed)
    await context.expect_failover(failovers)
    return armed


async def expect_return(context: DrillContext, armed: ArmedFault) -> None:
    """Expect a killed worker to come back as a new process, if anything is there to restart it."""

    def is_back() -> bool:
        now = context.workers[armed.worker]
        # A worker takes a new random id, its `incarnation`, at each start.
        return bool(now["state"] == "ready" and now["incarnation"] != armed.before["incarnation"])

    if armed.before["node"] or armed.name.endswith(":restart"):
        await context.expect(f"{armed.worker} came back", is_back)
    elif not await context.eventually(is_back, min(context.timeout_s, _UNSUPERVISED_WAIT_S)):
        context.note(
            "it is not a Ray actor, and nothing else has restarted it", worker=armed.worker
        )


async def _kill(context: DrillContext, worker: str, point: str, skip: int, rank: int = 0) -> None:
    """Kill a rank of a worker at a fault point, and expect a failover and then a restart."""
    armed = await inject_under_load(context, worker, point, "kill", skip=skip, rank=rank)
    # Stop the load, to leave the cores to the restart.
    await context.traffic.finish(context.timeout_s)
    await expect_return(context, armed)


async def kill_prefill(context: DrillContext, victims: list[str]) -> None:
    await _kill(context, victims[0], "step", skip=1)


async def kill_during_transfer(context: DrillContext, victims: list[str]) -> None:
    await _kill(context, victims[0], "write", skip=1)


async def kill_decode(context: DrillContext, victims: list[str]) -> None:
    await _kill(context, victims[0], "step", skip=OUTPUT_TOKENS // 2)


async def kill_stage(context: DrillContext, victims: list[str]) -> None:
    before = context.workers[victims[0]]
    skip = OUTPUT_TOKENS // 2 if before["role"] == "decode" else 1
    await _kill(context, victims[0], "step", skip, rank=len(before["pids"]) - 1)
    if (now := context.workers[victims[0]])["state"] == "ready":
        old = set(now["pids"][1:]) & set(before["pids"])
        context.check("all its ranks are new", not old, f"{old} are not")


async def hang_decode(context: DrillContext, victims: list[str]) -> None:
    [worker] = victims
    await inject_under_load(
        context, worker, "step", "delay", skip=OUTPUT_TOKENS // 2, delay_s=context.lifetime_s
    )
    await context.expect(
        f"{worker} was bypassed", lambda: context.workers[worker]["state"] != "ready"
    )
    await context.clear(worker)
    await context.expect(f"{worker} rejoined", lambda: context.workers[worker]["state"] == "ready")


async def restart_same_address(context: DrillContext, victims: list[str]) -> None:
    """Check that the router forgets a restarted worker's cache, although its address is kept."""
    [worker], traffic = victims, context.traffic
    warm = await traffic.send(traffic.new(0))
    # *Credit* is the tokens of a prompt that the router believes the worker has cached.
    await context.expect(f"{worker} had credit", lambda: context.overlap(worker, warm))
    # Outside Ray, nothing may be there to restart a killed worker.
    armed = await context.arm(
        worker, "loop", "kill" if context.workers[worker]["node"] else "restart"
    )
    traffic.start()
    await context.expect_firing(armed)
    await traffic.finish(context.timeout_s)
    await expect_return(context, armed)
    address = context.workers[worker]["address"]
    context.check("its address is the same", address == armed.before["address"], f"it is {address}")
    context.check(
        "it lost its credit", not await context.overlap(worker, warm), "it still has some"
    )
    failovers = context.failovers
    await traffic.send(traffic.new(1))
    computed = (await context.refresh())[worker]["totals"]["prefill_tokens"]
    worked = computed and (not context.own or context.failovers == failovers)
    context.check("it hands KV over again", worked, "the request went elsewhere")


async def rolling_restart(context: DrillContext, victims: list[str]) -> None:
    for worker in victims:
        context.traffic.preferred = [worker]
        context.traffic.start()
        await context.eventually(lambda: context.workers[worker]["load"]["requests"])  # noqa: B023
        armed = await context.arm(worker, "loop", "restart")
        await context.expect_firing(armed)
        await expect_return(context, armed)


async def lose_events(context: DrillContext, victims: list[str]) -> None:
    """Check that the router's KV index recovers by replay, and by a snapshot if replay fails."""
    [worker], traffic = victims, context.traffic
    page_size = context.workers[worker]["page_size"]
    cacheable_tokens = (PROMPT_TOKENS - 1) // page_size * page_size

    async def lose_and_repair(action: str, counter: str) -> None:
        armed = await context.arm(worker, "events", action, times=_EVERY_STEP)
        probe = await traffic.send(traffic.new(0))
        await context.expect_firing(armed)

        async def is_repaired() -> bool:
            index = context.workers[worker]["index"]
            repaired = index[counter] > armed.before["index"][counter] and index["in_sync"]
            all_confirmed = not index["expected_pages"] or not context.own
            return bool(
                repaired
                and all_confirmed
                and await context.overlap(worker, probe) == cacheable_tokens
            )

        await context.expect(f"{counter} repaired the index", is_repaired)

    await lose_and_repair("drop", "replays")
    await lose_and_repair("forget", "snapshots")


async def cancel_storm(context: DrillContext, victims: list[str]) -> None:
    """Disconnect many clients at random times. The runner then checks that nothing leaked."""
    traffic, rng = context.traffic, random.Random(0)
    slow_steps = await context.arm(victims[0], "step", "delay", times=_EVERY_STEP, delay_s=0.005)

    async def leave(number: int) -> int:
        request = traffic.new(number % NUM_KINDS)
        request.is_cut_short = True
        sending = asyncio.create_task(
            traffic.send(request, should_disconnect=lambda: request.tokens[2:])
        )
        # One client in eight stays for its first tokens. The rest leave while queued or in prefill.
        try:
            await asyncio.wait(
                [sending], timeout=rng.uniform(0, 0.6) if number % 8 else context.timeout_s
            )
        finally:
            sending.cancel()
        return len(request.tokens)

    traffic.start()
    received = await asyncio.gather(*map(leave, range(48)))
    await context.expect_firing(slow_steps)
    early, late = received.count(0), sum(0 < count < OUTPUT_TOKENS for count in received)
    context.note_fault(f"{early} clients left before their first token, and {late} after it")
    context.check("clients left both early and late", early and late, f"{early} and {late} did")


async def memory_pressure(context: DrillContext, victims: list[str]) -> None:
    """Take most of a decode worker's pages away, and expect it to preempt streams."""
    [worker] = victims
    await context.arm(worker, "step", "delay", times=_EVERY_STEP, delay_s=0.01)
    # The action "hoard" takes all pages but `spare`. Leave enough for two requests to start, but
    # not for both to finish.
    spare = (2 * PROMPT_TOKENS + OUTPUT_TOKENS) // context.workers[worker]["page_size"]
    armed = await context.arm(
        worker, "loop", "hoard", spare_pages=spare, delay_s=context.lifetime_s
    )
    await context.expect_firing(armed)
    context.traffic.start()
    if armed.before["hisparse"]:
        await _expect_growth(context, armed, "handed_back", "streams went back to the router")
    else:
        await _expect_growth(context, armed, "retractions", "streams were retracted")


async def hisparse_pressure(context: DrillContext, victims: list[str]) -> None:
    """Exhaust HiSparse's host pool, and then its device pool.

    The device pool holds each request's *hot buffer*: the KV of its most recently selected tokens.
    The action "squeeze" takes that pool's pages away.
    """
    [worker], traffic = victims, context.traffic
    await memory_pressure(context, victims)
    await context.clear(worker)
    await traffic.finish(context.timeout_s)
    step_s = min(0.1, context.router["hang_timeout_s"] / 10)
    slow_steps = await context.arm(worker, "step", "delay", times=_EVERY_STEP, delay_s=step_s)
    traffic.start()
    await context.eventually(lambda: any(e.tokens[2:] and not e.end_s for e in traffic.requests))
    armed = await context.arm(worker, "loop", "squeeze", delay_s=context.lifetime_s)
    await context.expect_firing(armed)
    await _expect_growth(
        context, slow_steps, "hisparse_hit_bytes", "streams read their hot buffers"
    )
    if armed.before["hisparse"]["buffer_tokens"] >= PROMPT_TOKENS + OUTPUT_TOKENS:
        await _expect_growth(context, armed, "retractions", "streams lost their hot buffers")
    else:
        context.note("these hot buffers never grow, so no stream can lose one", worker=worker)


async def _expect_growth(context: DrillContext, armed: ArmedFault, total: str, claim: str) -> None:
    """Expect the worker's counter `total` to rise above its value from before the fault."""
    before = armed.before["totals"][total]
    await context.expect(claim, lambda: context.workers[armed.worker]["totals"][total] > before)


async def restart_router(context: DrillContext, victims: list[str]) -> None:
    """Kill a second router, and use the first router to watch what becomes of its requests."""
    assert context.own
    [worker], traffic, workers = victims, context.traffic, list(context.workers.values())
    # Slow the steps down, so that the streams cannot end by themselves before the timeout.
    step_s = min(2 * context.timeout_s / OUTPUT_TOKENS, context.router["hang_timeout_s"] / 3)
    await context.arm(worker, "step", "delay", times=_EVERY_STEP, delay_s=step_s)
    async with context.own.router(workers) as router, aclosing(EndpointClient(router.url)) as via:
        interrupted = [traffic.new(kind) for kind in range(NUM_KINDS)]
        async with asyncio.TaskGroup() as group:
            for request in interrupted:
                request.is_cut_short = True
                group.create_task(traffic.send(request, via=via))
            await context.eventually(lambda: all(each.tokens or each.error for each in interrupted))
            router.kill()
            context.note_fault("killed the second router")
    ended = all(each.tokens and each.error for each in interrupted)
    context.check("its streams ended with an error", ended, "some never began, or had finished")

    freed = await context.eventually(context.holds_nothing, step_s * OUTPUT_TOKENS / 2)
    context.check("the workers dropped its work", freed, "they went on")
    await context.clear(worker)
    async with context.own.router(workers) as router, aclosing(EndpointClient(router.url)) as via:
        await context.expect(
            "the new router knows the caches", lambda: context.overlap(worker, interrupted[0], via)
        )
        again = [traffic.new(each.kind, salt=each.salt) for each in interrupted]
        await asyncio.gather(*(traffic.send(request, via=via) for request in again))


async def lose_node(context: DrillContext, victims: list[str]) -> None:
    """Kill the spare Ray node, and expect its workers to restart on the other node."""
    assert context.own
    node, traffic = context.own.spare_node, context.traffic
    lost = {name: worker for name, worker in context.workers.items() if worker["node"] == node.id}
    context.check("the node has workers", lost, "it has none")
    victims[:] = lost  # In place, so that the report names the real victims.
    traffic.preferred, failovers = victims, context.failovers
    for name in lost:
        await context.arm(name, "step", "delay", times=_EVERY_STEP, delay_s=0.02)
    traffic.start()
    await context.eventually(
        lambda: any(each.tokens and not each.end_s for each in traffic.requests)
    )
    node.kill()
    context.note_fault(f"killed the Ray node of {', '.join(lost)}")
    await context.expect_failover(failovers)
    await traffic.finish(context.timeout_s)
    for name, before in lost.items():
        await expect_return(context, ArmedFault(name, "node:kill", before))
        context.check(
            f"{name} moved", context.workers[name]["node"] != node.id, "it is on the old node"
        )
