"""The `nixl` backend, on NIXL over UCX.

After a failed transfer, decode stops late writes with a *fence*: it maps blank memory over the
*address window*, the second mapping of its pool that senders write to (safety/address_windows.py).
Some UCX transports bypass such a fence, so they are turned off by default.
"""

import contextlib
import importlib
import logging
import os
import secrets
import threading
import time
from typing import Any

import numpy as np

from kvrelay.common.errors import ConfigError
from kvrelay.common.net.addresses import is_loopback
from kvrelay.transfer.backend import Backend, BackendContext
from kvrelay.transfer.one_sided import OneSidedBackend
from kvrelay.transfer.plan import CopyRange
from kvrelay.transfer.safety.address_windows import mapper_of

logger = logging.getLogger(__name__)

# With these UCX transports the sender's kernel pins decode's pages and copies into them directly,
# so remapping an address window does not stop the write.
_UNFENCEABLE_TRANSPORTS = {"cma", "knem", "xpmem"}
_POLL_INTERVAL_S = 1e-4
_PROGRESS_THREAD_DELAY_US = 100_000


class NixlLibrary:
    """The `Library` adapter for NIXL. Its endpoint is "MEMORY_KIND GPU_INDEX AGENT_METADATA"."""

    def __init__(self, context: BackendContext) -> None:
        self._memory = context.memory
        self._kind = "DRAM" if context.memory.gpu is None else "VRAM"
        self._timeout_s = context.settings.transfer_timeout_s
        os.environ.setdefault("NIXL_LOG_LEVEL", "WARN")
        os.environ.setdefault("UCX_TLS", "^" + ",".join(sorted(_UNFENCEABLE_TRANSPORTS)))
        if devices := context.settings.disaggregation_ib_device:
            ports = [name if ":" in name else f"{name}:1" for name in devices.split(",")]
            os.environ["UCX_NET_DEVICES"] = ",".join(ports)
        elif is_loopback(context.host):
            os.environ.setdefault("UCX_NET_DEVICES", "lo")
        self.agent = _new_agent(_import_api())
        self._lock = threading.Lock()  # An agent is for one thread at a time.
        self._registrations: dict[int, Any] = {}
        self._endpoint = b""
        self._peers: dict[bytes, str] = {}  # Agent names, by endpoint.

    def register(self, address: int) -> None:
        region = (address, self._memory.num_bytes, self._memory.gpu or 0, "")
        self._registrations[address] = self.agent.register_memory([region], self._kind)
        where = f"{self._kind} {self._memory.gpu or 0} "
        self._endpoint = where.encode() + self.agent.get_agent_metadata()

    def unregister(self, address: int) -> None:
        self.agent.deregister_memory(self._registrations.pop(address))

    def endpoint(self) -> bytes:
        return self._endpoint

    def write(self, endpoint: bytes, copies: list[CopyRange]) -> None:
        deadline_s, agent, handle = time.monotonic() + self._timeout_s, self.agent, None
        try:
            with self._lock:
                handle = self._prepare(endpoint, copies)
                state = agent.transfer(handle)
            while state == "PROC" and time.monotonic() < deadline_s:
                time.sleep(_POLL_INTERVAL_S)
                with self._lock:
                    state = agent.check_xfer_state(handle)
            if state != "DONE":
                raise OSError(f"NIXL's write was still {state} after {self._timeout_s:g} s")
        except Exception:
            with self._lock:
                self._disconnect(endpoint)
            raise
        finally:
            if handle is not None:
                # Releasing the handle of a failed write may raise.
                with self._lock, contextlib.suppress(Exception):
                    agent.release_xfer_handle(handle)

    def close(self) -> None:
        del self.agent

    def _prepare(self, endpoint: bytes, copies: list[CopyRange]) -> Any:
        """Connect to the receiver if need be, and return the handle of a write not yet started."""
        # The receiver's kind of memory may differ from the sender's, as under HiSparse.
        kind, gpu, metadata = endpoint.split(b" ", 2)
        if endpoint not in self._peers:
            self._peers[endpoint] = self.agent.add_remote_agent(metadata)
        local = [(copy.source, copy.num_bytes, self._memory.gpu or 0) for copy in copies]
        remote = [(copy.destination, copy.num_bytes, int(gpu)) for copy in copies]
        lists = (
            self.agent.get_xfer_descs(np.array(ranges, dtype=np.uint64), its_kind)
            for ranges, its_kind in ((local, self._kind), (remote, kind.decode()))
        )
        return self.agent.initialize_xfer("WRITE", *lists, self._peers[endpoint])

    def _disconnect(self, endpoint: bytes) -> None:
        """Forget a peer. NIXL never reconnects, so one failed write would fail all later ones."""
        if name := self._peers.get(endpoint):
            self._peers = {known: other for known, other in self._peers.items() if other != name}
            with contextlib.suppress(Exception):  # NIXL may have dropped a dead peer already.
                self.agent.remove_remote_agent(name)


def _import_api() -> Any:
    failures = []
    for package in ("nixl_cu13", "nixl_cu12"):
        try:
            return importlib.import_module(f"{package}._api")
        except ImportError as error:
            failures.append(str(error))
    raise ConfigError(
        f"the nixl backend cannot load ({'; '.join(failures)}). "
        "In a clone, run: pip install '.[nixl]'"
    )


def _new_agent(api: Any) -> Any:
    """A NIXL agent on UCX whose progress thread sleeps while there is nothing to do.

    NIXL's Python class always builds its native agent with no delay, and that thread then spins on
    a core. So build the Python agent empty, and give it a native agent that has a delay.
    """
    name = secrets.token_hex(8)
    agent = api.nixl_agent(name, api.nixl_agent_config(enable_prog_thread=False, backends=[]))
    config = api.nixlBind.nixlAgentConfig()
    config.useProgThread = True
    config.useListenThread = False
    config.syncMode = api.nixlBind.NIXL_THREAD_SYNC_NONE  # `NixlLibrary` has its own lock.
    config.pthrDelay = _PROGRESS_THREAD_DELAY_US
    agent.agent = api.nixlBind.nixlAgent(name, config)
    agent.create_backend("UCX", {})
    return agent


def can_fence(ucx_tls: str) -> bool:
    """Whether this value of UCX_TLS rules out every transport that a fence cannot stop."""
    names = {name.strip("\\") for name in ucx_tls.removeprefix("^").split(",")}
    if ucx_tls.startswith("^"):
        return names >= _UNFENCEABLE_TRANSPORTS or bool(names & {"sm", "shm"})
    return not names & {*_UNFENCEABLE_TRANSPORTS, "mm", "sm", "shm", "all"}


def start(context: BackendContext) -> Backend:
    """Build the backend. It has a fence only if UCX_TLS allows one."""
    library = NixlLibrary(context)
    logger.warning(
        "NIXL neither authenticates nor encrypts: whoever reaches its ports, another account on "
        "this machine included, can read and write the KV pool. Keep it behind a firewall."
    )
    make_mapper = mapper_of if can_fence(os.environ["UCX_TLS"]) else None
    return OneSidedBackend("nixl", library, context, make_mapper)
