"""The scripts of the drills that strike workers, routers and nodes."""

import asyncio
import random
from contextlib import aclosing

from kvrelay.drills.endpoint import EndpointClient
from kvrelay.drills.faults.context import ArmedFault, DrillContext
from kvrelay.drills.faults.traffic import NUM_KINDS, OUTPUT_TOKENS, PROMPT_TOKENS

_UNSUPERVISED_WAIT_S = 30
_EVERY_STEP = 1 << 30


async def inject_under_load(
    scene: DrillContext, worker: str, point: str, action: str, **options: float
) -> ArmedFault:
    """Arms a fault under load, and expects it to fire and to make the router try again."""
    armed = await scene.arm(worker, point, action, **options)
    failovers = scene.failovers
    scene.traffic.start()
    await scene.expect_firing(armed)
    await scene.expect_failover(failovers)
    return armed


async def expect_return(scene: DrillContext, armed: ArmedFault) -> None:
    def is_back() -> bool:
        now = scene.workers[armed.worker]
        return bool(now["state"] == "ready" and now["incarnation"] != armed.before["incarnation"])

    if armed.before["node"] or armed.name.endswith(":restart"):
        await scene.expect(f"{armed.worker} came back", is_back)
    elif not await scene.eventually(is_back, min(scene.timeout_s, _UNSUPERVISED_WAIT_S)):
        scene.note("it is not a Ray actor, and nothing else has restarted it", worker=armed.worker)


async def _kill(scene: DrillContext, worker: str, point: str, skip: int, rank: int = 0) -> None:
    armed = await inject_under_load(scene, worker, point, "kill", skip=skip, rank=rank)
    await scene.traffic.finish(scene.timeout_s)  # The restart needs the cores more.
    await expect_return(scene, armed)


async def kill_prefill(scene: DrillContext, victims: list[str]) -> None:
    await _kill(scene, victims[0], "step", skip=1)


async def kill_during_transfer(scene: DrillContext, victims: list[str]) -> None:
    await _kill(scene, victims[0], "write", skip=1)


