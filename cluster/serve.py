"""A whole cluster on one machine: the router in this process, and a Ray actor for each worker."""

import asyncio
import dataclasses
import signal
import socket

import uvloop

from kvrelay.cluster.runtime import ray_runtime
from kvrelay.common.checkpoint import fetch_weights
from kvrelay.common.model_config import open_model
from kvrelay.common.network import listen
from kvrelay.common.program import stop_signals
from kvrelay.common.settings import HttpSettings, ModelSettings, RouterSettings, WorkerPlan
from kvrelay.router.router import Router


def serve(
    model: ModelSettings, http: HttpSettings, routing: RouterSettings, plans: list[WorkerPlan]
) -> None:
    """Until a signal. What can fail quickly is tried before Ray starts."""
    for number in stop_signals():  # Until the router takes over.
        signal.signal(number, signal.default_int_handler)
    with listen(http.host, http.port) as listener:
        source = open_model(model)
        router = Router(source, routing, http.drain_timeout_s)
        fetch_weights(source.name, source.folder)
        # The workers get the folder: they have another HOME, and need no hub.
        plans = [
            dataclasses.replace(p, model=dataclasses.replace(p.model, model=str(source.folder)))
            for p in plans
        ]
        with ray_runtime(len(plans)):
            uvloop.run(_run(router, listener, plans))


async def _run(router: Router, listener: socket.socket, plans: list[WorkerPlan]) -> None:
    from kvrelay.cluster.controller import Controller  # Imports Ray.

    controller = Controller(plans, router.registry)
    controlling = asyncio.create_task(controller.run())
    controlling.add_done_callback(lambda _: router.stop())
    try:
        await router.serve(listener)
        if not controlling.cancel():
            controlling.result()
    finally:
        controller.stop()
