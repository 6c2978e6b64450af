"""Builds one rank of a worker: its shard of the model, its KV pools, its loop and its backends."""

import socket

from kvrelay.common.config.settings import LOOPBACK, WorkerPlan
from kvrelay.common.model.source import open_model
from kvrelay.common.net.addresses import WILDCARDS, advertisable_host, is_loopback, listen
from kvrelay.engine.device.devices import choose_device
from kvrelay.engine.factory import load_on_device
from kvrelay.engine.parallel.communicator import (
    Communicator,
    DistributedCommunicator,
    RendezvousStore,
)
from kvrelay.transfer.assembly import RankTransport
from kvrelay.transfer.backend import BackendContext
from kvrelay.transfer.ranks.rank_transfers import RankTransfers
from kvrelay.worker.fault_injection import FaultInjector
from kvrelay.worker.loop import WorkerLoop
from kvrelay.worker.ranks.capabilities import choose_capabilities


def hosts_of(plan: WorkerPlan) -> tuple[str, str]:
    """The host to listen on, and the host to advertise to routers and other workers."""
    with listen(plan.listen.host) as probe:
        host = probe.getsockname()[0]
    advertised = plan.worker.advertise_host or (socket.gethostname() if host in WILDCARDS else host)
    return host, advertisable_host(advertised)


def host_between_ranks(plan: WorkerPlan) -> str:
    """The host on which the ranks listen for each other.

    gloo and NCCL neither authenticate nor encrypt, so this is loopback whenever it can be.
    """
    if not plan.spans_nodes:
        return LOOPBACK
    host, advertised = hosts_of(plan)
    return advertised if host in WILDCARDS else host


class WorkerRank:
    """What every rank owns, be it rank 0 or a follower."""

    def __init__(self, plan: WorkerPlan, number: int, store: RendezvousStore) -> None:
        """Loads the model. All ranks must call this at once, because they wait for each other."""
        self.host, self.advertised_host = host, advertised = hosts_of(plan)
        device = choose_device(plan.engine.device)
        self.capabilities = capabilities = choose_capabilities(
            plan, on_gpu=device.type == "cuda", on_loopback=is_loopback(host)
        )
        self.source, communicator = open_model(plan.model), Communicator()
        if plan.engine.num_ranks > 1:
            communicator = DistributedCommunicator(
                number, plan.engine, store, host_between_ranks(plan), device
            )
        self.loaded = loaded = load_on_device(
            self.source,
            plan.engine,
            plan.colocated_ranks,
            communicator,
            prefill_only=not capabilities.can_decode,
            shared_pool=capabilities.shared_pool,
        )
        self.loop = loop = WorkerLoop(loaded.watchdog, loaded.stop_computing)
        side, secret = capabilities.transfer_side, plan.access.cluster_secret
        contexts = [
            BackendContext(side, pool, host, advertised, plan.worker, loop.wake, secret)
            for pool in loaded.pools.values()
        ]
        self.transport = RankTransport(
            capabilities.backends, contexts, loaded.info.identity, loop.enqueue
        )
        self.transfers = RankTransfers(self.transport.lane_registry)
        self.faults = faults = self.transport.lane_registry.context.control.faults
        self.fault_injector = FaultInjector(faults, host, secret) if faults.enabled else None