async def kill_decode(scene: DrillContext, victims: list[str]) -> None:
    await _kill(scene, victims[0], "step", skip=OUTPUT_TOKENS // 2)


async def kill_stage(scene: DrillContext, victims: list[str]) -> None:
    before = scene.workers[victims[0]]
    skip = OUTPUT_TOKENS // 2 if before["role"] == "decode" else 1
    await _kill(scene, victims[0], "step", skip, rank=len(before["pids"]) - 1)
    if (now := scene.workers[victims[0]])["state"] == "ready":
        old = set(now["pids"][1:]) & set(before["pids"])
        scene.check("all its ranks are new", not old, f"{old} are not")


async def hang_decode(scene: DrillContext, victims: list[str]) -> None:
    [worker] = victims
    await inject_under_load(
        scene, worker, "step", "delay", skip=OUTPUT_TOKENS // 2, delay_s=scene.lifetime_s
    )
    await scene.expect(f"{worker} was bypassed", lambda: scene.workers[worker]["state"] != "ready")
    await scene.clear(worker)
    await scene.expect(f"{worker} rejoined", lambda: scene.workers[worker]["state"] == "ready")


async def restart_same_address(scene: DrillContext, victims: list[str]) -> None:
    [worker], traffic = victims, scene.traffic
    warm = await traffic.send(traffic.new(0))
    await scene.expect(f"{worker} had credit", lambda: scene.overlap(worker, warm))
    # Outside Ray, nothing may be there to restart a killed worker.
    armed = await scene.arm(worker, "loop", "kill" if scene.workers[worker]["node"] else "restart")
    traffic.start()
    await scene.expect_firing(armed)
    await traffic.finish(scene.timeout_s)
    await expect_return(scene, armed)
    address = scene.workers[worker]["address"]
    scene.check("its address is the same", address == armed.before["address"], f"it is {address}")
    scene.check("it lost its credit", not await scene.overlap(worker, warm), "it still has some")
    failovers = scene.failovers
    await traffic.send(traffic.new(1))
    computed = (await scene.look())[worker]["totals"]["prefill_tokens"]
    worked = computed and (not scene.own or scene.failovers == failovers)
    scene.check("it hands KV over again", worked, "the request went elsewhere")


async def rolling_restart(scene: DrillContext, victims: list[str]) -> None:
    for worker in victims:
        scene.traffic.preferred = [worker]
        scene.traffic.start()
        await scene.eventually(lambda: scene.workers[worker]["load"]["requests"])  # noqa: B023
        armed = await scene.arm(worker, "loop", "restart")
        await scene.expect_firing(armed)
        await expect_return(scene, armed)


async def lose_events(scene: DrillContext, victims: list[str]) -> None:
    [worker], traffic = victims, scene.traffic
    page_size = scene.workers[worker]["page_size"]
    whole_pages = (PROMPT_TOKENS - 1) // page_size * page_size

    async def lose(action: str, repairs: str) -> None:
        armed = await scene.arm(worker, "events", action, times=_EVERY_STEP)
        probe = await traffic.send(traffic.new(0))
        await scene.expect_firing(armed)

        async def is_repaired() -> bool:
            index = scene.workers[worker]["index"]
            repaired = index[repairs] > armed.before["index"][repairs] and index["in_sync"]
            known = not index["expected_pages"] or not scene.own
            return bool(repaired and known and await scene.overlap(worker, probe) == whole_pages)

        await scene.expect(f"{repairs} repaired the index", is_repaired)

    await lose("drop", "replays")
    await lose("forget", "snapshots")


async def cancel_storm(scene: DrillContext, victims: list[str]) -> None:
    traffic, dice = scene.traffic, random.Random(0)
    paced = await scene.arm(victims[0], "step", "delay", times=_EVERY_STEP, delay_s=0.005)

    async def leave(number: int) -> int:
        exchange = traffic.new(number % NUM_KINDS)
        exchange.doomed = True
        sending = asyncio.create_task(traffic.send(exchange, leave=lambda: exchange.tokens[2:]))
        try:  # One in eight stays for its first tokens. The rest leave while queued or in prefill.
            await asyncio.wait(
                [sending], timeout=dice.uniform(0, 0.6) if number % 8 else scene.timeout_s
            )
        finally:
            sending.cancel()
        return len(exchange.tokens)

    traffic.start()
    received = await asyncio.gather(*map(leave, range(48)))
    await scene.expect_firing(paced)
    early, late = received.count(0), sum(0 < count < OUTPUT_TOKENS for count in received)
    scene.note_fault(f"{early} clients left before their first token, and {late} after it")
    scene.check("clients left both early and late", early and late, f"{early} and {late} did")


async def memory_pressure(scene: DrillContext, victims: list[str]) -> None:
    [worker] = victims
    await scene.arm(worker, "step", "delay", times=_EVERY_STEP, delay_s=0.01)
    # Two requests can start in this, and cannot both finish.
    spare = (2 * PROMPT_TOKENS + OUTPUT_TOKENS) // scene.workers[worker]["page_size"]
    armed = await scene.arm(worker, "loop", "hoard", spare_pages=spare, delay_s=scene.lifetime_s)
    await scene.expect_firing(armed)
    scene.traffic.start()
    if armed.before["hisparse"]:
        await _expect_growth(scene, armed, "handed_back", "streams went back to the router")
    else:
        await _expect_growth(scene, armed, "retractions", "streams were retracted")


async def hisparse_pressure(scene: DrillContext, victims: list[str]) -> None:
    [worker], traffic = victims, scene.traffic
    await memory_pressure(scene, victims)
    await scene.clear(worker)
    await traffic.finish(scene.timeout_s)
    step_s = min(0.1, scene.router["hang_timeout_s"] / 10)
    paced = await scene.arm(worker, "step", "delay", times=_EVERY_STEP, delay_s=step_s)
    traffic.start()
    await scene.eventually(lambda: any(e.tokens[2:] and not e.end_s for e in traffic.exchanges))
    armed = await scene.arm(worker, "loop", "squeeze", delay_s=scene.lifetime_s)
    await scene.expect_firing(armed)
    await _expect_growth(scene, paced, "hisparse_hit_bytes", "streams read their hot buffers")
    if armed.before["hisparse"]["buffer_tokens"] >= PROMPT_TOKENS + OUTPUT_TOKENS:
        await _expect_growth(scene, armed, "retractions", "streams lost their hot buffers")
    else:
        scene.note("these hot buffers never grow, so no stream can lose one", worker=worker)


async def _expect_growth(scene: DrillContext, armed: ArmedFault, total: str, claim: str) -> None:
    before = armed.before["totals"][total]
    await scene.expect(claim, lambda: scene.workers[armed.worker]["totals"][total] > before)


async def restart_router(scene: DrillContext, victims: list[str]) -> None:
    """Kills a second router, so that the first can see what becomes of its work."""
    assert scene.own
    [worker], traffic, workers = victims, scene.traffic, list(scene.workers.values())
    # So slow that the streams cannot end by themselves before the deadline.
    step_s = min(2 * scene.timeout_s / OUTPUT_TOKENS, scene.router["hang_timeout_s"] / 3)
    await scene.arm(worker, "step", "delay", times=_EVERY_STEP, delay_s=step_s)
    async with scene.own.router(workers) as router, aclosing(EndpointClient(router.url)) as via:
        cut = [traffic.new(kind) for kind in range(NUM_KINDS)]
        async with asyncio.TaskGroup() as group:
            for exchange in cut:
                exchange.doomed = True
                group.create_task(traffic.send(exchange, via=via))
            await scene.eventually(lambda: all(each.tokens or each.error for each in cut))
            router.kill()
            scene.note_fault("killed the second router")
    ended = all(each.tokens and each.error for each in cut)
    scene.check("its streams ended with an error", ended, "some never began, or had finished")

    freed = await scene.eventually(scene.holds_nothing, step_s * OUTPUT_TOKENS / 2)
    scene.check("the workers dropped its work", freed, "they went on")
    await scene.clear(worker)
    async with scene.own.router(workers) as router, aclosing(EndpointClient(router.url)) as via:
        await scene.expect(
            "the new router knows the caches", lambda: scene.overlap(worker, cut[0], via)
        )
        again = [traffic.new(each.kind, salt=each.salt) for each in cut]
        await asyncio.gather(*(traffic.send(exchange, via=via) for exchange in again))


async def lose_node(scene: DrillContext, victims: list[str]) -> None:
    assert scene.own
    node, traffic = scene.own.spare_node, scene.traffic
    lost = {name: worker for name, worker in scene.workers.items() if worker["node"] == node.id}
    scene.check("the node has workers", lost, "it has none")
    victims[:] = lost
    traffic.preferred, failovers = victims, scene.failovers
    for name in lost:
        await scene.arm(name, "step", "delay", times=_EVERY_STEP, delay_s=0.02)
    traffic.start()
    await scene.eventually(
        lambda: any(each.tokens and not each.end_s for each in traffic.exchanges)
    )
    node.kill()
    scene.note_fault(f"killed the Ray node of {', '.join(lost)}")
    await scene.expect_failover(failovers)
    await traffic.finish(scene.timeout_s)
    for name, before in lost.items():
        await expect_return(scene, ArmedFault(name, "node:kill", before))
        scene.check(
            f"{name} moved", scene.workers[name]["node"] != node.id, "it is on the old node"
        )
