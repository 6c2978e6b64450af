"""The `mori` backend, on AMD's MoRI-IO over RDMA. It has never run on the hardware.

The backend has no *fence*, a way for decode to block a sender's late writes
(transfer/safety/address_windows.py). Some versions of MoRI leave the RDMA registration in place
when memory is deregistered, and a card could then still write to the pool. So decode does not reuse
the pages of a failed *room* (one handoff attempt) until the sender confirms that its writes ended.
"""

import logging
import math
import os
import threading
import time
import uuid
from collections import deque
from pathlib import Path
from typing import Any

import msgspec

from kvrelay.common.errors import ConfigError
from kvrelay.transfer.backend import Backend, BackendContext
from kvrelay.transfer.backends.rdma import require_rdma_devices
from kvrelay.transfer.one_sided import OneSidedBackend
from kvrelay.transfer.plan import CopyRange

logger = logging.getLogger(__name__)

ROCM_DEVICE_FILE = Path("/dev/kfd")
_MAX_BATCH = 256  # Copies in flight to one receiver, which must fit a card's send queue.
_MAX_PEERS = 1024  # Beyond this many receivers, the one that was written to longest ago is dropped.
_FAILED_STATUSES_KEPT = 1 << 16  # Status objects of failed writes that are kept from being freed.


class MoriLibrary:
    """The `one_sided.Library` for MoRI, which addresses memory by a descriptor and an offset."""

    def __init__(self, context: BackendContext) -> None:
        try:
            import mori.io
        except (ImportError, OSError) as error:  # OSError: ROCm's libraries are missing.
            raise ConfigError(
                f"the mori backend cannot load ({error}). Install ROCm, and then: "
                "pip install amd-mori"
            ) from error
        if not ROCM_DEVICE_FILE.exists():
            raise ConfigError(
                f"the mori backend needs an AMD GPU, and {ROCM_DEVICE_FILE} is absent"
            )
        require_rdma_devices("mori")
        if named := context.settings.disaggregation_ib_device:
            names = (name.partition(":")[0].strip() for name in named.split(","))
            os.environ["MORI_RDMA_DEVICES"] = ",".join(names)
        self._io: Any = mori.io
        self._memory, self._timeout_s = context.memory, context.settings.transfer_timeout_s
        self._peers: dict[bytes, tuple[Any, Any]] = {}  # Engine and pool descriptors, by endpoint.
        self._peers_lock = threading.Lock()
        # MoRI holds a raw pointer to a write's status, and may set it after `write` has given up.
        self._failed_statuses: deque[Any] = deque(maxlen=_FAILED_STATUSES_KEPT)
        config = self._io.IOEngineConfig(host=context.advertised_host, port=0)
        # The engine's key is new at each start, so peers can tell a restarted worker from the old.
        self._engine = self._io.IOEngine(f"kvrelay-{uuid.uuid4().hex}", config)
        # kvrelay's `Chunk` message announces each write, so nobody would read MoRI's notifications.
        rdma = self._io.RdmaBackendConfig(num_worker_threads=1, enable_notification=False)
        self._engine.create_backend(self._io.BackendType.RDMA, rdma)

    def register(self, address: int) -> None:
        gpu, kinds = self._memory.gpu, self._io.MemoryLocationType
        place = (-1, kinds.CPU) if gpu is None else (gpu, kinds.GPU)
        self._pool = self._engine.register_memory(address, self._memory.num_bytes, *place)

    def unregister(self, address: int) -> None:
        raise OSError("MoRI does not promise to stop writes to deregistered memory")

    def endpoint(self) -> bytes:
        return msgspec.msgpack.encode((self._engine.get_engine_desc().pack(), self._pool.pack()))

    def write(self, endpoint: bytes, copies: list[CopyRange]) -> None:
        deadline_s = time.monotonic() + self._timeout_s
        remote_pool = self._connect(endpoint)
        for first in range(0, len(copies), _MAX_BATCH):
            batch = copies[first : first + _MAX_BATCH]
            [status] = self._engine.batch_write(
                [self._pool],
                [[copy.source - self._pool.data for copy in batch]],
                [remote_pool],
                [[copy.destination - remote_pool.data for copy in batch]],
                [[copy.num_bytes for copy in batch]],
                [self._engine.allocate_transfer_uid()],
            )
            # A negative timeout would wait forever.
            timeout_ms = max(math.ceil((deadline_s - time.monotonic()) * 1000), 0)
            code = self._engine.wait_all([status], timeout_ms=timeout_ms)
            if code != self._io.StatusCode.SUCCESS:
                self._failed_statuses.append(status)
                if code == self._io.StatusCode.IN_PROGRESS:
                    raise TimeoutError(f"MoRI's write took over {self._timeout_s:g} s")
                raise OSError(f"MoRI could not write ({code.name}: {status.Message()})")

    def close(self) -> None:
        del self._engine

    def _connect(self, endpoint: bytes) -> Any:
        """Make the receiver known to the engine, once, and return the descriptor of its pool."""
        with self._peers_lock:
            if not (peer := self._peers.pop(endpoint, None)):
                engine, pool = msgspec.msgpack.decode(endpoint, type=tuple[bytes, bytes])
                peer = self._io.EngineDesc.unpack(engine), self._io.MemoryDesc.unpack(pool)
                self._engine.register_remote_engine(peer[0])
            self._peers[endpoint] = peer
            if len(self._peers) > _MAX_PEERS:
                self._engine.deregister_remote_engine(self._peers.pop(next(iter(self._peers)))[0])
            return peer[1]


def start(context: BackendContext) -> Backend:
    library = MoriLibrary(context)
    logger.warning(
        "the mori backend has never run on real hardware. MoRI does not authenticate: whoever "
        "reaches this machine can read and write the KV pool. Keep it behind a firewall."
    )
    return OneSidedBackend("mori", library, context, make_mapper=None)
