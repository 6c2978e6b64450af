"""Stand-ins for MoRI and MemFabric, which cannot move a byte without their hardware.

Both really copy memory, within one process, and refuse addresses that were not registered. Names,
signatures and codes are those of amd-mori 1.2.4 and memfabric-hybrid 1.5.0. As in the libraries at
their worst, unregistering memory does not stop writes to it.
"""

import contextlib
import ctypes
import dataclasses
import enum
import json
import sys
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

STAND_INS = ["mori", "ascend"]


def within(address, size, start, capacity):
    return start <= address and address + size <= start + capacity


class Packed:
    def pack(self):
        return json.dumps(dataclasses.astuple(self)).encode()

    @classmethod
    def unpack(cls, data):
        return cls(*json.loads(data))


@dataclasses.dataclass
class EngineDesc(Packed):
    key: str


@dataclasses.dataclass
class MemoryDesc(Packed):
    engine_key: str
    data: int
    size: int


class StatusCode(enum.Enum):
    SUCCESS = 0
    INIT = 1
    IN_PROGRESS = 2
    ERR_INVALID_ARGS = 11
    ERR_NOT_FOUND = 12
    ERR_RDMA_OP = 13
    ERR_BAD_STATE = 14


@dataclasses.dataclass
class TransferStatus:
    code: StatusCode
    message: str = ""
    copies: tuple = ()

    def Message(self):
        return self.message


@dataclasses.dataclass
class IOEngineConfig:
    host: str = ""
    port: int = 0


@dataclasses.dataclass
class RdmaBackendConfig:
    qp_per_transfer: int = 1
    post_batch_size: int = -1
    num_worker_threads: int = -1
    poll_cq_mode: int = 0
    enable_notification: bool = True


def mori_io(network):
    """The module `mori.io`. A write lands only while its sender waits for it."""

    class IOEngine:
        def __init__(self, key, config):
            assert key not in network.engines
            network.engines[key] = self
            self._key, self._has_backend, self._peers, self._ids = key, False, set(), count()

        def create_backend(self, type, config=None):
            self._has_backend = type == "RDMA"

        def get_engine_desc(self):
            return EngineDesc(self._key)

        def register_remote_engine(self, engine_desc):
            self._peers.add(engine_desc.key)

        def deregister_remote_engine(self, engine_desc):
            self._peers.remove(engine_desc.key)

        def register_memory(self, ptr, size, device_id, mem_loc):
            assert (device_id, mem_loc) == (-1, "CPU")
            return MemoryDesc(self._key, ptr, size)

        def allocate_transfer_uid(self):
            return next(self._ids)

        def batch_write(self, *columns):
            return [self._start(*row) for row in zip(*columns, strict=True)]

        def _start(self, local, local_offsets, remote, remote_offsets, sizes, transfer_uid):
            if not self._has_backend or remote.engine_key not in self._peers:
                return TransferStatus(StatusCode.ERR_BAD_STATE, "no backend for this peer")
            copies = []
            for source, target, size in zip(local_offsets, remote_offsets, sizes, strict=True):
                if not (
                    within(source, size, 0, local.size) and within(target, size, 0, remote.size)
                ):
                    return TransferStatus(StatusCode.ERR_INVALID_ARGS, "out of range")
                copies.append((remote.data + target, local.data + source, size))
            return TransferStatus(StatusCode.IN_PROGRESS, copies=copies)

        def wait_all(self, statuses, timeout_ms=-1):
            assert isinstance(timeout_ms, int)
            assert timeout_ms >= 0, "this wait has no deadline"
            [status] = statuses
            if status.code is StatusCode.IN_PROGRESS:
                if network.carry(status.copies):
                    status.code = StatusCode.SUCCESS
                elif network.state == "broken":
                    status.code, status.message = StatusCode.ERR_RDMA_OP, "retries exceeded"
            return status.code

    return SimpleNamespace(
        IOEngine=IOEngine,
        IOEngineConfig=IOEngineConfig,
        RdmaBackendConfig=RdmaBackendConfig,
        EngineDesc=EngineDesc,
        MemoryDesc=MemoryDesc,
        StatusCode=StatusCode,
        BackendType=SimpleNamespace(RDMA="RDMA"),
        MemoryLocationType=SimpleNamespace(CPU="CPU", GPU="GPU"),
    )


def memfabric_hybrid(network):
    """The module `memfabric_hybrid`, whose calls return 0, or -1 if they fail."""
    ports = count(10000)

    class TransferEngine:
        TransDataOpType = enum.Enum("TransDataOpType", {"SDMA": 1, "HOST_RDMA": 2})

        def __init__(self):
            self._port, self._session, self._regions = 0, None, []

        def initialize(
            self,
            store_url,
            session_id,
            role,
            device_id,
            data_op_type=TransDataOpType.SDMA,
            store_server_role="Decode",
            nic="",
        ):
            reaches_host = data_op_type.name == "HOST_RDMA" and nic.startswith("tcp://")
            if not (network.has_npu and reaches_host and role in ("Prefill", "Decode")):
                return -1
            host, port = session_id.split(":")
            self._port = int(port) or next(ports)
            self._session = f"{host}:{self._port}"
            if role == store_server_role:
                network.engines[self._session] = self
            return 0

        def get_rpc_port(self):
            return self._port

        def register_memory(self, buffer_addr, capacity):
            assert buffer_addr % (2 << 20) == 0, "MemFabric would register the memory before it too"
            self._regions.append((buffer_addr, capacity))
            return 0 if self._session else -1

        def batch_transfer_sync_write(self, dest_session, buffers, peer_buffers, lengths, flags=0):
            peer = network.engines.get(dest_session)
            copies = list(zip(peer_buffers, buffers, lengths, strict=True))
            valid = peer and all(peer._has(to, n) and self._has(at, n) for to, at, n in copies)
            return 0 if valid and network.carry(copies) else -1

        def _has(self, address, size):
            return any(within(address, size, *region) for region in self._regions)

        def destroy(self):
            network.engines.pop(self._session, None)

        def unInitialize(self):
            self._session = None

    return SimpleNamespace(TransferEngine=TransferEngine)


class Network:
    """Carries the stand-ins' writes. While "stalled" or "broken", it holds them back."""

    def __init__(self):
        self.engines, self.state, self.has_npu, self._held = {}, "up", True, []

    def carry(self, copies):
        if self.state != "up":
            self._held += copies
            return False
        for copy in copies:
            ctypes.memmove(*copy)
        return True

    def recover(self):
        """Land the writes that were held back, although their senders have given up."""
        self.state = "up"
        self.carry(self._held)


@contextlib.contextmanager
def stand_ins():
    """Install both libraries and their hardware. Yields the `Network`."""
    network = Network()
    io = mori_io(network)
    modules = {
        "mori": SimpleNamespace(io=io),
        "mori.io": io,
        "memfabric_hybrid": memfabric_hybrid(network),
    }
    with (
        pytest.MonkeyPatch.context() as patch,
        mock.patch("kvrelay.transfer.backends.rdma.usable_rdma_devices", return_value=["mlx5_0"]),
        mock.patch("kvrelay.transfer.backends.mori.ROCM_DEVICE_FILE", Path(__file__)),
    ):
        for name, module in modules.items():
            patch.setitem(sys.modules, name, module)
        yield network
