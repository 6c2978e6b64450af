"""The `ascend` backend, on Huawei's MemFabric. It has never run on the hardware.

kvrelay does not compute on an NPU, so both pools are in host memory, and MemFabric moves the KV
over the host's RDMA card. MemFabric needs the NPU's driver even for that.

The backend has no *fence*, a way for decode to block a sender's late writes
(transfer/safety/address_windows.py), because MemFabric's `unregister_memory` does nothing. So
decode does not reuse the pages of a failed *room* (one handoff attempt) until the sender confirms
that its writes ended.
"""

import logging
import socket

from kvrelay.common.errors import ConfigError
from kvrelay.transfer.backend import Backend, BackendContext
from kvrelay.transfer.backends.rdma import require_rdma_devices
from kvrelay.transfer.one_sided import OneSidedBackend
from kvrelay.transfer.plan import CopyRange

logger = logging.getLogger(__name__)


class AscendLibrary:
    """The `one_sided.Library` for MemFabric. It turns MemFabric's error codes into `OSError`."""

    def __init__(self, context: BackendContext) -> None:
        try:
            from memfabric_hybrid import TransferEngine
        except (ImportError, OSError) as error:  # OSError: a shared library cannot be loaded.
            raise ConfigError(
                f"the ascend backend cannot load ({error}). Run: pip install memfabric-hybrid"
            ) from error
        host = context.advertised_host
        if context.memory.gpu is not None:
            raise ConfigError("the ascend backend cannot reach a GPU's memory. Pass --device cpu.")
        if ":" in host:
            raise ConfigError(f"the ascend backend needs an IPv4 address, which {host} is not")
        require_rdma_devices("ascend")
        host = socket.gethostbyname(host)
        self._num_bytes = context.memory.num_bytes
        self._engine = TransferEngine()
        # There is no central store: each receiver lists its registered memory at its own session's
        # address, on a port that MemFabric picks. MemFabric reads only the scheme of `store_url`.
        code = self._engine.initialize(
            store_url=f"tcp://{host}:0",
            session_id=f"{host}:0",
            role=context.role.capitalize(),
            device_id=0,
            data_op_type=TransferEngine.TransDataOpType.HOST_RDMA,
            nic=f"tcp://{host}:{_free_port(host)}",
        )
        if code != 0:
            raise ConfigError(
                f"the ascend backend cannot start (MemFabric's error {code}). It needs an Ascend "
                f"NPU with its driver, and an RDMA card that has the address {host}."
            )
        self._session = f"{host}:{self._engine.get_rpc_port()}"

    def register(self, address: int) -> None:
        _check("register memory", self._engine.register_memory(address, self._num_bytes))

    def unregister(self, address: int) -> None:
        raise OSError("MemFabric cannot stop writes to registered memory")

    def endpoint(self) -> bytes:
        return self._session.encode()

    def write(self, endpoint: bytes, copies: list[CopyRange]) -> None:
        # The call takes no timeout. If it stalls, the sender's own deadline fails the room.
        columns = map(list, zip(*copies, strict=True))  # Sources, destinations and lengths.
        _check("write", self._engine.batch_transfer_sync_write(endpoint.decode(), *columns))

    def close(self) -> None:
        self._engine.destroy()
        self._engine.unInitialize()


def _free_port(host: str) -> int:
    with socket.socket() as probe:
        probe.bind((host, 0))
        return int(probe.getsockname()[1])


def _check(action: str, code: int) -> None:
    if code != 0:
        raise OSError(f"MemFabric could not {action} (error {code})")


def start(context: BackendContext) -> Backend:
    library = AscendLibrary(context)
    logger.warning(
        "the ascend backend has never run on real hardware. MemFabric does not authenticate: "
        "whoever reaches this machine can read and write the KV pool. Keep it behind a firewall."
    )
    return OneSidedBackend("ascend", library, context, make_mapper=None)
