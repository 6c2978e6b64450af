"""The list of transfer backends, and the choice of which ones a worker offers, in which order.

There are two kinds. In a *host* backend (shm, tcp, fake), decode itself copies the KV into its
pool. In a *one-sided* backend (mooncake, nixl, mori, ascend), a library lets prefill write straight
into decode's memory. Decode then needs a *fence*: a way to stop a failed transfer's late writes.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import entry_points
from importlib.util import find_spec

from kvrelay.common.config.settings import BACKEND_ENTRY_POINTS, WorkerSettings
from kvrelay.common.errors import ConfigError
from kvrelay.transfer.backend import Backend, BackendContext
from kvrelay.transfer.backends import ascend, mooncake, mori, nixl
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
    "mori": mori.start,
    "ascend": ascend.start,
    "fake": FakeBackend,
}
# The backends in which the receiver does the final copy, through host memory.
HOST_BACKENDS = {"shm", "tcp", "fake"}
# The one-sided backends that `auto` may use, and their Python packages, of which one is enough.
_PACKAGES = {"nixl": ("nixl_cu12", "nixl_cu13"), "mooncake": ("mooncake",)}


@dataclass(frozen=True)
class BackendPlan:
    """The backends that a worker will try to start, chosen before its KV pools are allocated."""

    factories: dict[str, BackendFactory]  # By name, best first.
    # If True, a backend that cannot start is skipped. If False, its error is raised.
    optional: bool

    def needs_shared_pool(self, role: str) -> bool:
        """Whether the KV pool must be backed by a file descriptor.

        Under shm, decode reads prefill's pool through that file. Under a one-sided backend, decode
        maps its own pool a second time, for the fence. MemFabric (ascend) registers whole 2 MiB
        pages on both sides, and only such a pool starts and ends on those.
        """
        if role == "prefill":
            return bool(self.factories.keys() & {"shm", "ascend"})
        return bool(self.factories.keys() - HOST_BACKENDS)

    def start(self, context: BackendContext) -> list[Backend]:
        """Start the backends on one pool. Raise `ConfigError` if none starts."""
        backends = []
        for name, start in self.factories.items():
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
            raise ConfigError(f"none of the backends {', '.join(self.factories)} can start")
        return backends


def plan_backends_for_machine(
    settings: WorkerSettings, *, on_gpu: bool, on_loopback: bool
) -> BackendPlan:
    """Call `plan_backends` with this machine's RDMA devices. Raise if a named one is missing."""
    devices = usable_rdma_devices()
    plan = plan_backends(
        settings.transfer_backend,
        on_gpu=on_gpu,
        on_loopback=on_loopback,
        has_rdma=bool(devices),
        trusted_network=settings.trusted_network,
    )
    if plan.factories.keys() - HOST_BACKENDS:
        check_named_devices(settings.disaggregation_ib_device, devices)
    return plan


def plan_backends(
    wanted: str, *, on_gpu: bool, on_loopback: bool, has_rdma: bool, trusted_network: bool = False
) -> BackendPlan:
    """Resolve `wanted`, the value of --transfer-backend, to the backends to offer."""
    if wanted != "auto":
        return BackendPlan({wanted: _find_factory(wanted)}, optional=False)
    libraries = [name for name, packages in _PACKAGES.items() if any(map(find_spec, packages))]
    if on_loopback:
        # A worker on loopback never offers Mooncake, which would listen on every interface. It
        # offers NIXL only on a GPU, because between CPU workers on one host shm is at least as
        # fast.
        libraries = [name for name in libraries if name == "nixl" and on_gpu]
    if libraries and not trusted_network:
        # Mooncake and NIXL do not authenticate their peers. Even on loopback, any account on the
        # machine could read and write the pool through them.
        _log_lost_speed(libraries, on_gpu=on_gpu, has_rdma=has_rdma)
        libraries = []
    if on_gpu:
        names = [*libraries, "tcp"]
    else:
        # Without RDMA, Mooncake and NIXL run over TCP too. The tcp backend then comes before them,
        # because a failed tcp transfer leaves no late writes to stop.
        names = ["shm", *libraries, "tcp"] if has_rdma else ["shm", "tcp", *libraries]
    return BackendPlan({name: _BUILT_IN[name] for name in names}, optional=True)


def _log_lost_speed(left_out: list[str], *, on_gpu: bool, has_rdma: bool) -> None:
    """Log the bandwidth that is lost because the `left_out` backends need --trusted-network."""
    if on_gpu:
        loss = "KV goes through host memory and tcp, at a few GB/s (NVLink or RDMA: tens of GB/s)"
    elif has_rdma:
        loss = "KV crosses machines over encrypted tcp, at about 1 GB/s (RDMA: tens of GB/s)"
    else:
        loss = "KV crosses machines over encrypted tcp, at about 1 GB/s (unencrypted: a few GB/s)"
    logger.log(
        logging.WARNING if on_gpu or has_rdma else logging.INFO,
        "not using %s, which would not authenticate peers. %s. If you trust every account on this "
        "machine and every host that can reach it, pass --trusted-network.",
        *(" or ".join(left_out), loss),
    )


def _find_factory(name: str) -> BackendFactory:
    """The factory of a built-in backend, or of an installed plug-in."""
    if name in _BUILT_IN:
        return _BUILT_IN[name]
    plug_ins = entry_points(group=BACKEND_ENTRY_POINTS)
    if name not in plug_ins.names:
        raise ConfigError(f"the {name} backend is not installed on this node")
    try:
        start: BackendFactory = plug_ins[name].load()
    except Exception as error:  # A plug-in may raise anything when it is imported.
        raise ConfigError(f"the {name} backend cannot load: {error}") from error
    return start
