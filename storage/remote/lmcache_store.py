"""LMCache's native connector to a Redis or Valkey server, run as a program."""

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
    """The connector must know a value's length to read it, so an entry is two values."""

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
            self.delete(key)  # The two values disagree, and `contains` would go on saying yes.
        return entry

    def write(self, key: str, parts: Sequence[Buffer]) -> None:
        entry = b"".join(parts)
        length = len(entry).to_bytes(_LENGTH_BYTES, "little")
        self._call("submit_batch_set", [key], [memoryview(entry)])  # A batch has one size.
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
        self.close()  # After any failure, its connection is out of step with the server.
        return None

    def _call(self, method: str, *arguments: object) -> list[bool]:
        if not self._connector:
            login = [os.environ.get(f"LMCACHE_RESP_{x}", "") for x in ("USERNAME", "PASSWORD")]
            self._connector = _load().LMCacheRedisClient(
                self._server.host, self._server.port, 1, *login
            )
        getattr(self._connector, method)(*arguments)
        while not (completions := self._connector.drain_completions()):
            select.select([self._connector.event_fd()], [], [])  # The rank keeps the deadline.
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
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Importing it looks for a GPU, which is the rank's.
    return importlib.import_module("lmcache.lmcache_redis")


if __name__ == "__main__":
    serve(_load, LMCacheStore)
