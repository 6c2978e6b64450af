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
from pathlib import Path
from typing import TYPE_CHECKING

import uvloop

from kvrelay.cluster.plans import check_plan, locate_draft_model
from kvrelay.cluster.ray_calls import finish_ray_calls
from kvrelay.cluster.ray_setup.runtime import ray_runtime
from kvrelay.cluster.rollout.model_check import ModelRequirements, read_router_facts
from kvrelay.common.config.exposure import check_ray_version, check_router
from kvrelay.common.config.settings import (
    ClusterSettings,
    RouterPlan,
    WorkerPlan,
)
from kvrelay.common.model.memory_fit import check_fits_machine
from kvrelay.common.model.source import open_model
from kvrelay.common.model.tokenizer.auto import import_transformers_without_torch
from kvrelay.common.net.addresses import WILDCARDS, listen
from kvrelay.common.program import on_stop_signals, stop_signals
from kvrelay.router.router import Router
from kvrelay.router.workers.registry import WorkerRegistry

# Ray must not be imported before `ray_runtime` has set its environment. So every module that
# imports Ray is imported inside the functions below.
if TYPE_CHECKING:
    from kvrelay.cluster.control_plane import ControlPlan
    from kvrelay.cluster.placement import NodePlacer


def serve(
    router_plan: RouterPlan,
    plans: list[WorkerPlan],
    counts: dict[str, int],
    cluster: ClusterSettings,
    autoscale_bounds: tuple[int, int] | None,
) -> None:
    """Run the cluster until a stop signal. `plans` and `counts` have an entry for each role.

    `autoscale_bounds` are the fewest and the most workers, or None without --autoscale.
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
            check_plan(plan, source)
            if not cluster.multi_node:  # Otherwise each rank checks its own node.
                check_fits_machine(source, plan.engine)
        model = router_plan.model
        if model.model.startswith("~"):  # A private Ray changes HOME, and so what "~" means.
            model = replace(model, model=str(Path(model.model).expanduser()))
        # Workers get the router's context length, now and after a rollout.
        with_context = replace(model, context_length=source.context_length)
        plans = [locate_draft_model(replace(p, model=with_context), source, cluster) for p in plans]
        import_transformers_without_torch()
        router = Router(source, router_plan)  # With --routers, only its registry is used.
        has_template_file = bool(router_plan.router.chat_template)
        requirements = ModelRequirements(
            read_router_facts(source, has_template_file=has_template_file),
            source.context_length,
            has_template_file,
            {plan.role: plan.engine for plan in plans},
            cluster.multi_node,
        )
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
        from kvrelay.cluster.control_plane import ControlPlan
        from kvrelay.cluster.placement import NodePlacer
        from kvrelay.cluster.ray_setup.job_stop import extend_job_stop_wait

        extend_job_stop_wait(router_plan.http.drain_timeout_s)
        placer = NodePlacer(source, cluster)
        failover_timeout_s = router_plan.router.failover_timeout_s
        control = ControlPlan(counts, model, requirements, failover_timeout_s, autoscale_bounds)
        if cluster.routers:
            uvloop.run(
                _run_with_router_actors(
                    router_plan, cluster.routers, router.registry, plans, control, placer
                )
            )
        else:
            uvloop.run(_run_with_local_router(router, listener, plans, control, placer))


async def _run_with_local_router(
    router: Router,
    listener: socket.socket,
    plans: list[WorkerPlan],
    control: "ControlPlan",
    placer: "NodePlacer",
) -> None:
    """Run the controller and a router in this process, until either of them ends."""
    from kvrelay.cluster.control_plane import ControlPlane
    from kvrelay.cluster.controller import ClusterController

    controller = ClusterController(
        plans, router.registry, placer, router.settings.failover_timeout_s
    )
    router.controller_routes.controller = control_plane = ControlPlane(controller, control)
    router.admin.scale_role = control_plane.scale
    controlling = asyncio.create_task(control_plane.run())
    controlling.add_done_callback(lambda _: router.stop())
    try:
        with on_stop_signals(router.stop):
            await router.serve(listener)
        if not controlling.cancel():
            controlling.result()  # The controller ended first, so raise its error.
    finally:
        control_plane.stop()


async def _run_with_router_actors(
    router_plan: RouterPlan,
    num_routers: int,
    registry: WorkerRegistry,
    plans: list[WorkerPlan],
    control: "ControlPlan",
    placer: "NodePlacer",
) -> None:
    """Run the controller in this process and the routers as actors, until a drain or a failure."""
    from kvrelay.cluster.control_plane import ControlPlane
    from kvrelay.cluster.controller import ClusterController
    from kvrelay.cluster.router_supervisor import RouterSupervisor

    registry.disable_kv_events()
    routers = RouterSupervisor(num_routers, router_plan, registry, placer)
    controller = ClusterController(plans, registry, placer, control.failover_timeout_s, routers)
    control_plane = ControlPlane(controller, control)
    # Start the controller first, so that the routers know at once which workers to wait for.
    coroutines = control_plane.run(), registry.watch(), routers.run(control_plane)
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
        control_plane.stop()
        await registry.close()
