"""How KV lies in memory. Kernels, transfer backends and checksums all rely on this."""

from dataclasses import dataclass
from typing import Protocol

# A page is one contiguous range. Within it, K is [dim][token] and V is [token][dim].
PAGE_ORDER = "page,head,layer,[K:dim,token;V:token,dim]"

_ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}


def pages_for(num_tokens: int, page_size: int) -> int:
    return -(-num_tokens // page_size)


@dataclass(frozen=True)
class CacheGroup:
    """Layers whose KV shares a pool and a page table."""

    name: str
    num_layers: int
    num_kv_heads: int
    head_dim: int
    page_size: int
    dtype: str  # As stored.

    @property
    def block_bytes(self) -> int:
        """K and V of one page, head and layer: the unit that has a checksum."""
        return 2 * self.page_size * self.head_dim * _ITEM_BYTES[self.dtype]

    @property
    def page_bytes(self) -> int:
        return self.num_kv_heads * self.num_layers * self.block_bytes


class PageMemory(Protocol):
    """A group's pool as the transfer backends see it."""

    @property
    def group(self) -> CacheGroup: ...

    @property
    def fd(self) -> int | None:
        """A file that holds the pool, page after page, if other processes can read it."""

    @property
    def address(self) -> int:
        """Of page 0."""

    @property
    def num_bytes(self) -> int: ...

    @property
    def gpu(self) -> int | None:
        """The index of the GPU that holds the pool, or None for host memory."""

    @property
    def checksum_kind(self) -> str: ...

    def checksums(self, pages: list[int]) -> bytes:
        """Eight bytes for each page, KV head and layer, so that they hold however pages are cut."""

    def export(self, pages: list[int]) -> list[memoryview]:
        """The pages' bytes. They may be the pool itself, so keep the pages until sent."""

    def landing(self, pages: list[int]) -> list[memoryview]:
        """Buffers to receive the pages into. They may be the pool itself."""

    def commit(self, pages: list[int], buffers: list[memoryview]) -> None:
        """Makes filled `landing` buffers visible to the model."""
