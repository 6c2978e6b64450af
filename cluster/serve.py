"""A whole cluster on one machine: the router in this process, and a Ray actor for each rank."""

import asyncio
import signal
import socket

import uvloop

from kvrelay.cluster.runtime import ray_runtime
from kvrelay.common.checkpoint import fetch_weights
from kvrelay.common.model_config import ModelSource, open_model
from kvrelay.common.network import listen
from kvrelay.common.program import stop_signals
from kvrelay.common.settings import (
    ClusterSettings,
    HttpSettings,
    ModelSettings,
    RouterSettings,
    WorkerPlan,
)
from kvrelay.common.sharding import share_of
from kvrelay.common.sparsity import sparsity_of
from kvrelay.router.router import Router


def serve(
    model: ModelSettings,
    http: HttpSettings,
    routing: RouterSettings,
    plans: list[WorkerPlan],
    counts: dict[str, int],
    cluster: ClusterSettings,
) -> None:
    """`plans` has one for each role. Until a signal.

    What can fail quickly is tried before Ray starts.
    """
    for number in stop_signals():  # Until the router takes over.
        signal.signal(number, signal.default_int_handler)
    with listen(http.host, http.port) as listener:
        source = open_model(model)
        for plan in (plan for plan in plans if counts[plan.role]):
            share_of(source.config, plan.engine, 0)
            if plan.role == "decode":
                sparsity_of(source.config, plan.engine)
        router = Router(source, routing, http.drain_timeout_s)
        fetch_weights(source.name, source.folder)
        with ray_runtime(sum(counts[plan.role] * plan.engine.num_ranks for plan in plans)):
            uvloop.run(_run(router, listener, plans, counts, source, cluster))


async def _run(
    router: Router,
    listener: socket.socket,
    plans: list[WorkerPlan],
    counts: dict[str, int],
    source: ModelSource,
    cluster: ClusterSettings,
) -> None:
    from kvrelay.cluster.controller import Controller  # These two import Ray.
    from kvrelay.cluster.placement import Placer

    placer = Placer(source, cluster.multi_node)
    controller = Controller(plans, router.registry, placer, router.settings.failover_timeout_s)
    router.admin.scale_role = controller.scale
    controlling = asyncio.create_task(controller.run(counts))
    controlling.add_done_callback(lambda _: router.stop())
    try:
        await router.serve(listener)
        if not controlling.cancel():
            controlling.result()
    finally:
        controller.stop()
