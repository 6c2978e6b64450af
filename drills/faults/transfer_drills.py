"""The scripts of the drills that strike transfers."""

import asyncio
import time

from kvrelay.drills.faults.context import DrillContext
from kvrelay.drills.faults.traffic import NUM_KINDS, DrillRequest
from kvrelay.drills.faults.worker_drills import inject_under_load

_FENCE_WAIT_S = 10
_SILENCE_S = 0.8


async def fail_transfer(scene: DrillContext, victims: list[str]) -> None:
    await inject_under_load(scene, victims[0], "write", "fail", times=2, skip=1)


async def delay_transfer(scene: DrillContext, victims: list[str]) -> None:
    armed = await scene.arm(victims[0], "write", "delay", times=2, delay_s=1)
    scene.traffic.start()
    await scene.expect_firing(armed)
    await scene.traffic.finish(scene.timeout_s)


async def corrupt_transfer(scene: DrillContext, victims: list[str]) -> None:
    [worker] = victims
    armed = await inject_under_load(scene, worker, "land", "corrupt", times=2, skip=1)
    failed = armed.before["totals"]["failed_transfers"]
    await scene.expect(
        "a checksum caught it", lambda: scene.workers[worker]["totals"]["failed_transfers"] > failed
    )


async def pause_sender(scene: DrillContext, victims: list[str]) -> None:
    """Stops a sender just before a write, lets other requests take its pages, then wakes it."""
    [worker], traffic = victims, scene.traffic
    options = {"delay_s": scene.lifetime_s, "request_prefix": f"{traffic.prefix}bait"}
    armed = await scene.arm(worker, "write", "pause", **options)
    others: list[DrillRequest] = []
    struck_s = 0.0

    async def send_others() -> None:
        others.extend(new := [traffic.new(kind) for kind in range(1, NUM_KINDS)])
        await asyncio.gather(*map(traffic.send, new))

    async def is_paused() -> bool:
        nonlocal struck_s
        struck_s = time.monotonic()
        await _bait(scene)
        await send_others()
        return bool((await scene.look())[worker]["state"] != "ready")

    await scene.expect(f"{worker} was bypassed", is_paused)
    # Where there is no fence, the pages come back only once the sender has woken.
    await scene.eventually(scene.holds_nothing, _FENCE_WAIT_S)
    await send_others()
    await scene.clear(worker)
    await scene.expect(f"{worker} rejoined", lambda: scene.workers[worker]["state"] == "ready")
    await scene.expect_firing(armed, at_s=struck_s)
    # This transfer queues behind the late write. Then the others read their cached pages again.
    await traffic.send(traffic.new(0))
    await asyncio.gather(*(traffic.send(traffic.new(each.kind, salt=each.salt)) for each in others))


async def _bait(scene: DrillContext) -> None:
    """Sends a request, which leaves as soon as a worker falls silent.

    If it stayed, its retry would put the same KV in the same pages, and hide the late write.
    """
    bait = scene.traffic.new(0, tag="bait-")
    bait.doomed = True
    sending = asyncio.create_task(scene.traffic.send(bait))
    try:
        async with asyncio.timeout(None) as silence:
            while not sending.done():
                silence.reschedule(asyncio.get_running_loop().time() + _SILENCE_S)
                await scene.look()  # The router waits for every worker's answer.
                await asyncio.sleep(0.05)
    except TimeoutError:
        scene.note("a worker fell silent, and the client of its request left")
    finally:
        sending.cancel()
