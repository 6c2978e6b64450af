"""What every rank of a worker has: its share of the model, a loop, and its side of transfers."""

import socket

from kvrelay.common.config.settings import LOOPBACK, WorkerPlan
from kvrelay.common.model.source import open_model
from kvrelay.common.net.addresses import WILDCARDS, advertisable_host, is_loopback, listen
from kvrelay.engine.device.devices import choose_device
from kvrelay.engine.loading import load_rank
from kvrelay.engine.parallel.communicator import (
    Communicator,
    DistributedCommunicator,
    RendezvousStore,
)
from kvrelay.transfer.assembly import RankTransport
from kvrelay.transfer.backend import BackendContext
from kvrelay.transfer.backends.registry import plan_backends_for_machine
from kvrelay.transfer.ranks.rank_transfers import RankTransfers
from kvrelay.worker.loop import WorkerLoop


def hosts_of(plan: WorkerPlan) -> tuple[str, str]:
    """The address to listen on, and the one to tell others."""
    with listen(plan.listen.host) as probe:
        host = probe.getsockname()[0]
    told = plan.worker.advertise_host or (socket.gethostname() if host in WILDCARDS else host)
    return host, advertisable_host(told)


def host_between_ranks(plan: WorkerPlan) -> str:
    """Where the ranks listen for each other. gloo and NCCL check no caller and encrypt nothing."""
    if not plan.spans_nodes:
        return LOOPBACK
    host, advertised = hosts_of(plan)
    return advertised if host in WILDCARDS else host


class WorkerRank:
    def __init__(self, plan: WorkerPlan, number: int, board: RendezvousStore) -> None:
        """All ranks build theirs together."""
        self.host, self.advertised_host = host, advertised = hosts_of(plan)
        device = choose_device(plan.engine.device)
        backends = plan_backends_for_machine(
            plan.worker, on_gpu=device.type == "cuda", on_loopback=is_loopback(host)
        )
        self.source, communicator = open_model(plan.model), Communicator()
        if plan.engine.num_ranks > 1:
            communicator = DistributedCommunicator(
                number, plan.engine, board, host_between_ranks(plan), device
            )
        self.loaded = loaded = load_rank(
            self.source,
            plan.engine,
            plan.colocated_ranks,
            communicator,
            prefill_only=plan.role == "prefill",
            shared_pool=backends.needs_shared_pool(plan.role),
        )
        self.loop = loop = WorkerLoop(loaded.stage.watchdog, loaded.stage.cores.release)
        secret = plan.access.cluster_secret
        contexts = [
            BackendContext(plan.role, pool, host, advertised, plan.worker, loop.wake, secret)
            for pool in loaded.pools.values()
        ]
        self.transport = RankTransport(backends, contexts, loaded.info.identity, loop.call)
        self.rank_transfers = RankTransfers(self.transport.lane_registry)
        self.faults = self.transport.lane_registry.context.control.faults
