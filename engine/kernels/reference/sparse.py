"""The kernels of sparse attention in plain torch. `SparseKernels` documents each method.

`swap_in` is an LRU cache of host KV on the device. `HotSlots` defines its terms: a *unit* is a page
or a token, a *slot* holds one unit, and a *line* is one KV head of one request.
"""

import math

import torch
from torch import Tensor

from kvrelay.engine.kernels.base import AttentionInputs, HotSlots, LatentPages, SparseKernels
from kvrelay.engine.kernels.reference.rope import rotate

_NEVER_EVICT = torch.iinfo(torch.int64).max  # A time of last use that sorts after every real one.
_OFFSETS_AT_ONCE = 1 << 24  # Bounds the [rows][tokens] offsets of a long prefill.


def _gather(flat_pool: Tensor, offsets: Tensor, width: int) -> Tensor:
    """Read the vector of `width` items that starts at each offset."""
    return flat_pool.unfold(0, width, 1)[offsets]


def item_offsets(tables: Tensor, page_items: int, per_page: int, width: int) -> Tensor:
    """Return the pool offset of every vector in the page `tables`, as [sequences][vectors].

    A page is `page_items` long, and starts with `per_page` vectors of `width` items each.
    """
    within = torch.arange(per_page, device=tables.device) * width
    return (tables.long()[:, :, None] * page_items + within).flatten(1)


