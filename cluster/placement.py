"""Chooses each worker's Ray node, and fits its plan to that node."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import ray

from kvrelay.common.errors import ConfigError
from kvrelay.common.model_config import ModelSource
from kvrelay.common.settings import LOOPBACK, Neighbours, WorkerPlan


@dataclass(frozen=True)
class Node:
    id: str
    ip: str
    num_gpus: int


@dataclass(frozen=True)
class Bundles:
    count: int
    gpus: float  # Of each.
    node: str | None  # None lets Ray pack them onto as few nodes as it can.


class Placer:
    def __init__(self, source: ModelSource, multi_node: bool) -> None:
        self._source = source
        self._multi_node = multi_node
        self._placed: dict[str, tuple[WorkerPlan, Node]] = {}  # By worker.
        own_id = ray.get_runtime_context().get_node_id()
        self._home = next(node for node in live_nodes() if node.id == own_id)

    def place(self, worker_id: str, plan: WorkerPlan, *, avoid: Node | None = None) -> Node:
        """Its old node if that lives, else the one with the fewest workers of its role."""
        nodes = [node for node in live_nodes() if self._multi_node or node.ip == self._home.ip]
        if plan.engine.device != "cpu":
            nodes = [node for node in nodes if node.num_gpus] or nodes
        nodes = [node for node in nodes if node != avoid] or nodes or [self._home]
        _, old = self._placed.pop(worker_id, (None, None))
        of_role = Counter(node for other, node in self._placed.values() if other.role == plan.role)
        of_all = Counter(node for _, node in self._placed.values())
        node = min(nodes, key=lambda n: (n != old, of_role[n], of_all[n], n != self._home))
        self._placed[worker_id] = plan, node
        return node

    def forget(self, worker_id: str) -> None:
        self._placed.pop(worker_id, None)

    def fit(self, worker_id: str, port: int) -> tuple[WorkerPlan, Bundles]:
        """The worker's plan, and what each of its ranks asks of Ray. Place its neighbours first."""
        plan, node = self._placed[worker_id]
        placed, num_ranks = self._placed.values(), plan.engine.num_ranks
        on_host = sum(p.engine.num_ranks for p, other in placed if other.ip == node.ip)
        on_node = [p.engine.num_ranks for p, n in placed if n == node and p.engine.device != "cpu"]
        on_gpu, per_gpu = bool(node.num_gpus) and plan.engine.device != "cpu", 1
        if on_gpu and num_ranks == 1:  # NCCL needs a whole GPU for each rank. The rest are shared.
            shared = max(node.num_gpus - sum(count for count in on_node if count > 1), 1)
            per_gpu = math.ceil(on_node.count(1) / shared)
        spans_nodes = on_gpu and num_ranks > node.num_gpus
        if spans_nodes and not self._multi_node:
            raise ConfigError(
                f"{worker_id} needs {num_ranks} GPUs (--pp-size and --tp-size), but its node has "
                f"{node.num_gpus}. With --multi-node its ranks may lie on several."
            )
        gpus = math.floor(1000 / per_gpu) / 1000 if on_gpu else 0
        bundles = Bundles(num_ranks, gpus, None if spans_nodes else node.id)
        folder = self._source.folder
        if (node.ip == self._home.ip and not spans_nodes) or Path(self._source.name).is_dir():
            # Ray's processes may have another HOME, and the folder needs no hub.
            model = replace(plan.model, model=str(folder))
        else:
            model = replace(plan.model, revision=folder.name)  # The commit that the router has.
        # With no host, each rank takes its node's address.
        listen = replace(plan.listen, host="" if self._multi_node else LOOPBACK, port=port)
        neighbours = Neighbours(on_host, per_gpu)
        return replace(plan, model=model, listen=listen, neighbours=neighbours), bundles


def live_nodes() -> list[Node]:
    return [
        Node(node["NodeID"], node["NodeManagerAddress"], int(node["Resources"].get("GPU", 0)))
        for node in ray.nodes()  # type: ignore[no-untyped-call]
        if node["Alive"]
    ]
