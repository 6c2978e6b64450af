"""The scripts of the drills that disturb KV transfers. `catalog.py` describes each.

A script's `victims` are the ids of the workers to inject faults into. The fault point "write" is on
prefill, before a chunk of KV is sent. The point "land" is on decode, before a received chunk is
checked.
"""

import asyncio
import time

from kvrelay.drills.faults.context import DrillContext
from kvrelay.drills.faults.traffic import NUM_KINDS, DrillRequest
from kvrelay.drills.faults.worker_drills import inject_under_load

_FENCE_WAIT_S = 10
_SILENCE_S = 0.8


async def fail_transfer(context: DrillContext, victims: list[str]) -> None:
    await inject_under_load(context, victims[0], "write", "fail", times=2, skip=1)


async def delay_transfer(context: DrillContext, victims: list[str]) -> None:
    armed = await context.arm(victims[0], "write", "delay", times=2, delay_s=1)
    context.traffic.start()
    await context.expect_firing(armed)
    await context.traffic.finish(context.timeout_s)


async def corrupt_transfer(context: DrillContext, victims: list[str]) -> None:
    [worker] = victims
    armed = await inject_under_load(context, worker, "land", "corrupt", times=2, skip=1)
    failed = armed.before["totals"]["failed_transfers"]
    await context.expect(
        "a checksum caught it",
        lambda: context.workers[worker]["totals"]["failed_transfers"] > failed,
    )


async def pause_sender(context: DrillContext, victims: list[str]) -> None:
    """Pause a sender before a write, let other requests reuse the target pages, then wake it.

    If the late write could still land, it would corrupt the KV that those requests have cached.
    """
    [worker], traffic = victims, context.traffic
    options = {"delay_s": context.lifetime_s, "request_prefix": f"{traffic.prefix}bait"}
    armed = await context.arm(worker, "write", "pause", **options)
    others: list[DrillRequest] = []
    fired_s = 0.0

    async def send_others() -> None:
        others.extend(new := [traffic.new(kind) for kind in range(1, NUM_KINDS)])
        await asyncio.gather(*map(traffic.send, new))

    async def is_paused() -> bool:
        nonlocal fired_s
        fired_s = time.monotonic()
        await _send_bait(context)
        await send_others()
        return bool((await context.refresh())[worker]["state"] != "ready")

    await context.expect(f"{worker} was bypassed", is_paused)
    # Wait for decode to free the target pages. It first needs a *fence*: a way to stop the paused
    # sender's write from landing. With a backend that has none, the pages are freed only once the
    # sender has woken, so a timeout here is no failure.
    await context.eventually(context.holds_nothing, _FENCE_WAIT_S)
    await send_others()
    await context.clear(worker)
    await context.expect(f"{worker} rejoined", lambda: context.workers[worker]["state"] == "ready")
    await context.expect_firing(armed, at_s=fired_s)
    # This request's transfer queues behind the late write, so that write is over when the request
    # ends. Then repeat the other requests, which read their cached pages again.
    await traffic.send(traffic.new(0))
    await asyncio.gather(*(traffic.send(traffic.new(each.kind, salt=each.salt)) for each in others))


async def _send_bait(context: DrillContext) -> None:
    """Send the *bait*, the request that fires the pause, and disconnect once a worker is silent.

    If the bait's client stayed connected, the retry would put the same KV in the same pages, and
    hide the late write.
    """
    bait = context.traffic.new(0, tag="bait-")
    bait.is_cut_short = True
    sending = asyncio.create_task(context.traffic.send(bait))
    try:
        async with asyncio.timeout(None) as silence:
            while not sending.done():
                silence.reschedule(asyncio.get_running_loop().time() + _SILENCE_S)
                # `GET /cluster` blocks while a worker is paused, because the router awaits that
                # worker's answer.
                await context.refresh()
                await asyncio.sleep(0.05)
    except TimeoutError:
        context.note("a worker fell silent, and the client of its request left")
    finally:
        sending.cancel()
