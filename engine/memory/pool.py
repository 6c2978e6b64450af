"""KV pools: the memory that holds one cache group's pages on one rank.

The kernels use a pool's `tensor`. Transfer backends and tiers use the same pages as bytes, through
the `PageMemory` protocol, which documents most of the methods here.

A *cache group* is a set of layers that share a page table. An *extent* is an (offset, size) range
of bytes within a page. To receive pages, a caller fills the host buffers that `landing_batches`
yields, and then calls `commit`.
"""

import sys
from collections.abc import Iterator

import torch
from torch import Tensor

from kvrelay.cache.layout import Extent, KVCacheSpec
from kvrelay.engine.device.host_memory import SharedMemory, map_private, map_to_gpu, pin
from kvrelay.engine.memory.checksums import GpuChecksums, host_checksums
from kvrelay.engine.memory.staging import StagingBuffers, completed_on, side_stream


def _as_pages(raw: Tensor, group: KVCacheSpec) -> Tensor:
    """View a pool's bytes as [page][kv head][layer][K, V][page_size * head_dim].

    A recurrent group's pool is viewed as [page][layer][state items], and an int8 pool, whose blocks
    end in scales, as [page][kv head][layer][bytes of a block].
    """
    if group.name == "recurrent":
        return raw.view(torch.float32).view(-1, group.num_layers, group.block_items)
    if group.dtype == "int8":
        return raw.view(torch.int8).view(
            -1, group.num_kv_heads, group.num_layers, group.block_bytes
        )
    shape = group.num_kv_heads, group.num_layers, group.vectors_per_token
    return raw.view(getattr(torch, group.dtype)).view(-1, *shape, group.page_size * group.head_dim)


def _page_views(memory: memoryview, pages: list[int] | range, page_bytes: int) -> list[memoryview]:
    return [memory[page * page_bytes : (page + 1) * page_bytes] for page in pages]


class HostPool:
    """A KV pool in host memory. Transfer backends read and write its pages in place."""

    gpu = None
    checksum_kind = "xxh3"

    def __init__(self, group: KVCacheSpec, num_pages: int, *, shared: bool = False) -> None:
        self.group = group
        num_bytes = num_pages * group.page_bytes
        self._shared = SharedMemory(num_bytes) if shared and sys.platform == "linux" else None
        self.fd = self._shared.fd if self._shared else None
        self._bytes = self._shared.bytes if self._shared else memoryview(map_private(num_bytes))
        self.raw = torch.frombuffer(self._bytes, dtype=torch.uint8).view(num_pages, -1)
        self.tensor = _as_pages(self.raw, group)
        self.address, self.num_bytes = self.tensor.data_ptr(), num_bytes

    def prepare(self, last_page: int) -> None:
        """Back a shared pool with huge pages up to `last_page`.

        The allocator first hands out pages in order, so the rest of the pool stays untouched.
        """
        if self._shared:
            self._shared.use_huge_pages((last_page + 1) * self.group.page_bytes)

    def pin(self) -> None:
        """Let a GPU copy to and from the pool by DMA. All of the pool becomes resident."""
        pin(self.raw, owner=self)

    def bind_thread(self) -> None:
        """Do nothing: any thread can reach host memory."""

    def checksums(self, pages: list[int], extents: list[Extent]) -> bytes:
        return host_checksums(self.export(pages), self.group, extents)

    def export(self, pages: list[int]) -> list[memoryview]:
        return _page_views(self._bytes, pages, self.group.page_bytes)

    def read_batches(self, pages: list[int], extents: list[Extent]) -> Iterator[list[memoryview]]:
        yield self.export(pages)

    def landing_batches(self, pages: list[int]) -> Iterator[tuple[list[int], list[memoryview]]]:
        yield pages, self.export(pages)

    def commit(self, pages: list[int], buffers: list[memoryview], extents: list[Extent]) -> None:
        """Do nothing: the buffers from `landing_batches` are the pool itself."""


