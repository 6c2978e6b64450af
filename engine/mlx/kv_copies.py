"""Moves KV between a worker's pools and MLX.

The pools are ordinary host memory, so transfers, checksums and cache tiers work as on a CPU. An MLX
array could not be a pool, because an update may move the array. MLX's fused attention also needs a
request's keys side by side. So each running request has a *copy* of its KV in MLX, which is read
from the pools when the request first runs. A step's new KV goes into the copy and the pools.

A *lender* is a running request that shares pages with a request that has no copy yet. The new copy
takes the shared tokens from the lender's copy, which MLX does much faster than the host could.

A *span* is one request's tokens in a step, and a *row* is one of those tokens.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator

import mlx.core as mx
import torch
from torch import Tensor

from kvrelay.cache.layout import NO_PAGE, KVCacheSpec, pages_for
from kvrelay.engine.memory.pool import HostPool
from kvrelay.engine.mlx.arrays import HostCopy, to_mlx_without_waiting
from kvrelay.engine.step import RequestSpan, Step

# A copy gets room for a quarter more tokens than it holds, within these bounds, for later steps.
_MIN_SPARE_TOKENS, _MAX_SPARE_TOKENS = 16, 256

_LayerArrays = list[list[mx.array]]  # By layer: keys and values, [1][kv head][token][head_dim].


def _capacity(num_tokens: int) -> int:
    return num_tokens + min(max(num_tokens // 4, _MIN_SPARE_TOKENS), _MAX_SPARE_TOKENS)


def _first_visible(group: KVCacheSpec, position: int) -> int:
    """The earliest token that the token at `position` attends to."""
    return max(position + 1 - group.window, 0) if group.window else 0


def _pages_at(group: KVCacheSpec, span: RequestSpan, indices: Iterable[int]) -> list[int]:
    """The pages at `indices` of the request's page table."""
    table = span.aux_groups[group.name] if group.window else span.pages
    if NO_PAGE in (pages := [table[index] for index in indices]):
        raise RuntimeError("a request lacks a page of its window")
    return pages


