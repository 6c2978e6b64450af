"""Runs `kvrelay serve`: a Ray actor for each rank of each worker, and one or more routers.

One router runs in this process. With `--routers N`, the routers are actors too.
"""

import asyncio
import contextlib
import secrets
import signal
import socket
from dataclasses import replace
from importlib.metadata import version
from typing import TYPE_CHECKING

import uvloop

from kvrelay.cluster.ray_calls import finish_ray_calls
from kvrelay.cluster.ray_setup.runtime import ray_runtime
from kvrelay.common.config.exposure import check_ray_version, check_router, check_worker
from kvrelay.common.config.overlap import should_overlap
from kvrelay.common.config.settings import ClusterSettings, RouterPlan, WorkerPlan
from kvrelay.common.errors import ConfigError
from kvrelay.common.model.draft import open_draft_model
from kvrelay.common.model.hisparse import resolve_hisparse_config
from kvrelay.common.model.sharding import shard_for_rank
from kvrelay.common.model.source import ModelSource, open_model
from kvrelay.common.model.tokenizer.auto import import_transformers_without_torch
from kvrelay.common.net.addresses import WILDCARDS, listen
from kvrelay.common.program import on_stop_signals, stop_signals
from kvrelay.router.router import Router
from kvrelay.router.workers.registry import WorkerRegistry
from kvrelay.storage.registry import check_location

# Ray must not be imported before `ray_runtime` has set its environment. So every module that
# imports Ray is imported inside the functions below.
if TYPE_CHECKING:
    from kvrelay.cluster.placement import NodePlacer


def serve(
    router_plan: RouterPlan,
    plans: list[WorkerPlan],
    counts: dict[str, int],
    cluster: ClusterSettings,
) -> None:
    """Run the cluster until a stop signal. `plans` and `counts` have an entry for each role.

    Every check that can fail quickly runs before Ray starts, which takes seconds.
    """
    # Until the router installs its handlers, a stop signal raises KeyboardInterrupt.
    for signal_number in stop_signals():
        signal.signal(signal_number, signal.default_int_handler)
    # The actors get the secret as part of their plans.
    access = router_plan.access.with_secret(secrets.token_hex)
    if cluster.multi_node:
        # Ray gives the secret to every node, so treat it as if --cluster-secret had named it.
        # Workers may then listen on addresses other than loopback, and their KV event sockets
        # require the secret unless --kv-events-config has "open": true.
        access = replace(access, secret_is_generated=False)
        # Workers will listen on their nodes' addresses, which the placer fills in later. Until
        # then, the wildcard address makes `check_worker` apply its rules for non-loopback
        # addresses.
        plans = [replace(plan, listen=replace(plan.listen, host=WILDCARDS[0])) for plan in plans]
    router_plan, plans = (
        replace(router_plan, access=access),
        [replace(plan, access=access) for plan in plans],
    )
    check_router(router_plan.http.host, router_plan.router, access)
    with contextlib.ExitStack() as stack:
        if not cluster.routers:
            listener = stack.enter_context(listen(router_plan.http.host, router_plan.http.port))
        source = open_model(router_plan.model)
        for plan in plans:
            _check_plan(plan, source)
        plans = [_locate_draft_model(plan, source, cluster) for plan in plans]
        import_transformers_without_torch()
        router = Router(source, router_plan)  # With --routers, only its registry is used.
        if not cluster.multi_node:
            source.fetch_weights()
        num_ranks = sum(counts[plan.role] * plan.engine.num_ranks for plan in plans)
        check_ray_version(version("ray"), access)
        ray_is_private = stack.enter_context(ray_runtime(num_ranks + (cluster.routers or 0)))
        if ray_is_private:
            cluster = replace(cluster, cpus_per_rank=0)  # Nothing else runs on a private Ray.
        else:
            from kvrelay.cluster.ray_setup.node_checks import (
                check_node_settings,
                read_node_settings,
            )

            is_trusted = all(plan.worker.trusted_network for plan in plans)
            nodes = read_node_settings(multi_node=cluster.multi_node)
            check_node_settings(nodes, access, needs_tls=cluster.multi_node and not is_trusted)
        stack.callback(finish_ray_calls)
        from kvrelay.cluster.placement import NodePlacer
        from kvrelay.cluster.ray_setup.job_stop import extend_job_stop_wait

        extend_job_stop_wait(router_plan.http.drain_timeout_s)
        placer = NodePlacer(source, cluster)
        if cluster.routers:
            uvloop.run(
                _run_with_router_actors(
                    router_plan, cluster.routers, router.registry, plans, counts, placer
                )
            )
        else:
            uvloop.run(_run_with_local_router(router, listener, plans, counts, placer))


