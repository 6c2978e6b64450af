"""Decides what a worker loads at start-up, from the role that it is started in.

The output head, the KV pools and the transfer backends all follow from the `Capabilities` that are
chosen here. A worker that switches its role loads the rest then: see worker/role_switch.py.
"""

from dataclasses import dataclass

from kvrelay.common.config.settings import WorkerPlan
from kvrelay.transfer.backends.registry import BackendPlan, plan_backends_for_machine


@dataclass(frozen=True)
class Capabilities:
    """What a worker starts with. Each rank derives the same value from the worker's plan."""

    # Whether the worker can generate tokens. If not, it saves the memory of the output head, the
    # sampler's buffers, the draft model and HiSparse's host pool.
    can_decode: bool
    transfer_side: str  # Whether its backends send KV ("prefill") or receive KV ("decode").
    backends: BackendPlan
    shared_pool: bool  # Whether the backends need KV pools that can be mapped a second time.


def choose_capabilities(plan: WorkerPlan, *, on_gpu: bool, on_loopback: bool) -> Capabilities:
    """The smallest set of capabilities with which the plan's role can run, and can switch."""
    backends = plan_backends_for_machine(plan.worker, on_gpu=on_gpu, on_loopback=on_loopback)
    # A pool cannot be made shareable later. A worker with HiSparse never switches.
    roles = [plan.role] if plan.engine.enable_hisparse else ["prefill", "decode"]
    return Capabilities(
        can_decode=plan.role == "decode",
        transfer_side=plan.role,
        backends=backends,
        shared_pool=any(map(backends.needs_shared_pool, roles)),
    )