class PinnedPool(HostPool):
    """A pool in pinned host memory, in which HiSparse keeps all KV.

    Transfer backends use the pool as host memory, and the kernels use it as a CUDA tensor.
    """

    def __init__(
        self, group: KVCacheSpec, num_pages: int, device: torch.device, *, shared: bool
    ) -> None:
        super().__init__(group, num_pages, shared=shared)
        mapped = map_to_gpu(self.raw, device)
        self.tensor = _as_pages(mapped, group)
        # A GPU hashes over PCIe several times faster than one CPU core does.
        self._checksums = GpuChecksums(mapped, group, side_stream(device))

    def prepare(self, last_page: int) -> None:
        """Do nothing: pinned memory is already resident."""

    def checksums(self, pages: list[int], extents: list[Extent]) -> bytes:
        return self._checksums(pages, extents)


class DevicePool:
    """A KV pool on a GPU. Mooncake and NIXL write its pages in place; `tcp` goes via the host.

    Copies and checksums run on the pool's own CUDA stream, and are complete on return. They do not
    wait for the default stream, so the caller must pass only pages that no queued step writes.
    """

    fd = None
    checksum_kind = HostPool.checksum_kind

    def __init__(self, group: KVCacheSpec, num_pages: int, device: torch.device) -> None:
        self.group = group
        self.raw = torch.zeros(num_pages, group.page_bytes, dtype=torch.uint8, device=device)
        self._stream = side_stream(device)
        if self.raw.is_cuda:
            # Otherwise the queued fill with zeros could overwrite a page that has been received.
            torch.cuda.synchronize(device)
        self.tensor = _as_pages(self.raw, group)
        self.address, self.num_bytes = self.raw.data_ptr(), self.raw.nbytes
        self.gpu: int | None = self.raw.device.index
        self._staging = StagingBuffers(group.page_bytes, device)
        self._checksums = GpuChecksums(self.raw, group, self._stream) if self.raw.is_cuda else None

    def prepare(self, last_page: int) -> None:
        """Do nothing: device memory is allocated at start-up."""

    def bind_thread(self) -> None:
        if self._stream is not None:
            torch.cuda.set_device(self.raw.device)
            # torch may skip cudaSetDevice for device 0. Any call on a stream binds the context.
            self._stream.query()

    def checksums(self, pages: list[int], extents: list[Extent]) -> bytes:
        if self._checksums:
            return self._checksums(pages, extents)
        batches = self.read_batches(pages, extents)
        return b"".join(host_checksums(batch, self.group, extents) for batch in batches)

    def export(self, pages: list[int]) -> list[memoryview]:
        batches = self.read_batches(pages, [(0, self.group.page_bytes)])
        return [memoryview(bytearray(page)) for batch in batches for page in batch]

    def read_batches(self, pages: list[int], extents: list[Extent]) -> Iterator[list[memoryview]]:
        for batch, staged in self._staging.batches(pages):
            with completed_on(self._stream):
                for row, page in enumerate(batch):
                    for at, size in extents:
                        piece = self.raw[page, at : at + size]
                        staged[row, at : at + size].copy_(piece, non_blocking=True)
            yield self._buffers(staged)

    def landing_batches(self, pages: list[int]) -> Iterator[tuple[list[int], list[memoryview]]]:
        for batch, staged in self._staging.batches(pages):
            yield batch, self._buffers(staged)

    def commit(self, pages: list[int], buffers: list[memoryview], extents: list[Extent]) -> None:
        with completed_on(self._stream), torch.inference_mode():
            for page, buffer in zip(pages, buffers, strict=True):
                for at, size in extents:
                    piece = torch.frombuffer(buffer[at : at + size], dtype=torch.uint8)
                    self.raw[page, at : at + size].copy_(piece, non_blocking=True)

    def _buffers(self, staged: Tensor) -> list[memoryview]:
        return _page_views(staged.view(-1).numpy().data, range(len(staged)), self.group.page_bytes)


KVPool = HostPool | DevicePool
