"""KV pools: a tensor for the kernels, and the same pages as bytes for the transfer backends."""

import hashlib
import sys

import torch
from torch import Tensor

from kvrelay.cache.layout import CacheGroup
from kvrelay.engine.host_memory import SharedMemory, map_private


def _as_pages(raw: Tensor, group: CacheGroup) -> Tensor:
    """[page][kv head][layer][K, V][page_size * head_dim]"""
    typed = raw.view(getattr(torch, group.dtype))
    return typed.view(-1, group.num_kv_heads, group.num_layers, 2, group.page_size * group.head_dim)


def _split(memory: memoryview, pages: list[int] | range, page_bytes: int) -> list[memoryview]:
    return [memory[page * page_bytes : (page + 1) * page_bytes] for page in pages]


class HostPool:
    """Backends read and write these pages in place."""

    gpu = None
    checksum_kind = "xxh3"

    def __init__(self, group: CacheGroup, num_pages: int, *, shared: bool = False) -> None:
        self.group = group
        num_bytes = num_pages * group.page_bytes
        self._shared = SharedMemory(num_bytes) if shared and sys.platform == "linux" else None
        self.fd = self._shared.fd if self._shared else None
        self._bytes = self._shared.bytes if self._shared else memoryview(map_private(num_bytes))
        self.tensor = _as_pages(torch.frombuffer(self._bytes, dtype=torch.uint8), group)
        self.address, self.num_bytes = self.tensor.data_ptr(), num_bytes

    def prepare(self, last_page: int) -> None:
        """Says how far into the pool a step reaches. Pages are first used in order."""
        if self._shared:
            self._shared.use_huge_pages((last_page + 1) * self.group.page_bytes)

    def checksums(self, pages: list[int]) -> bytes:
        from xxhash import xxh3_64_digest as digest  # An engine that hands nothing over needs none.

        size = self.group.block_bytes
        starts = range(0, self.group.page_bytes, size)
        return b"".join([digest(p[at : at + size]) for p in self.export(pages) for at in starts])

    def export(self, pages: list[int]) -> list[memoryview]:
        return _split(self._bytes, pages, self.group.page_bytes)

    def landing(self, pages: list[int]) -> list[memoryview]:
        return self.export(pages)

    def commit(self, pages: list[int], buffers: list[memoryview]) -> None:
        """The bytes are already where the model reads them."""


class DevicePool:
    """One-sided backends write these pages in place. The others go through host memory."""

    fd = None
    checksum_kind = "weighted-sum"
    _CHECKSUM_BYTES_AT_ONCE = 32 << 20  # The arithmetic needs four times as much again.

    def __init__(self, group: CacheGroup, num_pages: int, device: torch.device) -> None:
        self.group = group
        self._raw = torch.zeros(num_pages, group.page_bytes, dtype=torch.uint8, device=device)
        self.tensor = _as_pages(self._raw, group)
        self.address, self.num_bytes = self._raw.data_ptr(), self._raw.nbytes
        self.gpu: int | None = self._raw.device.index
        random_bytes = hashlib.shake_128(b"kvrelay").digest(2 * group.block_bytes)
        self._weights = (torch.frombuffer(bytearray(random_bytes), dtype=torch.int64) | 1).to(
            device
        )

    def prepare(self, last_page: int) -> None:
        """All of it is ready from the start."""

    def checksums(self, pages: list[int]) -> bytes:
        """32-bit words times odd 64-bit weights, summed modulo 2^64, on the device.

        Reading the sums back also waits for the kernels that write the pages.
        """
        step = max(self._CHECKSUM_BYTES_AT_ONCE // self.group.page_bytes, 1)
        sums = []
        for first in range(0, len(pages), step):
            words = self._raw[pages[first : first + step]].view(torch.int32)
            sums.append((words.view(-1, len(self._weights)) * self._weights).sum(-1))
        return torch.cat(sums).cpu().numpy().tobytes()

    def export(self, pages: list[int]) -> list[memoryview]:
        return self._buffers(self._raw[pages].cpu())

    def landing(self, pages: list[int]) -> list[memoryview]:
        return self._buffers(torch.empty(len(pages), self.group.page_bytes, dtype=torch.uint8))

    def commit(self, pages: list[int], buffers: list[memoryview]) -> None:
        for page, buffer in zip(pages, buffers, strict=True):
            self._raw[page] = torch.frombuffer(buffer, dtype=torch.uint8)

    def _buffers(self, copy: Tensor) -> list[memoryview]:
        return _split(copy.flatten().numpy().data, range(len(copy)), self.group.page_bytes)


KVPool = HostPool | DevicePool
