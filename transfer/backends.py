"""Which backends a worker offers, in which order."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import entry_points
from importlib.util import find_spec

from kvrelay.common.errors import ConfigError
from kvrelay.common.settings import BACKEND_ENTRY_POINTS
from kvrelay.transfer import mooncake, nixl
from kvrelay.transfer.backend import Backend, BackendContext
from kvrelay.transfer.fake import FakeBackend
from kvrelay.transfer.shm import ShmBackend
from kvrelay.transfer.tcp import TcpBackend

logger = logging.getLogger(__name__)

Starter = Callable[[BackendContext], Backend]

_BUILT_IN: dict[str, Starter] = {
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
    starters: dict[str, Starter]  # Best first.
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
                    logger.info("not offering the %s backend: %s", name, error)
                elif isinstance(error, ConfigError):
                    raise
                else:
                    raise ConfigError(f"the {name} backend cannot start: {error}") from error
        if not backends:
            raise ConfigError(f"none of the backends {', '.join(self.starters)} can start")
        return backends


def plan_backends(wanted: str, *, on_gpu: bool, on_loopback: bool, has_rdma: bool) -> BackendPlan:
    if wanted != "auto":
        return BackendPlan({wanted: _find(wanted)}, optional=False)
    direct = [name for name, packages in _PACKAGES.items() if any(map(find_spec, packages))]
    if on_loopback:
        # Mooncake would listen on every interface. On one host's CPU, neither beats shm.
        direct = [name for name in direct if name == "nixl" and on_gpu]
    if on_gpu:
        names = [*direct, "tcp"]
    else:
        # Without RDMA both libraries run over TCP too, and need a fence that ours does not.
        names = ["shm", *direct, "tcp"] if has_rdma else ["shm", "tcp", *direct]
    return BackendPlan({name: _BUILT_IN[name] for name in names}, optional=True)


def _find(name: str) -> Starter:
    if name in _BUILT_IN:
        return _BUILT_IN[name]
    plug_ins = entry_points(group=BACKEND_ENTRY_POINTS)
    if name not in plug_ins.names:
        raise ConfigError(f"the {name} backend is not installed on this node")
    try:
        start: Starter = plug_ins[name].load()
    except Exception as error:  # Importing runs a stranger's code.
        raise ConfigError(f"the {name} backend cannot load: {error}") from error
    return start
