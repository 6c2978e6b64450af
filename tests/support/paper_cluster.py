"""The real controller, placer and registry, on Ray nodes and workers that exist only on paper."""

import asyncio
import contextlib
from collections import Counter
from dataclasses import replace
from itertools import count
from types import SimpleNamespace
from unittest import mock

from kvrelay.cluster import placement, worker_supervisor
from kvrelay.cluster.autoscale import node_requests
from kvrelay.cluster.control_plane import ControlPlan, ControlPlane
from kvrelay.cluster.controller import ClusterController
from kvrelay.cluster.rollout import replacement, runner, trial
from kvrelay.cluster.rollout.model_check import CheckedModel
from kvrelay.common.config.settings import ClusterSettings, ModelSettings, WorkerPlan
from kvrelay.common.errors import ConfigError, InvalidRequestError
from kvrelay.common.model.source import ModelSource
from kvrelay.common.worker_state import PoolUsage
from kvrelay.proto.handoff_pb2 import BackendOffer, KVSpec, Peer
from kvrelay.proto.worker_pb2 import State
from kvrelay.router.api.controller_routes import RolloutBody
from kvrelay.router.workers import registry as registry_module
from kvrelay.router.workers.base import NoAnswerError
from kvrelay.router.workers.job import TokenUpdate
from kvrelay.worker.state_message import state_from_message

_numbers = count(1)


async def until(condition):
    """The deadline only ends a test that would hang."""
    async with asyncio.timeout(15):
        while not (result := condition()):
            await asyncio.sleep(0.002)
    return result


class PaperWorker:
    """Stands in for both a worker's `WorkerActors` and the router's connection to the worker."""

    is_connected = True

    def __init__(self, cluster, worker_id, resources):
        self.cluster, self.id, self.resources = cluster, worker_id, resources
        self.port, self.refuses_switch = next(_numbers), False
        self.ended = asyncio.get_running_loop().create_future()

    async def start(self, plan):
        await asyncio.sleep(0)
        self.cluster.before_start(self.id, plan)
        self.plan, self.role = plan, plan.role
        self.weights = self.cluster.files.get(plan.model.model, plan.model.model)
        self.cluster.running[self.id] = self
        self.cluster.history.append(f"+{self.id}")
        return f"{self.id}:{self.port}"

    def wait_for_restart(self):
        return asyncio.shield(self.ended)

    def kill(self):
        if self.cluster.running.get(self.id) is self:
            del self.cluster.running[self.id]
            self.cluster.history.append(f"-{self.id}")

    async def get_state(self, timeout_s):
        if self.ended.done():
            raise NoAnswerError("it is dead")
        spec = KVSpec(model="m", weights_revision=self.weights, page_size=16)
        peer = Peer(id=self.id, spec=spec, offers=[BackendOffer(name="shm")])
        state = state_from_message(State(role=self.role, peer=peer))
        pages = PoolUsage(total=8, free=8)
        return replace(state, incarnation=str(self.port), started_as=self.plan.role, pages=pages)

    def run(self, job, **_):
        read = mock.AsyncMock(return_value=TokenUpdate([1], "length"))
        return SimpleNamespace(read=read, cancel=lambda: None)

    async def switch_role(self, role, **_):
        if self.refuses_switch:
            raise InvalidRequestError("it will not")
        self.role = role

    async def close(self):
        pass


class PaperCluster:
    """Each worker needs one GPU. A model's weights are named after the model, or by `files`."""

    def __init__(self):
        self.nodes, self.running, self.files = [], {}, {}
        self.history = []  # "+ID" for each start of a worker, and "-ID" for each stop.
        self.node_requests = []
        self.before_start = lambda worker_id, plan: None

    def add_node(self, gpus, **roles):
        name = f"node-{len(self.nodes)}"
        self.nodes.append(placement.RayNode(name, name, 64, gpus, not self.nodes, roles))

    def fail_starts(self, should_fail, error=ConfigError):
        def before_start(worker_id, plan):
            if should_fail(worker_id, plan):
                raise error("it is broken")

        self.before_start = before_start

    def serving(self):
        """The number of running workers for each role and weights."""
        return Counter(f"{worker.role} {worker.weights}" for worker in self.running.values())

    async def roll_out(self, model=None, **fields):
        await self.plane.start_rollout(RolloutBody(model=model, **fields))
        return await self.rollout_ended()

    async def rollout_ended(self):
        await until(lambda: self.rollout["state"] in ("done", "failed"))
        return self.rollout

    @property
    def rollout(self):
        return self.plane.describe()["rollout"]

    async def all_ready(self):
        await until(lambda: all(worker.status == "ready" for worker in self.registry.workers))

    @contextlib.asynccontextmanager
    async def serve(self, prefill, decode, multi_node=True):
        async def check(settings, _):
            return CheckedModel(settings, "m", None)

        def connect(worker_id, address, **_):
            return self.running[worker_id]

        head = SimpleNamespace(get_node_id=lambda: "node-0")
        patches = [
            (placement, "live_nodes", lambda: list(self.nodes)),
            (placement.ray, "get_runtime_context", lambda: head),
            (
                node_requests,
                "request_resources",
                lambda bundles: self.node_requests.append(bundles),
            ),
            (node_requests, "call_ray_later", lambda call: call()),
            (worker_supervisor, "WorkerActors", lambda *given: PaperWorker(self, *given)),
            (worker_supervisor, "STABLE_AFTER_S", -1),
            (registry_module, "GrpcWorker", connect),
            (registry_module, "_POLL_INTERVAL_S", 0.005),
            (registry_module, "_JOIN_POLL_INTERVAL_S", 0.005),
            (runner, "check_model_in_child", check),
            (replacement, "_QUIET_POLLS", 2),
            (replacement, "_POLL_S", 0.002),
            (trial, "_POLL_S", 0.002),
        ]
        with contextlib.ExitStack() as stack:
            for patch in patches:
                stack.enter_context(mock.patch.object(*patch))
            model, counts = ModelSettings("old"), {"prefill": prefill, "decode": decode}
            placer = placement.NodePlacer(
                ModelSource("old", "old", None, 0), ClusterSettings(multi_node)
            )
            self.registry = registry_module.WorkerRegistry("m", 3, 0.01)
            plans = [WorkerPlan(role, model) for role in counts]
            self.controller = ClusterController(plans, self.registry, placer, 60)
            self.plane = ControlPlane(self.controller, ControlPlan(counts, model, None, 0.1, None))
            async with asyncio.TaskGroup() as group:
                tasks = list(map(group.create_task, [self.plane.run(), self.registry.watch()]))
                await until(lambda: self.controller.has_started)
                self.history.clear()
                yield self
                for task in tasks:
                    task.cancel()


def on_paper(prefill, decode, *, gpus):
    """Runs an async test with a started `PaperCluster` on one node."""

    def decorate(test):
        async def main():
            (cluster := PaperCluster()).add_node(gpus)
            async with cluster.serve(prefill, decode):
                await test(cluster)

        def run():
            asyncio.run(main())

        return run

    return decorate
