"""KV pools: a tensor for the kernels, and the same pages as bytes for the transfer backends."""

import hashlib
import sys

import torch
from torch import Tensor

from kvrelay.cache.layout import CacheGroup, Extent
from kvrelay.engine.host_memory import SharedMemory, map_private, map_to_gpu


def _as_pages(raw: Tensor, group: CacheGroup) -> Tensor:
    """[page][kv head][layer][K, V][page_size * head_dim], or [page][layer][state items]."""
    if group.name == "recurrent":
        return raw.view(torch.float32).view(-1, group.num_layers, group.block_items)
    shape = group.num_kv_heads, group.num_layers, group.vectors_per_token
    return raw.view(getattr(torch, group.dtype)).view(-1, *shape, group.page_size * group.head_dim)


def _split(memory: memoryview, pages: list[int] | range, page_bytes: int) -> list[memoryview]:
    return [memory[page * page_bytes : (page + 1) * page_bytes] for page in pages]


class WeightedSums:
    """Checksums on a GPU: 32-bit words times odd 64-bit weights, summed modulo 2^64."""

    KIND = "weighted-sum"
    _BYTES_AT_ONCE = 32 << 20  # The arithmetic needs four times as much again.

    def __init__(self, raw: Tensor, group: CacheGroup) -> None:
        self._raw = raw.view(-1, group.page_bytes)
        random_bytes = bytearray(hashlib.shake_128(b"kvrelay").digest(2 * group.block_bytes))
        self._weights = (torch.frombuffer(random_bytes, dtype=torch.int64) | 1).to(raw.device)

    def __call__(self, pages: list[int], extents: list[Extent]) -> bytes:
        step = max(self._BYTES_AT_ONCE // self._raw.shape[1], 1)
        sums = []
        for first in range(0, len(pages), step):
            parts = [self._raw[pages[first : first + step], at : at + size] for at, size in extents]
            words = torch.cat(parts, 1).view(torch.int32)
            sums.append((words.view(-1, len(self._weights)) * self._weights).sum(-1))
        return torch.cat(sums).cpu().numpy().tobytes()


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

    def checksums(self, pages: list[int], extents: list[Extent]) -> bytes:
        from xxhash import xxh3_64_digest as digest  # An engine that hands nothing over needs none.

        size = self.group.block_bytes
        starts = [start for at, length in extents for start in range(at, at + length, size)]
        return b"".join([digest(p[at : at + size]) for p in self.export(pages) for at in starts])

    def export(self, pages: list[int]) -> list[memoryview]:
        return _split(self._bytes, pages, self.group.page_bytes)

    def landing(self, pages: list[int]) -> list[memoryview]:
        return self.export(pages)

    def commit(self, pages: list[int], buffers: list[memoryview], extents: list[Extent]) -> None:
        """The bytes are already where the model reads them."""


class PinnedPool(HostPool):
    """Host memory to the backends, and a CUDA tensor to the kernels.

    Its checksums are a GPU's, so that it pairs with prefill workers on GPUs.
    """

    checksum_kind = WeightedSums.KIND

    def __init__(
        self, group: CacheGroup, num_pages: int, device: torch.device, *, shared: bool
    ) -> None:
        super().__init__(group, num_pages, shared=shared)
        raw = map_to_gpu(self.address, self.num_bytes, device)
        self.tensor, self._sums = _as_pages(raw, group), WeightedSums(raw, group)

    def prepare(self, last_page: int) -> None:
        """Pinning has settled where all of it lies."""

    def checksums(self, pages: list[int], extents: list[Extent]) -> bytes:
        return self._sums(pages, extents)


class DevicePool:
    """One-sided backends write these pages in place. The others go through host memory."""

    fd = None
    checksum_kind = WeightedSums.KIND

    def __init__(self, group: CacheGroup, num_pages: int, device: torch.device) -> None:
        self.group = group
        self._raw = torch.zeros(num_pages, group.page_bytes, dtype=torch.uint8, device=device)
        self.tensor, self._sums = _as_pages(self._raw, group), WeightedSums(self._raw, group)
        self.address, self.num_bytes = self._raw.data_ptr(), self._raw.nbytes
        self.gpu: int | None = self._raw.device.index

    def prepare(self, last_page: int) -> None:
        """All of it is ready from the start."""

    def checksums(self, pages: list[int], extents: list[Extent]) -> bytes:
        return self._sums(pages, extents)

    def export(self, pages: list[int]) -> list[memoryview]:
        return self._buffers(self._raw[pages].cpu())

    def landing(self, pages: list[int]) -> list[memoryview]:
        return self._buffers(torch.empty(len(pages), self.group.page_bytes, dtype=torch.uint8))

    def commit(self, pages: list[int], buffers: list[memoryview], extents: list[Extent]) -> None:
        for page, buffer in zip(pages, buffers, strict=True):
            for at, size in extents:
                piece = torch.frombuffer(buffer[at : at + size], dtype=torch.uint8)
                self._raw[page, at : at + size] = piece

    def _buffers(self, copy: Tensor) -> list[memoryview]:
        return _split(copy.flatten().numpy().data, range(len(copy)), self.group.page_bytes)


KVPool = HostPool | DevicePool