def _count_shared_pages(one: RequestSpan, other: RequestSpan, page_size: int) -> int:
    """The leading pages that two spans of one step have in common, and that both have computed."""
    counts = range(1, min(one.start, other.start) // page_size + 1)
    return bisect_left(counts, True, key=lambda count: one.pages[:count] != other.pages[:count])


def _read_pages(pool: HostPool, pages: list[int], layer: int) -> list[mx.array]:
    """One layer's keys and values in whole pages. The host only gathers, and MLX transposes."""
    heads, size, dim = pool.group.num_kv_heads, pool.group.page_size, pool.group.head_dim
    gathered = pool.tensor[:, :, layer].index_select(0, torch.tensor(pages))
    blocks = to_mlx_without_waiting(gathered)  # [page][kv head][K, V][page_size * head_dim]
    keys = blocks[:, :, 0].reshape(-1, heads, dim, size).transpose(1, 0, 3, 2)
    values = blocks[:, :, 1].transpose(1, 0, 2)
    return [half.reshape(1, heads, -1, dim) for half in (keys, values)]


def _by_token(pool: HostPool) -> tuple[Tensor, Tensor]:
    """View a pool's keys and its values, each as [page][token][layer][kv head][head_dim]."""
    size, dim = pool.group.page_size, pool.group.head_dim
    keys, values = pool.tensor.unbind(3)  # In a page, K is [dim][token] and V is [token][dim].
    return (
        torch.unflatten(keys, -1, (dim, size)).permute(0, 4, 2, 1, 3),
        torch.unflatten(values, -1, (size, dim)).permute(0, 3, 2, 1, 4),
    )


class GroupCopy:
    """One request's KV in the layers of one cache group."""

    def __init__(self, pool: HostPool, span: RequestSpan, lent: _LayerArrays | None) -> None:
        """Take what `span` attends to from `lent`, if given, and the rest from the pool."""
        self._group = group = pool.group
        size = group.page_size
        # The position of the arrays' first token.
        self._first = _first_visible(group, span.start) // size * size
        first_unlent = self._first + (lent[0][0].shape[2] if lent else 0)
        pages = _pages_at(group, span, range(first_unlent // size, pages_for(span.start, size)))
        num_spare = _capacity(span.stop - self._first) - (span.start - self._first)
        shape = 1, group.num_kv_heads, num_spare, group.head_dim
        spare = mx.zeros(shape, getattr(mx, group.dtype))
        self.arrays: _LayerArrays = []
        for layer in range(group.num_layers):
            pieces = [lent[layer]] if lent else []
            if pages:
                read = _read_pages(pool, pages, layer)
                pieces.append([half[:, :, : span.start - first_unlent] for half in read])
            halves = zip(*pieces, [spare, spare], strict=True)
            self.arrays.append([mx.concatenate(list(half), axis=2) for half in halves])

    def lend(self, num_tokens: int) -> _LayerArrays:
        """The KV of the request's first tokens. Only for a group without a sliding window."""
        return [[half[:, :, :num_tokens] for half in kv] for kv in self.arrays]

    def make_room(self, span: RequestSpan) -> None:
        """Grow to hold the span's rows. Growing also drops the tokens that have left the window."""
        if span.stop <= self._first + self.arrays[0][0].shape[2]:
            return
        first = _first_visible(self._group, span.start)
        kept = slice(first - self._first, span.start - self._first)
        num_spare = _capacity(span.stop - first) - (span.start - first)
        padding = [(0, 0), (0, 0), (0, num_spare), (0, 0)]
        self.arrays = [[mx.pad(half[:, :, kept], padding) for half in kv] for kv in self.arrays]
        self._first = first

    def append(self, layer: int, span: RequestSpan, new: list[mx.array]) -> list[mx.array]:
        """Store the span's keys and values. Return all the keys and values that it attends to."""
        start, stop = span.start - self._first, span.stop - self._first
        for half, rows in zip(self.arrays[layer], new, strict=True):
            half[:, :, start:stop] = rows
        first = _first_visible(self._group, span.start) - self._first
        return [half[:, :, first:stop] for half in self.arrays[layer]]


class KVCopies:
    """The running requests' copies, which hold no more tokens than the pools, plus spare room.

    Requests that share a prefix share its pages but not its copy, so a step's copies may not all
    fit. The runner then runs the step in the parts that `split` gives, and each part may
    drop the other requests' copies. A dropped copy is made again when its request next runs.
    """

    def __init__(self, pools: dict[str, HostPool]) -> None:
        self._pools = pools
        self._max_bytes = sum(pool.num_bytes for pool in pools.values())
        self._by_slot: dict[int, dict[str, GroupCopy]] = {}
        self._bytes_by_slot: dict[int, int] = {}

    def split(self, step: Step) -> Iterator[Step]:
        """Divide a step into parts whose copies fit together. Usually there is one part."""
        part: Step = []
        num_bytes = 0
        for span in step:
            needed = self._bytes_for(span)
            if part and num_bytes + needed > self._max_bytes:
                yield part
                part, num_bytes = [], 0
            part.append(span)
            num_bytes += needed
        yield part

    def has_room_for(self, part: Step) -> bool:
        after = self._bytes_by_slot | {span.slot: self._bytes_for(span) for span in part}
        return sum(after.values()) <= self._max_bytes

    def release(self, slots: list[int]) -> None:
        for slot in slots:
            self._by_slot.pop(slot, None)
            self._bytes_by_slot.pop(slot, None)

    def prepare(self, part: Step, step: Step) -> list[dict[str, GroupCopy]]:
        """Return each span's copy of each cache group, with room for the span's rows.

        Unless `has_room_for(part)`, this drops the copies of all requests outside `part`. The
        caller must first save those requests' new KV to the pools.
        """
        new = [(span, self._borrow(span, step)) for span in part if span.slot not in self._by_slot]
        if not self.has_room_for(part):
            self.release(list(self._by_slot.keys() - {span.slot for span in part}))
        for span, lent in new:
            self._by_slot[span.slot] = {
                name: GroupCopy(pool, span, lent.get(name)) for name, pool in self._pools.items()
            }
        for span in part:
            self._bytes_by_slot[span.slot] = self._bytes_for(span)
            for copy in self._by_slot[span.slot].values():
                copy.make_room(span)
        return [self._by_slot[span.slot] for span in part]

    def _borrow(self, span: RequestSpan, step: Step) -> dict[str, _LayerArrays]:
        """By cache group, the longest prefix of the span's request that a lender has.

        Only the step's own requests may lend. The runner's page table of any other request may be
        out of date, and name a page that now holds other tokens.
        """
        if not (pool := self._pools.get("full")):
            return {}
        size = pool.group.page_size
        lenders = (other for other in step if other.slot in self._by_slot)
        offers = ((_count_shared_pages(span, other, size), other.slot) for other in lenders)
        num_pages, slot = max(offers, default=(0, 0))
        return {"full": self._by_slot[slot]["full"].lend(num_pages * size)} if num_pages else {}

    def _bytes_for(self, span: RequestSpan) -> int:
        return sum(
            (span.stop - _first_visible(group, span.start)) * group.page_bytes // group.page_size
            for group in (pool.group for pool in self._pools.values())
        )


class NewKV:
    """The KV that some spans have computed in one cache group, until it is saved to the pool."""

    def __init__(self, pool: HostPool, spans: Step, by_layer: list[mx.array]) -> None:
        """`by_layer` has each layer's keys and then its values, as [rows][kv head][head_dim]."""
        self._pool, self._spans = pool, spans
        self.rows = HostCopy(mx.stack(by_layer, axis=1))

    def save(self) -> None:
        """Wait for the KV, and write it into the spans' pages."""
        group = self._pool.group
        page_list: list[int] = []
        place_list: list[int] = []
        for span in self._spans:
            positions = range(span.start, span.stop)
            page_list += _pages_at(group, span, (at // group.page_size for at in positions))
            place_list += [at % group.page_size for at in positions]
        self._pool.prepare(max(page_list))
        pages, places = torch.tensor(page_list), torch.tensor(place_list)
        (keys, values), rows = _by_token(self._pool), self.rows.read()
        keys[pages, places], values[pages, places] = rows[:, 0::2], rows[:, 1::2]
