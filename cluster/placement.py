"""Chooses each worker's Ray node, and fits its plan to that node."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from kvrelay.common.model_config import ModelSource
from kvrelay.common.settings import LOOPBACK, Neighbours, WorkerPlan


@dataclass(frozen=True)
class Node:
    id: str
    ip: str
    num_gpus: int


class Placer:
    def __init__(self, source: ModelSource, multi_node: bool) -> None:
        self._source = source
        self._multi_node = multi_node
        self._placed: dict[str, tuple[WorkerPlan, Node]] = {}  # By worker.
        own_id = ray.get_runtime_context().get_node_id()
        self._home = next(node for node in _live_nodes() if node.id == own_id)

    def place(self, worker_id: str, plan: WorkerPlan, *, avoid: Node | None = None) -> Node:
        """Its old node if that lives, else the one with the fewest workers of its role."""
        nodes = [node for node in _live_nodes() if self._multi_node or node.ip == self._home.ip]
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

    def fit(self, worker_id: str, port: int) -> tuple[WorkerPlan, dict[str, Any]]:
        """The worker's plan and its actor's options. Place its neighbours first."""
        plan, node = self._placed[worker_id]
        on_host = sum(other.ip == node.ip for _, other in self._placed.values())
        wanting_gpu = sum(n == node and p.engine.device != "cpu" for p, n in self._placed.values())
        on_gpu = node.num_gpus and plan.engine.device != "cpu"
        per_gpu = math.ceil(wanting_gpu / node.num_gpus) if on_gpu else 1
        options = {
            "num_cpus": 0,  # The workers divide the cores among themselves.
            "num_gpus": math.floor(1000 / per_gpu) / 1000 if on_gpu else 0,
            "scheduling_strategy": NodeAffinitySchedulingStrategy(node.id, soft=False),
        }
        folder = self._source.folder
        if node.ip == self._home.ip or Path(self._source.name).is_dir():
            # Ray's processes may have another HOME, and the folder needs no hub.
            model = replace(plan.model, model=str(folder))
        else:
            model = replace(plan.model, revision=folder.name)  # The commit that the router has.
        listen = replace(plan.listen, host=node.ip if self._multi_node else LOOPBACK, port=port)
        neighbours = Neighbours(on_host, per_gpu)
        return replace(plan, model=model, listen=listen, neighbours=neighbours), options


def _live_nodes() -> list[Node]:
    return [
        Node(node["NodeID"], node["NodeManagerAddress"], int(node["Resources"].get("GPU", 0)))
        for node in ray.nodes()  # type: ignore[no-untyped-call]
        if node["Alive"]
    ]
