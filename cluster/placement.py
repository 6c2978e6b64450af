"""Chooses the Ray node of each worker and router, and adapts its plan to that node.

A *plan* is the settings with which a worker or a router starts.
"""

import copy
import math
from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import count

import ray

from kvrelay.cluster.plans import settings_for_actors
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
# By default a rank asks for one CPU, or for less if this many ranks would not fit on its node.
_RANKS_THAT_ALWAYS_FIT = 8


class NoRoomError(ConfigError):
    """Ray has no free CPUs, GPUs or node for a worker or a router."""


@dataclass(frozen=True)
class RayNode:
    """A live node of the Ray cluster, and its resources."""

    id: str
    ip: str
    num_cpus: float
    num_gpus: int
    is_head: bool
    # How many workers or routers of each role the node takes. The operator *marks* a node for a
    # role with a custom Ray resource such as `kvrelay-decode`.
    roles: dict[str, float] = field(compare=False)


@dataclass(frozen=True)
class RankResources:
    """The number of a worker's ranks, and the CPUs and GPUs that each asks of Ray."""

    count: int
    cpus: float
    gpus: float
    node: str | None  # A node's id. None lets Ray pack the ranks onto as few nodes as it can.


class NodePlacer:
    """Assigns workers and routers to Ray nodes, and counts the resources that they take.

    It decides from the nodes that were alive at the last `refresh`, so only that method waits for
    Ray. For a worker, call `place` and then `fit`.
    """

    def __init__(self, source: ModelSource, settings: ClusterSettings) -> None:
        self._source = source
        self._settings = settings
        # The ids of the workers that a rollout is about to stop. Their successors' shares of a
        # host's cores and memory must not be smaller because of them.
        self.outgoing: set[str] = set()
        # What routers open, once a rollout has replaced `source`, whose files may then be deleted.
        self.router_model: ModelSettings | None = None
        self._placed: dict[str, tuple[WorkerPlan, RayNode]] = {}  # By worker id.
        self._granted: dict[str, RankResources] = {}  # By worker id, once it has passed `fit`.
        # By router name: its node, and its index among the routers of that host.
        self._routers: dict[str, tuple[RayNode, int]] = {}
        self._marked_roles: set[str] = set()  # Roles for which some node is or was marked.
        own_id = ray.get_runtime_context().get_node_id()
        self._nodes = live_nodes()
        self._own_node = next(node for node in self._nodes if node.id == own_id)

    async def refresh(self) -> None:
        self._nodes = await call_ray(live_nodes)

    def place(self, worker_id: str, plan: WorkerPlan, *, avoid: RayNode | None = None) -> RayNode:
        """Choose a worker's node, which is `avoid` only if no other node has room.

        Among nodes with room, prefer the worker's previous node, then the one with the fewest
        workers of its role.
        """
        nodes = self._nodes_for(plan.role)
        if plan.engine.may_use_cuda:
            nodes = [node for node in nodes if node.num_gpus] or nodes
        # Skip nodes without CPUs, as Ray's head node often is.
        nodes = [node for node in nodes if node.num_cpus] or nodes
        _, previous = self._placed.pop(worker_id, (None, None))
        self._granted.pop(worker_id, None)
        role_workers_on = Counter(
            node for other, node in self._staying() if other.role == plan.role
        )
        workers_on = Counter(node for _, node in self._staying())
        slots_taken_on = Counter(n for p, n in self._placed.values() if p.role == plan.role)

        def order(node: RayNode) -> tuple[int, ...]:
            preferences = (
                node == avoid,
                node != previous,
                role_workers_on[node],
                workers_on[node],
                node != self._own_node,
            )
            is_full = self._is_full(node, plan.role, slots_taken_on[node])
            return is_full, not self._has_room(node, plan), *preferences

        self._placed[worker_id] = plan, min(nodes, key=order)
        return self._placed[worker_id][1]

    def forget(self, worker_id: str) -> None:
        self._placed.pop(worker_id, None)
        self._granted.pop(worker_id, None)

    def has_room_for(self, plan: WorkerPlan, *, without: str | None = None) -> bool:
        """Whether one more worker could start now, or once the worker `without` has stopped."""
        trial = copy.copy(self)
        trial._placed, trial._granted = dict(self._placed), dict(self._granted)
        if without:
            trial.forget(without)
        trial.place("trial", plan)
        try:
            trial.fit("trial", 0)
        except NoRoomError:
            return False
        return True

    def may_take_role(self, worker_id: str, role: str) -> bool:
        """Whether the worker's node is one on which a worker of `role` may run."""
        _, node = self._placed[worker_id]
        num_there = sum(n == node and p.role == role for p, n in self._placed.values())
        return node in self._nodes_for(role) and not self._is_full(node, role, num_there)

    def note_role(self, worker_id: str, role: str) -> None:
        """Count a running worker in the role to which it has switched."""
        plan, node = self._placed[worker_id]
        self._placed[worker_id] = replace(plan, role=role), node

    def bundles_with(self, plan: WorkerPlan, count: int) -> list[dict[str, float]]:
        """What the running workers and `count` new ones need, for Ray's autoscaler.

        Each bundle must lie on one node. The list is empty if a new node could not be used.
        """
        if not self._settings.multi_node:
            return []
        # Take a new node to be like the best one that the role has now.
        node = max(self._nodes_for(plan.role), key=lambda node: (node.num_gpus, node.num_cpus))
        on_gpu = plan.engine.device == "cuda" or (plan.engine.device == "auto" and node.num_gpus)
        spans_nodes = on_gpu and plan.engine.num_ranks > node.num_gpus > 0
        cpus, node_id = self._cpus_per_rank(plan, node), None if spans_nodes else node.id
        new = RankResources(plan.engine.num_ranks, cpus, int(bool(on_gpu)), node_id)
        workers = [(self._placed[id_][0].role, held) for id_, held in self._granted.items()]
        bundles = []
        for role, ranks in [*workers, *[(plan.role, new)] * count]:
            together = ranks.count if ranks.node else 1
            bundle = {"CPU": ranks.cpus * together, "GPU": ranks.gpus * together}
            mark = {f"kvrelay-{role}": 1} if role in self._marked_roles else {}
            bundles += [bundle | mark, *[bundle] * (ranks.count // together - 1)]
        bundles = [{name: amount for name, amount in each.items() if amount} for each in bundles]
        return [bundle for bundle in bundles if bundle]

    def fit(self, worker_id: str, port: int) -> tuple[WorkerPlan, RankResources]:
        """Return a placed worker's plan, adapted to its node, and the resources to ask of Ray.

        Place all workers that start together first, because a worker's share of its host and GPU
        depends on the other workers. Raises if Ray could never start the worker beside those that
        have already passed `fit`.
        """
        plan, node = self._placed[worker_id]
        running = (self._placed[other] for other in self._granted)
        self._check_not_full(
            node, plan.role, sum(n == node and p.role == plan.role for p, n in running)
        )
        placed, num_ranks = self._placed.values(), plan.engine.num_ranks
        ranks_on_host = sum(
            p.engine.num_ranks for p, n in self._staying(worker_id) if n.ip == node.ip
        )
        gpu_worker_sizes = [
            p.engine.num_ranks for p, n in placed if n == node and p.engine.may_use_cuda
        ]
        on_gpu = plan.engine.device == "cuda" or (plan.engine.device == "auto" and node.num_gpus)
        ranks_per_gpu = 1
        # Only workers of one rank share a GPU: NCCL needs a whole GPU for each rank.
        if node.num_gpus and on_gpu and num_ranks == 1:
            num_shared_gpus = max(
                node.num_gpus - sum(ranks for ranks in gpu_worker_sizes if ranks > 1), 1
            )
            ranks_per_gpu = math.ceil(gpu_worker_sizes.count(1) / num_shared_gpus)
        spans_nodes = self._settings.multi_node and on_gpu and num_ranks > node.num_gpus
        if spans_nodes and num_ranks > 1 and not plan.worker.trusted_network:
            raise ConfigError(
                f"it has {num_ranks} ranks, but its Ray node has {node.num_gpus} GPU(s). Ranks on "
                "several nodes would exchange tokens and hidden states unencrypted. Lower "
                "--tp-size or --pp-size; or accept that with --trusted-network."
            )
        gpus = math.floor(1000 / ranks_per_gpu) / 1000 if on_gpu else 0
        needed = RankResources(
            num_ranks, self._cpus_per_rank(plan, node), gpus, None if spans_nodes else node.id
        )
        self._grant(worker_id, needed)
        # With no host, each rank takes its node's address.
        listen = replace(plan.listen, host="" if self._settings.multi_node else LOOPBACK, port=port)
        plan = replace(plan, listen=listen)
        colocated_ranks = ColocatedRanks(ranks_on_host, ranks_per_gpu)
        return replace(plan, colocated_ranks=colocated_ranks, spans_nodes=bool(spans_nodes)), needed

    def place_router(self, name: str, plan: RouterPlan) -> tuple[RayNode, RouterPlan]:
        """Choose a router's node, and return it with the router's plan for that node.

        Ray's head node is the last choice. Routers on one host take consecutive ports.
        """
        previous, _ = self._routers.pop(name, (None, 0))
        others = self._routers.values()
        routers_on = Counter(node for node, _ in others)
        node = min(
            self._nodes_for("router"),
            key=lambda n: (
                self._is_full(n, "router", routers_on[n]),
                n.is_head,
                n != previous,
                routers_on[n],
            ),
        )
        self._check_not_full(node, "router", routers_on[node])
        taken = {number for other, number in others if other.ip == node.ip}
        number = next(number for number in count() if number not in taken)
        self._routers[name] = node, number
        return node, replace(
            plan,
            model=self.router_model or self.model_for_actors(plan.model),
            http=replace(plan.http, port=plan.http.port and plan.http.port + number),
            router=replace(
                plan.router, served_model_name=plan.router.served_model_name or self._source.name
            ),
        )

    def model_for_actors(self, settings: ModelSettings) -> ModelSettings:
        """The settings with which an actor opens the model that the cluster started with."""
        return settings_for_actors(self._source, settings, multi_node=self._settings.multi_node)

    def _staying(self, including: str | None = None) -> list[tuple[WorkerPlan, RayNode]]:
        """The placed workers that are not outgoing, and in any case the worker `including`."""
        outgoing = self.outgoing - {including}
        return [each for worker_id, each in self._placed.items() if worker_id not in outgoing]

    def _nodes_for(self, role: str) -> list[RayNode]:
        """The nodes that are marked for `role`, or else the nodes that are marked for no role."""
        nodes = [n for n in self._nodes if self._settings.multi_node or n.ip == self._own_node.ip]
        marked, unmarked = [n for n in nodes if role in n.roles], [n for n in nodes if not n.roles]
        if marked:
            self._marked_roles.add(role)
        return marked or unmarked or nodes or [self._own_node]

    def _is_full(self, node: RayNode, role: str, num_there: int) -> bool:
        return role in self._marked_roles and num_there >= node.roles.get(role, 0)

    def _check_not_full(self, node: RayNode, role: str, num_there: int) -> None:
        """Raise if the role has marked nodes and `node` takes no more of that role.

        Waiting for a lost pod's replacement is better than using another node, because a Kubernetes
        Service sends the role's traffic only to the role's own pods.
        """
        if self._is_full(node, role, num_there):
            raise NoRoomError(f"no Ray node has any kvrelay-{role} left. Add one that has.")

    def _cpus_per_rank(self, plan: WorkerPlan, node: RayNode) -> float:
        if self._settings.cpus_per_rank is not None:
            return self._settings.cpus_per_rank
        return plan.engine.threads or min(node.num_cpus / _RANKS_THAT_ALWAYS_FIT, 1)

    def _has_room(self, node: RayNode, plan: WorkerPlan) -> bool:
        """Whether one more worker fits on `node` without sharing a GPU or exceeding its CPUs."""
        plans = [
            plan,
            *(other for other, other_node in self._placed.values() if other_node == node),
        ]
        cpus = sum(self._cpus_per_rank(each, node) * each.engine.num_ranks for each in plans)
        gpus = sum(each.engine.num_ranks for each in plans if each.engine.may_use_cuda)
        return cpus <= node.num_cpus and (gpus <= node.num_gpus or not node.num_gpus)

    def _grant(self, worker_id: str, needed: RankResources) -> None:
        """Record a worker's resources. Raise if other workers have left too little."""
        nodes = [node for node in self._nodes if needed.node in (None, node.id)]
        others = [b for b in self._granted.values() if needed.node in (None, b.node)]
        for kind in ("cpus", "gpus"):
            total = sum(getattr(node, f"num_{kind}") for node in nodes)
            taken = sum(getattr(other, kind) * other.count for other in others)
            if nodes and (wanted := getattr(needed, kind) * needed.count) > total - taken + 1e-6:
                hint = "" if self._settings.multi_node else " Other hosts count with --multi-node."
                raise NoRoomError(
                    f"it needs {wanted:g} {kind[:3].upper()}(s), but "
                    f"{'the best Ray node' if needed.node else 'Ray'} has {total:g}, of which "
                    f"other workers hold {taken:g}. Add nodes, or ask for less.{hint}"
                )
        self._granted[worker_id] = needed


def live_nodes() -> list[RayNode]:
    """List Ray's live nodes. Blocks until Ray's control service answers."""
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
