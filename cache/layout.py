"""How KV lies in memory. Kernels, transfer backends and checksums all rely on this."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

# A page is one contiguous range. Within it, K is [dim][token] and V is [token][dim].
PAGE_ORDER = "page,head,layer,[K:dim,token;V:token,dim]"
LATENT_ORDER = "page,layer,token,[latent,rope,index key]"
STATE_ORDER = "page,layer,[convolution,ssm]"
NO_PAGE = -1  # In the table of a side group: a page that is no longer needed.

Extent = tuple[int, int]  # An offset within a page, and a length, in bytes.

_ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "float8_e4m3fn": 1}


def pages_for(num_tokens: int, page_size: int) -> int:
    return -(-num_tokens // page_size)


@dataclass(frozen=True)
class KVCacheSpec:
    """Layers whose KV shares a pool and a page table.

    A "full" or "latent" group keeps every page; in the latter, V is part of K. The *side* groups
    keep only the last few. A "window" page is laid out like a full one. A "recurrent" page holds,
    for each layer, the `head_dim` items of its state after the page's last computed token.
    """

    name: str
    num_layers: int
    num_kv_heads: int
    head_dim: int
    page_size: int
    dtype: str  # As stored.
    first_layer: int = 0  # These two place a rank's share within the whole group.
    first_head: int = 0
    window: int = 0  # The tokens that a query of a "window" group sees, its own included.

    @property
    def lookback_pages(self) -> int | None:
        """For a side group, the pages before a page boundary that are needed to go on from it."""
        if self.name == "window":
            return max(pages_for(self.window - 1, self.page_size), 1)
        return 1 if self.name == "recurrent" else None

    def peak_pages(self, chunk_size: int, num_stages: int) -> int:
        """The most that a request holds of a side group at once, however long it is."""
        assert self.lookback_pages is not None
        per_chunk = 1 if self.name == "recurrent" else pages_for(chunk_size, self.page_size)
        return 2 * self.lookback_pages + (num_stages + 1) * per_chunk + 1

    @property
    def order(self) -> str:
        return {"latent": LATENT_ORDER, "recurrent": STATE_ORDER}.get(self.name, PAGE_ORDER)

    @property
    def vectors_per_token(self) -> int:
        return 1 if self.name == "latent" else 2

    @property
    def block_items(self) -> int:
        if self.name == "recurrent":
            return self.head_dim
        return self.vectors_per_token * self.page_size * self.head_dim

    @property
    def block_bytes(self) -> int:
        """K and V of one page, head and layer: the unit that has a checksum."""
        return self.block_items * _ITEM_BYTES[self.dtype]

    @property
    def page_bytes(self) -> int:
        return self.num_kv_heads * self.num_layers * self.block_bytes


class PageMemory(Protocol):
    """A group's pool as the transfer backends see it."""

    @property
    def group(self) -> KVCacheSpec: ...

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

    def bind_thread(self) -> None:
        """Makes the pool's GPU current in the calling thread. Does nothing for host memory.

        UCX, the library under NIXL, uses NVLink only from a thread that has a CUDA context.
        """

    def checksums(self, pages: list[int], extents: list[Extent]) -> bytes:
        """Eight bytes for each block of those extents, so that they hold however pages are cut."""

    def export(self, pages: list[int]) -> list[memoryview]:
        """The pages' bytes. They may be the pool itself, so keep the pages until sent."""

    def read_batches(self, pages: list[int], extents: list[Extent]) -> Iterator[list[memoryview]]:
        """Like `export`, in bounded memory. A batch's extents are valid until the next batch."""

    def landing_batches(self, pages: list[int]) -> Iterator[tuple[list[int], list[memoryview]]]:
        """Some of the pages at a time, with buffers to receive them into and then `commit`.

        The buffers may be the pool itself. If they are not, the next batch reuses them.
        """

    def commit(self, pages: list[int], buffers: list[memoryview], extents: list[Extent]) -> None:
        """Makes those extents of filled buffers visible to the model."""
