"""The `mooncake` backend, on Mooncake's Transfer Engine.

Decode registers its KV pool through *address windows*: extra mappings of the pool. To stop the late
writes of a failed transfer, decode unregisters a window and maps blank memory over it. See
safety/address_windows.py.
"""

import json
import logging
import math
import os
from typing import Any

from kvrelay.common.errors import ConfigError
from kvrelay.common.net.addresses import join_address
from kvrelay.transfer.backend import Backend, BackendContext
from kvrelay.transfer.backends.rdma import check_named_devices, usable_rdma_devices
from kvrelay.transfer.one_sided import OneSidedBackend
from kvrelay.transfer.plan import CopyRange

logger = logging.getLogger(__name__)

_MAX_BATCH = 256  # Mooncake's TCP queue overflows on batches of thousands of copies.
_RETIRED_WINDOWS_KEPT = 8


class MooncakeLibrary:
    """The `Library` adapter for Mooncake. It turns the engine's error codes into `OSError`."""

    def __init__(self, context: BackendContext) -> None:
        self._num_bytes = context.memory.num_bytes
        self._retired: list[int] = []
        for name, value in {
            "MC_LOG_LEVEL": "ERROR",
            "MC_TCP_ENABLE_CONNECTION_POOL": "true",  # Otherwise each write uses up a port.
            "MC_TCP_SLICE_SIZE": str(1 << 20),
            "MC_TRANSFER_TIMEOUT": str(math.ceil(context.settings.transfer_timeout_s)),
        }.items():
            os.environ.setdefault(name, value)
        try:
            from mooncake.engine import TransferEngine
        except ImportError as error:
            extra = "mooncake" if context.memory.gpu is None else "mooncake-cuda"
            raise ConfigError(
                f"the mooncake backend cannot load ({error}). In a clone, run: "
                f"pip install '.[{extra}]' && apt-get install libibverbs1 libnuma1 libcurl4"
            ) from error
        devices = context.settings.disaggregation_ib_device or ""
        self.engine = TransferEngine()
        self.protocol = _protocol(self.engine, devices)
        host = context.advertised_host
        _check("start", self.engine.initialize(host, "P2PHANDSHAKE", self.protocol, devices))
        self._endpoint = join_address(host, self.engine.get_rpc_port())

    def register(self, address: int) -> None:
        _check("register memory", self.engine.register_memory(address, self._num_bytes))

    def unregister(self, address: int) -> None:
        # Over TCP, blanking the address window is enough to stop a late write. If Mooncake also
        # refused that write, the sender would back off for seconds, with its healthy transfers
        # queued behind the refused write. So over TCP a window is unregistered only much later.
        self._retired.append(address)
        if self.protocol == "rdma" or len(self._retired) > _RETIRED_WINDOWS_KEPT:
            _check("unregister memory", self.engine.unregister_memory(self._retired.pop(0)))

    def endpoint(self) -> bytes:
        return self._endpoint.encode()

    def write(self, endpoint: bytes, copies: list[CopyRange]) -> None:
        for first in range(0, len(copies), _MAX_BATCH):
            columns = map(list, zip(*copies[first : first + _MAX_BATCH], strict=True))
            _check("write", self.engine.batch_transfer_sync_write(endpoint.decode(), *columns))

    def close(self) -> None:
        del self.engine


def _protocol(engine: Any, devices: str) -> str:
    """The protocol that the engine will really use. Told "rdma", it may fall back to TCP."""
    if "MC_FORCE_TCP" in os.environ or not (devices or usable_rdma_devices()):
        return "tcp"
    # For each kind of memory, the topology has a list of preferred devices and a list of others.
    topology = json.loads(engine.get_local_topology(devices))
    found = sorted({name for lists in topology.values() for names in lists for name in names})
    check_named_devices(devices, found)
    if not found:
        logger.warning("Mooncake can use none of this machine's RDMA devices, and will use TCP")
    return "rdma" if found else "tcp"


def _check(action: str, code: int) -> None:
    if code != 0:
        raise OSError(f"Mooncake could not {action} (error {code})")


def start(context: BackendContext) -> Backend:
    """Build the backend. Two workers can use it only if both use RDMA, or both use TCP."""
    library = MooncakeLibrary(context)
    logger.warning(
        "Mooncake (%s) listens on every interface and does not authenticate: whoever reaches this "
        "machine can read and write the KV pool. Keep it behind a firewall.",
        library.protocol,
    )
    backend = OneSidedBackend("mooncake", library, context)
    backend.offer.scope = library.protocol
    return backend
