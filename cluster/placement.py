"""Chooses each worker's and router's Ray node, and fits its plan to that node."""

import math
from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path

import ray

from kvrelay.cluster.ray_calls import call_ray
from kvrelay.common.config.settings import (
    LOOPBACK,
    ClusterSettings,
    ColocatedRanks,
    ModelSettings,
    RouterPlan,
    WorkerPlan,
)
from kvrelay.common.errors import ConfigError
from kvrelay.common.model.source import ModelSource

_ROLES = "prefill", "decode", "router"
_RANKS_THAT_ALWAYS_FIT = 8  # On a node with fewer CPUs, a rank asks for part of one.


@dataclass(frozen=True)
class RayNode:
    id: str
    ip: str
    num_cpus: float
    num_gpus: int
    is_head: bool
    # How many of each role it takes, from custom resources such as `kvrelay-decode`.
    roles: dict[str, float] = field(compare=False)


@dataclass(frozen=True)
class RankResources:
    """What each rank of a worker asks of Ray."""

    count: int
    cpus: float
    gpus: float
    node: str | None  # None lets Ray pack them onto as few nodes as it can.


class NodePlacer:
    """Decides from the nodes that were alive at the last `refresh`, without calling Ray."""

    def __init__(self, source: ModelSource, settings: ClusterSettings) -> None:
        self._source = source
        self._settings = settings
        self._placed: dict[str, tuple[WorkerPlan, RayNode]] = {}  # By worker.
        self._granted: dict[str, RankResources] = {}
        self._routers: dict[str, tuple[RayNode, int]] = {}  # With its number on its host.
        self._marked_roles: set[str] = set()  # Those that have ever had nodes of their own.
        own_id = ray.get_runtime_context().get_node_id()
        self._nodes = live_nodes()
        self._home = next(node for node in self._nodes if node.id == own_id)

    async def refresh(self) -> None:
        self._nodes = await call_ray(live_nodes)

    def place(self, worker_id: str, plan: WorkerPlan, *, avoid: RayNode | None = None) -> RayNode:
        """Of the nodes with room: its old one, or else the one with the fewest of its role."""
        nodes = self._nodes_for(plan.role)
        if plan.engine.device != "cpu":
            nodes = [node for node in nodes if node.num_gpus] or nodes
        nodes = [node for node in nodes if node.num_cpus] or nodes  # A head is often given none.
        _, old = self._placed.pop(worker_id, (None, None))
        self._granted.pop(worker_id, None)
        of_role = Counter(node for other, node in self._placed.values() if other.role == plan.role)
        of_all = Counter(node for _, node in self._placed.values())

        def order(node: RayNode) -> tuple[int, ...]:
            likes = node == avoid, node != old, of_role[node], of_all[node], node != self._home
            is_full = self._is_full(node, plan.role, of_role[node])
            return is_full, not self._has_room(node, plan), *likes

        self._placed[worker_id] = plan, min(nodes, key=order)
        return self._placed[worker_id][1]

    def forget(self, worker_id: str) -> None:
        self._placed.pop(worker_id, None)
        self._granted.pop(worker_id, None)

    def fit(self, worker_id: str, port: int) -> tuple[WorkerPlan, RankResources]:
        """Place its neighbours first. Raises if Ray could never start it beside them."""
        plan, node = self._placed[worker_id]
        running = (self._placed[other] for other in self._granted)
        self._check_mark(
            node, plan.role, sum(n == node and p.role == plan.role for p, n in running)
        )
        placed, num_ranks = self._placed.values(), plan.engine.num_ranks
        on_host = sum(p.engine.num_ranks for p, other in placed if other.ip == node.ip)
        on_node = [p.engine.num_ranks for p, n in placed if n == node and p.engine.device != "cpu"]
        on_gpu = plan.engine.device == "cuda" or (plan.engine.device == "auto" and node.num_gpus)
        per_gpu = 1
        if node.num_gpus and on_gpu and num_ranks == 1:  # NCCL needs a whole GPU for each rank.
            shared = max(node.num_gpus - sum(ranks for ranks in on_node if ranks > 1), 1)
            per_gpu = math.ceil(on_node.count(1) / shared)
        spans_nodes = self._settings.multi_node and on_gpu and num_ranks > node.num_gpus
        if spans_nodes and num_ranks > 1 and not plan.worker.trusted_network:
            raise ConfigError(
                f"it has {num_ranks} ranks, but its Ray node has {node.num_gpus} GPU(s). Ranks on "
                "several nodes would exchange tokens and hidden states unencrypted. Lower "
                "--tp-size or --pp-size; or accept that with --trusted-network."
            )
        gpus = math.floor(1000 / per_gpu) / 1000 if on_gpu else 0
        bundles = RankResources(
            num_ranks, self._cpus(plan, node), gpus, None if spans_nodes else node.id
        )
        self._grant(worker_id, bundles)
        # With no host, each rank takes its node's address.
        listen = replace(plan.listen, host="" if self._settings.multi_node else LOOPBACK, port=port)
        plan = replace(plan, model=self._model(plan.model), listen=listen)
        colocated_ranks = ColocatedRanks(on_host, per_gpu)
        return replace(
            plan, colocated_ranks=colocated_ranks, spans_nodes=bool(spans_nodes)
        ), bundles

    def place_router(self, name: str, plan: RouterPlan) -> tuple[RayNode, RouterPlan]:
        """Off the head if it can be. Routers on one host take consecutive ports."""
        old, _ = self._routers.pop(name, (None, 0))
        others = self._routers.values()
        on = Counter(node for node, _ in others)
        node = min(
            self._nodes_for("router"),
            key=lambda n: (self._is_full(n, "router", on[n]), n.is_head, n != old, on[n]),
        )
        self._check_mark(node, "router", on[node])
        taken = {number for other, number in others if other.ip == node.ip}
        number = next(number for number in count() if number not in taken)
        self._routers[name] = node, number
        return node, replace(
            plan,
            model=self._model(plan.model),
            http=replace(plan.http, port=plan.http.port and plan.http.port + number),
            router=replace(
                plan.router, served_model_name=plan.router.served_model_name or self._source.name
            ),
        )

    def _nodes_for(self, role: str) -> list[RayNode]:
        """Those that are marked for the role, or else those that are marked for none."""
        nodes = [n for n in self._nodes if self._settings.multi_node or n.ip == self._home.ip]
        marked, unmarked = [n for n in nodes if role in n.roles], [n for n in nodes if not n.roles]
        if marked:
            self._marked_roles.add(role)
        return marked or unmarked or nodes or [self._home]

    def _is_full(self, node: RayNode, role: str, num_there: int) -> bool:
        return role in self._marked_roles and num_there >= node.roles.get(role, 0)

    def _check_mark(self, node: RayNode, role: str, num_there: int) -> None:
        """A lost pod's successor is worth waiting for, since a Service expects the role there."""
        if self._is_full(node, role, num_there):
            raise ConfigError(f"no Ray node has any kvrelay-{role} left. Add one that has.")

    def _cpus(self, plan: WorkerPlan, node: RayNode) -> float:
        if self._settings.cpus_per_rank is not None:
            return self._settings.cpus_per_rank
        return plan.engine.threads or min(node.num_cpus / _RANKS_THAT_ALWAYS_FIT, 1)

    def _has_room(self, node: RayNode, plan: WorkerPlan) -> bool:
        """Without sharing a GPU."""
        plans = [plan, *(other for other, its in self._placed.values() if its == node)]
        cpus = sum(self._cpus(each, node) * each.engine.num_ranks for each in plans)
        gpus = sum(each.engine.num_ranks for each in plans if each.engine.device != "cpu")
        return cpus <= node.num_cpus and (gpus <= node.num_gpus or not node.num_gpus)

    def _grant(self, worker_id: str, bundles: RankResources) -> None:
        nodes = [node for node in self._nodes if bundles.node in (None, node.id)]
        others = [b for b in self._granted.values() if bundles.node in (None, b.node)]
        for kind in ("cpus", "gpus"):
            total = sum(getattr(node, f"num_{kind}") for node in nodes)
            taken = sum(getattr(other, kind) * other.count for other in others)
            if nodes and (wanted := getattr(bundles, kind) * bundles.count) > total - taken + 1e-6:
                hint = "" if self._settings.multi_node else " Other hosts count with --multi-node."
                raise ConfigError(
                    f"it needs {wanted:g} {kind[:3].upper()}(s), but "
                    f"{'the best Ray node' if bundles.node else 'Ray'} has {total:g}, of which "
                    f"other workers hold {taken:g}. Add nodes, or ask for less.{hint}"
                )
        self._granted[worker_id] = bundles

    def _model(self, settings: ModelSettings) -> ModelSettings:
        folder = self._source.folder
        if self._settings.multi_node and not Path(self._source.name).expanduser().is_dir():
            return replace(settings, revision=folder.name)  # The commit that this process has.
        # Ray's processes may have another HOME, and the folder needs no hub.
        return replace(settings, model=str(folder))


def live_nodes() -> list[RayNode]:
    """Blocks until Ray's control service answers."""
    return [
        RayNode(
            node["NodeID"],
            node["NodeManagerAddress"],
            (resources := node["Resources"]).get("CPU", 0),
            int(resources.get("GPU", 0)),
            "node:__internal_head__" in resources,
            {role: n for role in _ROLES if (n := resources.get(f"kvrelay-{role}"))},
        )
        for node in ray.nodes()  # type: ignore[no-untyped-call]
        if node["Alive"]
    ]