def _check_plan(plan: WorkerPlan, source: ModelSource) -> None:
    """Raise now for settings that the worker would refuse only after Ray has started."""
    check_worker(plan)
    # The results of the next calls are unused. Each raises if the settings conflict with each other
    # or with the model.
    shard_for_rank(source.config, plan.engine, 0)
    should_overlap(plan.engine, plan.engine.device, prefill_only=plan.role == "prefill")
    if plan.role == "decode":
        resolve_hisparse_config(source.config, plan.engine)
    if location := plan.engine.storage_cache:
        try:
            check_location(location)
        except ValueError as error:
            raise ConfigError(f"--storage-cache: {error}") from error


def _locate_draft_model(
    plan: WorkerPlan, source: ModelSource, cluster: ClusterSettings
) -> WorkerPlan:
    """Check a decode worker's draft model, and name it so that Ray's processes find it."""
    draft = open_draft_model(source, plan.engine) if plan.role == "decode" else None
    if draft is None or (cluster.multi_node and draft.commit):  # Each node downloads for itself.
        return plan
    draft.fetch_weights()
    # Ray's processes may have another working folder, and another hub cache.
    return replace(plan, engine=replace(plan.engine, speculative_draft_model_path=str(draft.path)))


async def _run_with_local_router(
    router: Router,
    listener: socket.socket,
    plans: list[WorkerPlan],
    counts: dict[str, int],
    placer: "NodePlacer",
) -> None:
    """Run the controller and a router in this process, until either of them ends."""
    from kvrelay.cluster.controller import ClusterController

    controller = ClusterController(
        plans, router.registry, placer, router.settings.failover_timeout_s
    )
    router.admin.scale_role = controller.scale
    controlling = asyncio.create_task(controller.run(counts))
    controlling.add_done_callback(lambda _: router.stop())
    try:
        with on_stop_signals(router.stop):
            await router.serve(listener)
        if not controlling.cancel():
            controlling.result()  # The controller ended first, so raise its error.
    finally:
        controller.stop()


async def _run_with_router_actors(
    router_plan: RouterPlan,
    num_routers: int,
    registry: WorkerRegistry,
    plans: list[WorkerPlan],
    counts: dict[str, int],
    placer: "NodePlacer",
) -> None:
    """Run the controller in this process and the routers as actors, until a drain or a failure."""
    from kvrelay.cluster.controller import ClusterController
    from kvrelay.cluster.router_supervisor import RouterSupervisor

    registry.disable_kv_events()
    routers = RouterSupervisor(num_routers, router_plan, registry, placer)
    unhealthy_timeout_s = router_plan.router.failover_timeout_s
    controller = ClusterController(
        plans, registry, placer, unhealthy_timeout_s, routers.wait_until_unused
    )
    # Start the controller first, so that the routers know at once which workers to wait for.
    coroutines = controller.run(counts), registry.watch(), routers.run(controller.scale)
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    drains: list[asyncio.Task[None]] = []
    ended = asyncio.Event()

    def drain() -> None:
        drains.append(asyncio.create_task(routers.drain()))
        drains[-1].add_done_callback(lambda _: ended.set())

    for task in tasks:
        task.add_done_callback(lambda _: ended.set())
    try:
        with on_stop_signals(drain):
            await ended.wait()
        for task in [task for task in tasks if not task.cancel()]:
            task.result()  # Raises the error of a task that ended by itself.
    finally:
        routers.stop()
        controller.stop()
        await registry.close()
