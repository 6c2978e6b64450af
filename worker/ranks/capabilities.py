"""Decides what a worker loads at start-up, from the role that it is started in.

No other code in a worker branches on the role's name. The output head, the KV pools and the
transfer backends all follow from the `Capabilities` that are chosen here.
"""

from dataclasses import dataclass

from kvrelay.common.config.settings import WorkerPlan
from kvrelay.transfer.backends.registry import BackendPlan, plan_backends_for_machine


@dataclass(frozen=True)
class Capabilities:
    """What a worker is equipped for. Each rank derives the same value from the worker's plan."""

    # Whether the worker can generate tokens. If not, it saves the memory of the output head, the
    # sampler's buffers, HiSparse's host pool and the CUDA graphs.
    can_decode: bool
    transfer_side: str  # Whether its backends send KV ("prefill") or receive KV ("decode").
    backends: BackendPlan
    shared_pool: bool  # Whether the backends need KV pools that can be mapped a second time.


def choose_capabilities(plan: WorkerPlan, *, on_gpu: bool, on_loopback: bool) -> Capabilities:
    """The smallest set of capabilities with which the plan's role can run."""
    backends = plan_backends_for_machine(plan.worker, on_gpu=on_gpu, on_loopback=on_loopback)
    return Capabilities(
        can_decode=plan.role == "decode",
        transfer_side=plan.role,
        backends=backends,
        shared_pool=backends.needs_shared_pool(plan.role),
    )
