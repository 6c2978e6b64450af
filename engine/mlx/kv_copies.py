"""Moves KV between a worker's pools and MLX.

The pools are ordinary host memory, so transfers, checksums and cache tiers work as on a CPU. An MLX
array could not be a pool, because an update may move the array. MLX's fused attention also needs a
request's keys side by side. So each running request has a *copy* of its KV in MLX, which is read
from the pools when the request first runs. A step's new KV goes into the copy and the pools.

A *span* is one request's tokens in a step, and a *row* is one of those tokens.
"""

from collections.abc import Iterator

import mlx.core as mx
import torch
from torch import Tensor

from kvrelay.cache.layout import NO_PAGE, KVCacheSpec
from kvrelay.engine.memory.pool import HostPool
from kvrelay.engine.mlx.arrays import HostCopy, to_mlx
from kvrelay.engine.step import RequestSpan, Step

_SPARE_TOKENS = 256  # A copy that must grow gains this much room for later steps.


def _first_visible(group: KVCacheSpec, position: int) -> int:
    """The earliest token that the token at `position` attends to."""
    return max(position + 1 - group.window, 0) if group.window else 0


def _locate(group: KVCacheSpec, tokens: list[tuple[RequestSpan, range]]) -> tuple[Tensor, Tensor]:
    """The page, and the place in that page, of the requests' tokens at the given positions."""
    pages: list[int] = []
    places: list[int] = []
    for span, positions in tokens:
        table = span.aux_groups[group.name] if group.window else span.pages
        pages += [table[at // group.page_size] for at in positions]
        places += [at % group.page_size for at in positions]
    if NO_PAGE in pages:
        raise RuntimeError("a request lacks a page of its window")
    return torch.tensor(pages, dtype=torch.int64), torch.tensor(places, dtype=torch.int64)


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

    def __init__(self, pool: HostPool, span: RequestSpan) -> None:
        """Read from the pool what `span` attends to."""
        self._group = group = pool.group
        self._first = _first_visible(group, span.start)  # The position of the arrays' first token.
        pages, places = _locate(group, [(span, range(self._first, span.start))])
        keys, values = _by_token(pool)

        def read(layer: int, half: Tensor) -> mx.array:
            if not len(pages):
                shape = 1, group.num_kv_heads, 0, group.head_dim
                return mx.zeros(shape, getattr(mx, group.dtype))
            return to_mlx(half[pages, places, layer].transpose(0, 1)[None])

        # For each layer, the keys and the values, each [1][kv head][token][head_dim].
        self.arrays = [
            [read(layer, keys), read(layer, values)] for layer in range(group.num_layers)
        ]

    def make_room(self, span: RequestSpan) -> None:
        """Grow to hold the span's rows. Growing also drops the tokens that have left the window."""
        if span.stop <= self._first + self.arrays[0][0].shape[2]:
            return
        first = _first_visible(self._group, span.start)
        kept = slice(first - self._first, span.start - self._first)
        padding = [(0, 0), (0, 0), (0, span.num_rows + _SPARE_TOKENS), (0, 0)]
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
    """The running requests' copies, which together hold no more tokens than the pools do.

    Requests that share a prefix share its pages but not its copy, so a step's copies may not all
    fit. The runner then runs the step in the parts that `split` gives, and calls `keep_only`
    between the parts. A dropped copy is read from the pools again.
    """

    def __init__(self, pools: dict[str, HostPool]) -> None:
        self._pools = pools
        self._max_bytes = sum(pool.num_bytes for pool in pools.values())
        self._by_slot: dict[int, dict[str, GroupCopy]] = {}
        self._bytes_by_slot: dict[int, int] = {}

    def split(self, step: Step) -> Iterator[Step]:
        """Divide a step into runs of spans whose copies fit together. Usually there is one run."""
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

    def keep_only(self, part: Step) -> None:
        """Drop all other requests' copies. The pools must have all of their KV by now."""
        self.release(list(self._by_slot.keys() - {span.slot for span in part}))

    def release(self, slots: list[int]) -> None:
        for slot in slots:
            self._by_slot.pop(slot, None)
            self._bytes_by_slot.pop(slot, None)

    def prepare(self, span: RequestSpan) -> dict[str, GroupCopy]:
        """Return the request's copy of each cache group, with room for the span's rows."""
        if span.slot not in self._by_slot:
            self._by_slot[span.slot] = {n: GroupCopy(p, span) for n, p in self._pools.items()}
        self._bytes_by_slot[span.slot] = self._bytes_for(span)
        for copy in self._by_slot[span.slot].values():
            copy.make_room(span)
        return self._by_slot[span.slot]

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
        tokens = [(span, range(span.start, span.stop)) for span in self._spans]
        pages, places = _locate(self._pool.group, tokens)
        self._pool.prepare(int(pages.max()))
        (keys, values), rows = _by_token(self._pool), self.rows.read()
        keys[pages, places], values[pages, places] = rows[:, 0::2], rows[:, 1::2]
