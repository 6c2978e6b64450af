"""The layout of KV in memory, on which kernels, transfer backends and checksums all rely.

A *page* holds the KV of `page_size` tokens, and is what vLLM calls a block. Here a *block* is a
part of a page: the KV of one head in one layer.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

# A page is one contiguous range. Within it, K is [dim][token] and V is [token][dim].
PAGE_ORDER = "page,head,layer,[K:dim,token;V:token,dim]"
# The keys of an int8 page are stored after a Walsh-Hadamard transform.
INT8_ORDER = "page,head,layer,[hadamard K:dim,token;V:token,dim;K scale:token;V scale:token]"
LATENT_ORDER = "page,layer,token,[latent,rope,index key]"
STATE_ORDER = "page,layer,[convolution,ssm]"
NO_PAGE = -1  # In an auxiliary cache group's page table: the request holds no page here.

Extent = tuple[int, int]  # An offset within a page, and a length, in bytes.


class _DtypeSize(NamedTuple):
    """The bytes that a KV dtype takes."""

    item_bytes: int
    scale_bytes: int = 0  # For each K or V vector of one token and head.


_DTYPE_SIZES = {
    "float32": _DtypeSize(4),
    "bfloat16": _DtypeSize(2),
    "float16": _DtypeSize(2),
    "float8_e4m3fn": _DtypeSize(1),
    "int8": _DtypeSize(1, scale_bytes=4),
}


def pages_for(num_tokens: int, page_size: int) -> int:
    """The number of pages that hold `num_tokens`, counting a partly filled one."""
    return -(-num_tokens // page_size)


@dataclass(frozen=True)
class KVCacheSpec:
    """The format of one *cache group*: the layers whose KV shares a pool and a page table.

    `name` is the group's kind. A "full" group (ordinary attention) or a "latent" group (MLA, where
    V is part of K) keeps every page of a request. The *auxiliary* groups keep only the last few
    pages. A "window" page (sliding-window attention) is laid out like a full one. A "recurrent"
    page holds, for each layer, the `head_dim` items of the state after the page's last
    computed token.

    A page consists of *blocks*, one for each KV head and layer. A quantized dtype keeps its scales
    inside each block, so transfers, checksums and tiers move them with no code of their own.
    """

    name: str
    num_layers: int
    num_kv_heads: int
    head_dim: int
    page_size: int
    dtype: str  # The dtype of the KV as stored, which may differ from the model's.
    # `first_layer` and `first_head` place one rank's shard within the whole group.
    first_layer: int = 0
    first_head: int = 0
    window: int = 0  # How many tokens a query of a "window" group attends to, its own included.

    @property
    def lookback_pages(self) -> int | None:
        """How many pages before a page boundary a request needs to resume at that boundary.

        None for a group that keeps every page, and so for any group that is not auxiliary.
        """
        if self.name == "window":
            return max(pages_for(self.window - 1, self.page_size), 1)
        return 1 if self.name == "recurrent" else None

    def peak_pages(self, chunk_size: int, num_stages: int) -> int:
        """The most pages of this auxiliary group that one request holds at once, at any length.

        `chunk_size` is the tokens of a prefill chunk, and `num_stages` is the pipeline-parallel
        size.
        """
        assert self.lookback_pages is not None
        per_chunk = 1 if self.name == "recurrent" else pages_for(chunk_size, self.page_size)
        return 2 * self.lookback_pages + (num_stages + 1) * per_chunk + 1

    @property
    def order(self) -> str:
        """The order of a page's dimensions. Peers compare it, and storage keys include it."""
        if self.dtype == "int8":
            return INT8_ORDER
        return {"latent": LATENT_ORDER, "recurrent": STATE_ORDER}.get(self.name, PAGE_ORDER)

    @property
    def vectors_per_token(self) -> int:
        return 1 if self.name == "latent" else 2

    @property
    def block_items(self) -> int:
        """The number of K and V elements in one block."""
        if self.name == "recurrent":
            return self.head_dim
        return self.vectors_per_token * self.page_size * self.head_dim

    @property
    def block_scale_bytes(self) -> int:
        """The bytes of quantization scales that follow a block's items."""
        return self.vectors_per_token * self.page_size * _DTYPE_SIZES[self.dtype].scale_bytes

    @property
    def block_bytes(self) -> int:
        """The size of one block, scales included. Each block has its own checksum."""
        return self.block_items * _DTYPE_SIZES[self.dtype].item_bytes + self.block_scale_bytes

    @property
    def page_bytes(self) -> int:
        return self.num_kv_heads * self.num_layers * self.block_bytes


class PageMemory(Protocol):
    """One cache group's pool on one rank, as the transfer backends and storage see it."""

    @property
    def group(self) -> KVCacheSpec: ...

    @property
    def fd(self) -> int | None:
        """The file descriptor of the pool's memory, or None if no file backs the pool."""

    @property
    def address(self) -> int:
        """The address of page 0."""

    @property
    def num_bytes(self) -> int: ...

    @property
    def gpu(self) -> int | None:
        """The index of the GPU that holds the pool, or None for host memory."""

    @property
    def checksum_kind(self) -> str:
        """The name of the checksum algorithm, which peers must agree on."""

    def bind_thread(self) -> None:
        """Makes the pool's GPU current in the calling thread. Does nothing for host memory.

        UCX, the library under NIXL, uses NVLink only from a thread that has a CUDA context.
        """

    def checksums(self, pages: list[int], extents: list[Extent]) -> bytes:
        """An eight-byte checksum for each block in these extents of each page.

        A block is the same under any TP or PP size, so differently sharded workers can compare
        their checksums.
        """

    def export(self, pages: list[int]) -> list[memoryview]:
        """The bytes of each page. These may be views of the pool, so hold the pages until sent."""

    def read_batches(self, pages: list[int], extents: list[Extent]) -> Iterator[list[memoryview]]:
        """Like `export`, but a batch of pages at a time, in bounded memory.

        Only `extents` of each buffer are valid, and only until the next batch is taken.
        """

    def landing_batches(self, pages: list[int]) -> Iterator[tuple[list[int], list[memoryview]]]:
        """Yield a batch of `pages` at a time, with a buffer to receive each page into.

        Fill the buffers and `commit` them before taking the next batch, which may reuse them. The
        buffers may also be views of the pool itself.
        """

    def commit(self, pages: list[int], buffers: list[memoryview], extents: list[Extent]) -> None:
        """Make these extents of filled buffers visible to the model, in `pages`."""
