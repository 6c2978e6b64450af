"""The child process for `mooncake://`: a client of Mooncake Store."""

import importlib
import os
import socket
from collections.abc import Sequence

from kvrelay.common.net.addresses import join_address
from kvrelay.storage.base import Buffer
from kvrelay.storage.remote.client_process import serve
from kvrelay.storage.remote.servers import StoreServerUrl

_NOT_FOUND = -704
_ALIGNMENT_BYTES = 16 << 20  # The slab size of the master's `cachelib` allocator.


class MooncakeStore:
    """A `Store` on Mooncake's client. It turns the client's error codes into `OSError`."""

    def __init__(self, server: StoreServerUrl) -> None:
        from mooncake.store import MooncakeDistributedStore

        options = server.options
        devices = options.get("devices", "")
        self._client = MooncakeDistributedStore()
        code = self._client.setup(
            options.get("local_host") or _address_towards(server),
            "P2PHANDSHAKE",
            _num_bytes(options.get("segment_gb", "1")),
            _num_bytes(options.get("buffer_gb", "0.25")),
            options.get("protocol", "rdma" if devices else "tcp"),
            devices,
            join_address(server.host, server.port),
        )
        _check("start", code)

    def contains(self, keys: list[str]) -> list[bool]:
        codes = self._client.batch_is_exist(keys)
        _check("look up keys", min(codes))
        return [code == 1 for code in codes]

    def read(self, key: str) -> Buffer | None:
        # The result is also empty if the process that held the entry has died.
        return self._client.get(key) or None

    def write(self, key: str, parts: Sequence[Buffer]) -> None:
        _check("write", self._client.put_parts(key, *parts))

    def delete(self, key: str) -> None:
        # Without `force`, the lease that a read takes would protect a damaged entry.
        if (code := self._client.remove(key, force=True)) != _NOT_FOUND:
            _check("delete", code)

    def close(self) -> None:
        self._client.close()


def _address_towards(server: StoreServerUrl) -> str:
    """This machine's address on the route to the server."""
    with socket.create_connection((server.host, server.port), 2) as connection:
        return str(connection.getsockname()[0])


def _num_bytes(gigabytes: str) -> int:
    return -(-int(float(gigabytes) * 1e9) // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES


def _check(action: str, code: int) -> None:
    if code < 0:
        raise OSError(f"Mooncake Store could not {action} (error {code})")


def _load() -> None:
    for name, value in {
        "MC_LOG_LEVEL": "ERROR",
        "MC_TCP_ENABLE_CONNECTION_POOL": "true",  # Otherwise each transfer uses up a port.
        "MC_TCP_SLICE_SIZE": str(1 << 20),
    }.items():
        os.environ.setdefault(name, value)
    # Fail a transfer to a hung peer before the rank's deadline kills this process.
    os.environ["MC_TRANSFER_TIMEOUT"] = "5"
    importlib.import_module("mooncake.store")


if __name__ == "__main__":
    serve(_load, MooncakeStore)