def attend_pages_as_tokens(
    kernels: SparseKernels, queries: Tensor, pages: LatentPages, width: int
) -> Tensor:
    """Compute `attend_pages` with the `attend_tokens` of `kernels`."""
    group = pages.group
    page_items = group.num_layers * group.block_items
    by_sequence = item_offsets(pages.tables, page_items, group.page_size, group.head_dim)
    positions = torch.arange(by_sequence.shape[1], device=queries.device)
    rows_at_once, attended = max(_OFFSETS_AT_ONCE // len(positions), 1), []
    for first in range(0, len(queries), rows_at_once):
        rows = slice(first, first + rows_at_once)
        offsets = by_sequence[pages.row_sequences[rows]]
        offsets.masked_fill_(positions >= pages.lengths[rows, None], -1)
        attended.append(kernels.attend_tokens(queries[rows], pages.flat_pool, offsets, width))
    return torch.cat(attended)


class TorchSparseKernels:
    """The `SparseKernels` in torch. `TritonSparseKernels` overrides only the costly methods."""

    def score_pages(self, summaries: AttentionInputs, layer: int, qkv: Tensor, out: Tensor) -> None:
        pages = torch.arange(out.shape[1], device=out.device)
        scored = pages < summaries.lengths[:, None]
        best = self.page_score_bounds(summaries, layer, qkv)[..., : len(pages)]
        scores = best.masked_fill(~scored[:, None], -torch.inf).softmax(-1).sum(1)
        out.copy_(torch.where(scored & (pages > 0), scores, out))

    def page_score_bounds(self, summaries: AttentionInputs, layer: int, qkv: Tensor) -> Tensor:
        """Return [rows][heads][pages]: the most that any key of each page could score."""
        dim = summaries.group.head_dim
        queries = qkv.float().view(len(qkv), -1, dim)[:, : summaries.num_heads]
        queries = rotate(queries, summaries.cos, summaries.sin) / math.sqrt(dim)
        blocks = torch.unflatten(
            summaries.pool[summaries.page_tables, 0, layer].float(), -1, (dim, -1)
        )
        low, high = blocks.permute(2, 0, 3, 1, 4).flatten(3)  # Each [rows][dim][pages].
        return queries.clamp(min=0).bmm(high) + queries.clamp(max=0).bmm(low)

    def score_tokens(
        self,
        queries: Tensor,
        weights: Tensor,
        flat_pool: Tensor,
        key_offsets: Tensor,
        row_sequences: Tensor,
        lengths: Tensor,
    ) -> Tensor:
        scores = queries.new_empty(len(queries), key_offsets.shape[1])
        for sequence, offsets in enumerate(key_offsets):
            rows = row_sequences == sequence
            products = queries[rows] @ _gather(flat_pool, offsets, queries.shape[2]).float().T
            scores[rows] = (weights[rows, :, None] * products.relu()).sum(1)
        return scores

    def top_k_indices(self, scores: Tensor, lengths: Tensor, count: int) -> Tensor:
        width = scores.shape[1]
        past_end = torch.arange(width, device=scores.device) >= lengths[:, None]
        scores = scores.masked_fill(past_end | scores.isnan(), -torch.inf)
        best = scores.sort(dim=1, descending=True, stable=True).indices[:, :count].sort().values
        return best.masked_fill(best >= lengths[:, None], -1)

    def swap_in(self, hot: HotSlots, layer: int, wanted: Tensor) -> Tensor:
        (num_lines, width), num_units = hot.slots.shape, hot.sources.shape[1]
        places = torch.arange(width, device=wanted.device).expand(num_lines, width)
        # Each table gets a spare last column, to absorb the scatters for "no slot" or "no unit".
        tables = [table[layer, hot.table_rows, :width] for table in (hot.resident, hot.used)]
        resident, used = (torch.nn.functional.pad(table, (0, 1)) for table in tables)
        slot_of = wanted.new_full((num_lines, num_units + 1), width)
        slot_of.scatter_(1, tables[0].where(tables[0] >= 0, num_units), places)
        is_wanted, is_unfinished = wanted >= 0, wanted == hot.unfinished[:, None]
        slots = slot_of.gather(1, wanted.where(is_wanted, num_units)).where(is_wanted, width)
        missed = is_wanted & (slots == width)
        used.scatter_(1, slots, hot.clock)
        by_age = (
            used[:, :width]
            .where(places < hot.num_slots[:, None], _NEVER_EVICT)
            .argsort(stable=True)
        )
        slots = by_age.gather(1, (missed.cumsum(1) - 1).clamp(min=0)).where(missed, slots)
        resident.scatter_(1, slots, wanted.masked_fill(is_unfinished, -1))
        used.scatter_(1, slots, ~is_unfinished * hot.clock)
        hot.resident[layer, hot.table_rows, :width] = resident[:, :width]
        hot.used[layer, hot.table_rows, :width] = used[:, :width]
        hot.counts.add_(torch.stack([is_wanted & ~missed, missed & ~is_unfinished]).sum((1, 2)))
        offsets = hot.slots.gather(1, slots.clamp(max=width - 1)).where(is_wanted, -1)
        sources = hot.sources.gather(1, wanted.clamp(min=0)).where(missed, -1)
        first = layer * hot.layer_items
        ends = sources * hot.stride, offsets * hot.stride
        self.copy_units(hot.host[first:], hot.device[first:], *ends, hot.unit_items)
        return offsets

    def copy_units(
        self, host: Tensor, device: Tensor, sources: Tensor, destinations: Tensor, width: int
    ) -> None:
        """Copy `width` items from each source to its destination. Skip a negative source."""
        at = destinations[sources >= 0][:, None] + torch.arange(width, device=device.device)
        device[at] = _gather(host, sources[sources >= 0], width)

    def attend_pages(self, queries: Tensor, pages: LatentPages, width: int) -> Tensor:
        return attend_pages_as_tokens(self, queries, pages, width)

    def attend_tokens(
        self, queries: Tensor, flat_pool: Tensor, key_offsets: Tensor, width: int
    ) -> Tensor:
        out = queries.new_empty(*queries.shape[:2], width)
        for row, offsets in enumerate(key_offsets):
            tokens = _gather(flat_pool, offsets[offsets >= 0], queries.shape[2]).float()
            out[row] = (queries[row] @ tokens.T).softmax(-1) @ tokens[:, :width]
        return out
