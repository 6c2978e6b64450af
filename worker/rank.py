"""What every rank of a worker has: its share of the model, a loop, and its side of transfers."""

import socket

from kvrelay.common.model_config import open_model
from kvrelay.common.network import WILDCARDS, advertisable, is_loopback, listen
from kvrelay.common.settings import LOOPBACK, WorkerPlan
from kvrelay.engine.devices import choose_device
from kvrelay.engine.loading import load_rank
from kvrelay.engine.mesh import Board, DistributedMesh, Mesh
from kvrelay.transfer.backend import BackendContext
from kvrelay.transfer.backends import plan_for
from kvrelay.transfer.desk import Desk
from kvrelay.transfer.station import Station
from kvrelay.worker.loop import Loop


def hosts_of(plan: WorkerPlan) -> tuple[str, str]:
    """The address to listen on, and the one to tell others."""
    with listen(plan.listen.host) as probe:
        host = probe.getsockname()[0]
    told = plan.worker.advertise_host or (socket.gethostname() if host in WILDCARDS else host)
    return host, advertisable(told)


def host_between_ranks(plan: WorkerPlan) -> str:
    """Where the ranks listen for each other. gloo and NCCL check no caller and encrypt nothing."""
    if not plan.spans_nodes:
        return LOOPBACK
    host, advertised = hosts_of(plan)
    return advertised if host in WILDCARDS else host


class Rank:
    def __init__(self, plan: WorkerPlan, number: int, board: Board) -> None:
        """All ranks build theirs together."""
        self.host, self.advertised_host = host, advertised = hosts_of(plan)
        device = choose_device(plan.engine.device)
        backends = plan_for(
            plan.worker, on_gpu=device.type == "cuda", on_loopback=is_loopback(host)
        )
        self.source, mesh = open_model(plan.model), Mesh()
        if plan.engine.num_ranks > 1:
            mesh = DistributedMesh(number, plan.engine, board, host_between_ranks(plan), device)
        self.loaded = loaded = load_rank(
            self.source,
            plan.engine,
            plan.neighbours,
            mesh,
            prefill_only=plan.role == "prefill",
            shared_pool=backends.needs_shared_pool(plan.role),
        )
        self.loop = loop = Loop(loaded.stage.pulse, loaded.stage.cores.release)
        secret = plan.access.cluster_secret
        contexts = [
            BackendContext(plan.role, pool, host, advertised, plan.worker, loop.wake, secret)
            for pool in loaded.pools.values()
        ]
        self.station = Station(backends, contexts, loaded.info.identity, loop.call)
        self.desk = Desk(self.station.handoffs)
        self.faults = self.station.handoffs.context.mail.faults
