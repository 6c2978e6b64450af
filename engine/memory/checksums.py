"""Checksums KV that moves between workers, with equal results on a CPU and on a GPU.

Each *block*, which is one layer and one KV head of a page, gets its own XXH3-64. So two workers get
the same checksums even if they divide the layers and heads differently among their ranks.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from kvrelay.cache.layout import Extent, KVCacheSpec

# XXH3 uses other algorithms for inputs of up to 240 bytes. Short blocks are padded with zeros to
# this size, so that the GPU kernel does not have to implement those algorithms.
MIN_HASHED_BYTES = 256


def block_offsets(group: KVCacheSpec, extents: list[Extent]) -> list[int]:
    """The offset within a page of each block in `extents`, which are (offset, size) in bytes."""
    return [start for at, size in extents for start in range(at, at + size, group.block_bytes)]


def host_checksums(pages: Iterable[memoryview], group: KVCacheSpec, extents: list[Extent]) -> bytes:
    """Return the 8-byte digests of the blocks in `extents`, page after page."""
    from xxhash import xxh3_64_digest as digest

    size, starts = group.block_bytes, block_offsets(group, extents)
    if size < MIN_HASHED_BYTES:
        padding = bytes(MIN_HASHED_BYTES - size)
        return b"".join(
            [digest(bytes(p[at : at + size]) + padding) for p in pages for at in starts]
        )
    return b"".join([digest(p[at : at + size]) for p in pages for at in starts])


class GpuChecksums:
    """Hashes a pool's blocks in place with a Triton kernel, which the constructor compiles."""

    def __init__(self, raw: Tensor, group: KVCacheSpec, stream: torch.cuda.Stream | None) -> None:
        """`raw` is the pool's bytes. `stream` is None only in Triton's interpreter."""
        from kvrelay.engine.kernels.triton import xxh3

        self._words, self._group, self._stream = raw.view(-1).view(torch.int32), group, stream
        self._hash_blocks = xxh3.hash_blocks
        with torch.cuda.stream(stream):
            self._constants = xxh3.constants(raw.device)
        self([0], [(0, group.block_bytes)])  # Hash one block, so that Triton compiles now.

    def __call__(self, pages: list[int], extents: list[Extent]) -> bytes:
        group, device = self._group, self._words.device
        with torch.cuda.stream(self._stream):
            page_starts = torch.tensor([page * group.page_bytes // 4 for page in pages]).to(device)
            offsets = torch.tensor([at // 4 for at in block_offsets(group, extents)]).to(device)
            hashes = torch.empty(len(pages) * len(offsets), dtype=torch.int64, device=device)
            self._hash_blocks[(len(hashes),)](
                *(self._words, page_starts, offsets, self._constants, hashes, len(offsets)),
                BLOCK_BYTES=group.block_bytes,
                HASHED_BYTES=max(group.block_bytes, MIN_HASHED_BYTES),
                num_warps=1,
            )
            return hashes.cpu().numpy().byteswap().tobytes()  # XXH3's digests are big-endian.
