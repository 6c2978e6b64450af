"""Which backends a worker offers, in which order."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import entry_points
from importlib.util import find_spec

from kvrelay.common.config.settings import BACKEND_ENTRY_POINTS, WorkerSettings
from kvrelay.common.errors import ConfigError
from kvrelay.transfer.backend import Backend, BackendContext
from kvrelay.transfer.backends import mooncake, nixl
from kvrelay.transfer.backends.fake import FakeBackend
from kvrelay.transfer.backends.rdma import check_named_devices, usable_rdma_devices
from kvrelay.transfer.backends.shm import ShmBackend
from kvrelay.transfer.backends.tcp import TcpBackend

logger = logging.getLogger(__name__)

BackendFactory = Callable[[BackendContext], Backend]

_BUILT_IN: dict[str, BackendFactory] = {
    "shm": ShmBackend,
    "tcp": TcpBackend,
    "mooncake": mooncake.start,
    "nixl": nixl.start,
    "fake": FakeBackend,
}
# These copy through the host, and the receiver does the last copy.
HOST_BACKENDS = {"shm", "tcp", "fake"}
_PACKAGES = {"nixl": ("nixl_cu12", "nixl_cu13"), "mooncake": ("mooncake",)}


@dataclass(frozen=True)
class BackendPlan:
    starters: dict[str, BackendFactory]  # Best first.
    optional: bool  # Whether one that cannot start is simply left out.

    def needs_shared_pool(self, role: str) -> bool:
        """Decode reads prefill's pool for shm, and maps its own again for a fence."""
        return (
            "shm" in self.starters if role == "prefill" else bool({*self.starters} - HOST_BACKENDS)
        )

    def start(self, context: BackendContext) -> list[Backend]:
        backends = []
        for name, start in self.starters.items():
            try:
                backends.append(start(context))
            except Exception as error:  # Each library has exceptions of its own.
                if self.optional:
                    level = logging.INFO if name in HOST_BACKENDS else logging.WARNING
                    logger.log(level, "not offering the %s backend: %s", name, error)
                elif isinstance(error, ConfigError):
                    raise
                else:
                    raise ConfigError(f"the {name} backend cannot start: {error}") from error
        if not backends:
            raise ConfigError(f"none of the backends {', '.join(self.starters)} can start")
        return backends


def plan_backends_for_machine(
    settings: WorkerSettings, *, on_gpu: bool, on_loopback: bool
) -> BackendPlan:
    """`plan_backends` for this machine. Raises if the RDMA devices that were named are not here."""
    devices = usable_rdma_devices()
    plan = plan_backends(
        settings.transfer_backend,
        on_gpu=on_gpu,
        on_loopback=on_loopback,
        has_rdma=bool(devices),
        trusted_network=settings.trusted_network,
    )
    if plan.starters.keys() - HOST_BACKENDS:
        check_named_devices(settings.disaggregation_ib_device, devices)
    return plan


def plan_backends(
    wanted: str, *, on_gpu: bool, on_loopback: bool, has_rdma: bool, trusted_network: bool = False
) -> BackendPlan:
    if wanted != "auto":
        return BackendPlan({wanted: _find(wanted)}, optional=False)
    direct = [name for name, packages in _PACKAGES.items() if any(map(find_spec, packages))]
    if on_loopback:
        # Mooncake would listen on every interface. On one host's CPU, neither beats shm.
        direct = [name for name in direct if name == "nixl" and on_gpu]
    if direct and not trusted_network:
        # Even on loopback, any account on the machine could read and write the pool through them.
        _log_lost_speed(direct, on_gpu=on_gpu, has_rdma=has_rdma)
        direct = []
    if on_gpu:
        names = [*direct, "tcp"]
    else:
        # Without RDMA both libraries run over TCP too, and need a fence that ours does not.
        names = ["shm", *direct, "tcp"] if has_rdma else ["shm", "tcp", *direct]
    return BackendPlan({name: _BUILT_IN[name] for name in names}, optional=True)


def _log_lost_speed(left_out: list[str], *, on_gpu: bool, has_rdma: bool) -> None:
    if on_gpu:
        loss = "KV goes through host memory and tcp, at a few GB/s; NVLink or RDMA moves tens"
    elif has_rdma:
        loss = "KV crosses machines over encrypted tcp, at about 1 GB/s; RDMA moves tens"
    else:
        loss = "KV crosses machines over encrypted tcp, at about 1 GB/s; in clear it moves a few"
    logger.log(
        logging.WARNING if on_gpu or has_rdma else logging.INFO,
        "not using %s, which would check no caller. %s. If you trust every account on this "
        "machine and every host that can reach it, pass --trusted-network.",
        *(" or ".join(left_out), loss),
    )


def _find(name: str) -> BackendFactory:
    if name in _BUILT_IN:
        return _BUILT_IN[name]
    plug_ins = entry_points(group=BACKEND_ENTRY_POINTS)
    if name not in plug_ins.names:
        raise ConfigError(f"the {name} backend is not installed on this node")
    try:
        start: BackendFactory = plug_ins[name].load()
    except Exception as error:  # Importing runs a stranger's code.
        raise ConfigError(f"the {name} backend cannot load: {error}") from error
    return start
