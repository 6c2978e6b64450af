"""The child process for `lmcache://`: LMCache's native connector to a Redis or Valkey server."""

import importlib
import os
import select
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from kvrelay.storage.base import Buffer
from kvrelay.storage.remote.client_process import serve
from kvrelay.storage.remote.servers import StoreServerUrl

_LENGTH_BYTES = 8


class LMCacheStore:
    """A `Store` on LMCache's connector.

    The connector must know a value's length in order to read it. So each entry is stored as two
    values: its bytes, and its length.
    """

    def __init__(self, server: StoreServerUrl) -> None:
        self._server = server
        self._connector: Any = None

    def contains(self, keys: list[str]) -> list[bool]:
        found = self._call("submit_batch_exists", [*keys, *map(_length_key, keys)])
        return [all(pair) for pair in zip(found[: len(keys)], found[len(keys) :], strict=True)]

    def read(self, key: str) -> Buffer | None:
        if not self.contains([key])[0]:
            return None
        length = self._get(_length_key(key), _LENGTH_BYTES)
        num_bytes = int.from_bytes(length or b"", "little")
        entry = self._get(key, num_bytes) if 0 < num_bytes < 1 << 32 else None
        if entry is None:
            # The entry's length and bytes disagree. Delete both, or `contains` would still report
            # the key.
            self.delete(key)
        return entry

    def write(self, key: str, parts: Sequence[Buffer]) -> None:
        entry = b"".join(parts)
        length = len(entry).to_bytes(_LENGTH_BYTES, "little")
        # Two calls, because all the values of one batch must have the same size.
        self._call("submit_batch_set", [key], [memoryview(entry)])
        self._call("submit_batch_set", [_length_key(key)], [memoryview(length)])

    def delete(self, key: str) -> None:
        self._call("submit_batch_delete", [_length_key(key), key])

    def close(self) -> None:
        if self._connector:
            self._connector.close()
        self._connector = None

    def _get(self, key: str, num_bytes: int) -> bytearray | None:
        value = bytearray(num_bytes)
        if self._call("submit_batch_get", [key], [memoryview(value)])[0]:
            return value
        self.close()  # After any failure, the connector is out of step with the server's replies.
        return None

    def _call(self, method: str, *arguments: object) -> list[bool]:
        if not self._connector:
            login = [os.environ.get(f"LMCACHE_RESP_{x}", "") for x in ("USERNAME", "PASSWORD")]
            self._connector = _load().LMCacheRedisClient(
                self._server.host, self._server.port, 1, *login
            )
        getattr(self._connector, method)(*arguments)
        while not (completions := self._connector.drain_completions()):
            # No timeout: the rank kills this process at its deadline.
            select.select([self._connector.event_fd()], [], [])
        [(_, succeeded, problem, results)] = completions
        if not succeeded:
            self.close()
            raise OSError(f"LMCache: {problem}")
        return list(results or [])


def _length_key(key: str) -> str:
    return f"{key}:length"


def _load() -> ModuleType:
    os.environ.setdefault("LMCACHE_LOG_LEVEL", "ERROR")
    os.environ["LMCACHE_TRACK_USAGE"] = "false"
    # LMCache looks for a GPU when it is imported, and must not use the worker's GPU.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    return importlib.import_module("lmcache.lmcache_redis")


if __name__ == "__main__":
    serve(_load, LMCacheStore)
