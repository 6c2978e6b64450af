"""Quest, the HiSparse selector for models with dense attention. It is lossy.

Quest selects pages separately for each KV head. To attend to them, the device pool is viewed as if
it had one head and that many times more pages. Each KV head of each row then becomes a sequence of
its own, made of its selected pages, and the ordinary attention kernel does the rest.

HiSparse keeps all KV in host memory, and copies the pages that a *selector* picks into the
request's *hot buffer* on the device. Lossy means that outputs may differ from those of full
attention. A *span* is one request's tokens in a step, and a *row* is one of those tokens.
"""

from dataclasses import replace
from itertools import accumulate

import torch
from torch import Tensor

from kvrelay.common.model.hisparse import HiSparseConfig
from kvrelay.engine.device.copies import upload_int32, upload_padded
from kvrelay.engine.hisparse.slot_table import HotSlotTable, hot_buffer_of
from kvrelay.engine.kernels.base import Attention, AttentionInputs, Kernels
from kvrelay.engine.layers.paged_kv import PagedKV
from kvrelay.engine.step import RequestSpan, Step


class QuestSelector:
    """Selects the pages whose keys could score highest against the query.

    A page's summary is the smallest and the largest value of its keys in each dimension.
    """

    def __init__(
        self,
        kernels: Kernels,
        sparsity: HiSparseConfig,
        device: PagedKV,
        host: PagedKV,
        num_rows: int,
    ) -> None:
        self.kernels = kernels
        self.sparsity = sparsity
        self.device = device
        self._host = host
        num_slots = min(sparsity.buffer_size // sparsity.page_size, len(device.pool.tensor))
        group = device.pool.group
        # With this stride, an offset is a page's number in the one-head view of the pool.
        page_items = group.num_layers * group.block_items
        self.slot_table = HotSlotTable(
            device.pool, host.pool, num_rows, num_slots, group.block_items, page_items
        )

    def summarize(self, span: RequestSpan, start: int, stop: int) -> None:
        """Summarizes the pages that the tokens from `start` up to `stop` complete."""
        size, dim = self.sparsity.page_size, self.device.pool.group.head_dim
        first, stop = start // size, stop // size
        while first < stop:
            # A summary page holds the summaries of `size` pages, one in each token's place.
            summary, at = divmod(first, size)
            pages = span.pages[first : min(stop, (summary + 1) * size)]
            keys = self._host.pool.tensor[pages, :, :, 0].view(len(pages), -1, dim, size)
            bounds = self.device.pool.tensor[hot_buffer_of(span).summaries[summary]].view(
                -1, 2, dim, size
            )
            for min_or_max, bound in enumerate((keys.amin(-1), keys.amax(-1))):
                bounds[:, min_or_max, :, at : at + len(pages)] = bound.permute(1, 2, 0)
            first += len(pages)

    def begin(self, step: Step) -> Attention:
        return _QuestAttention(self, step, self._host.inputs(step))


class _QuestAttention:
    """One step's attention under Quest."""

    def __init__(self, quest: QuestSelector, step: Step, on_host: AttentionInputs) -> None:
        self.store = quest.kernels.attention(on_host).store
        self._num_heads, self._group = on_host.num_heads, on_host.group
        # A request that recomputes its earlier outputs has several rows in the step, but only one
        # hot buffer. So its rows attend one after another, in rounds.
        self._rounds = [
            _QuestRound(quest, step, on_host, turn) for turn in range(on_host.max_query_rows)
        ]

    def attend(self, layer: int, qkv: Tensor, window: int, sinks: Tensor | None = None) -> Tensor:
        dim, kv_heads = self._group.head_dim, self._group.num_kv_heads
        queries = qkv[:, : self._num_heads * dim].view(len(qkv), kv_heads, -1)
        if len(self._rounds) == 1:
            return self._rounds[0].attend(layer, queries)
        out = qkv.new_empty(len(qkv), self._num_heads * dim)
        for each in self._rounds:
            out[each.rows] = each.attend(layer, queries[each.rows])
        return out


class _QuestRound:
    """Selection and attention for row number `turn` of each span that has such a row."""

    def __init__(
        self, quest: QuestSelector, step: Step, on_host: AttentionInputs, turn: int
    ) -> None:
        sparsity, pool, device = quest.sparsity, quest.device.pool, on_host.pool.device
        group, size, heads = pool.group, sparsity.page_size, pool.group.num_kv_heads
        self._kernels = quest.kernels.sparse
        starts = accumulate((span.num_rows for span in step), initial=0)
        self.rows = [at + turn for at, s in zip(starts, step, strict=False) if turn < s.num_rows]
        spans = [span for span in step if turn < span.num_rows]
        counts = [(span.start + turn) // size + 1 for span in spans]  # Pages that each row can see.
        self._num_selected = top = min(sparsity.top_k // size, max(counts))

        def by_head(values: list[int]) -> Tensor:
            return upload_int32(values, device).repeat_interleave(heads)

        def tables(lists: list[list[int]]) -> Tensor:
            own = upload_padded(lists, device)[:, None] * heads
            return (own + upload_int32(range(heads), device)[:, None]).flatten(0, 1)

        self._bounds = AttentionInputs(
            pool=pool.tensor.flatten(0, 1)[:, None],
            group=replace(group, num_kv_heads=1),
            num_heads=on_host.num_heads // heads,
            query_starts=upload_int32(range(len(spans) * heads + 1), device),
            lengths=by_head([n - sparsity.newest_pages if n > top else 0 for n in counts]),
            page_tables=tables([hot_buffer_of(span).summaries for span in spans]),
            cos=on_host.cos[self.rows].repeat_interleave(heads, 0),
            sin=on_host.sin[self.rows].repeat_interleave(heads, 0),
            max_query_rows=1,
            num_single_rows=len(spans) * heads,
        )
        # The first page and the newest pages keep this infinite score, so they are always selected.
        self._scores = torch.full((len(spans) * heads, max(counts)), torch.inf, device=device)
        self._counts = by_head(counts).long()
        self._hot = quest.slot_table.for_step(
            spans,
            sources=tables([span.pages for span in spans]).long(),
            slots=tables([hot_buffer_of(span).slots for span in spans]).long(),
            num_slots=[len(hot_buffer_of(span).slots) for span in spans],
            unfinished=[count - 1 for count in counts],
        )
        # Attention sees a row's tokens up to its own, less those of the pages that are not
        # selected.
        left_out = [max(count - top, 0) * size for count in counts]
        lengths = [s.start + turn + 1 - n for s, n in zip(spans, left_out, strict=True)]
        self._selected = self._bounds.page_tables.new_zeros(len(self._scores), top)
        selection = replace(self._bounds, lengths=by_head(lengths), page_tables=self._selected)
        self._attention = quest.kernels.attention(selection)
        # The kernels expect room for a key and a value after each row's queries.
        width = self._bounds.num_heads * group.head_dim
        shape, dtype = (
            (len(self._scores), width + 2 * group.head_dim),
            quest.kernels.activation_dtype,
        )
        self._qkv = torch.zeros(shape, dtype=dtype, device=device)
        self._queries = self._qkv.view(len(spans), heads, -1)[..., :width]

    def attend(self, layer: int, queries: Tensor) -> Tensor:
        self._queries.copy_(queries)
        self._kernels.score_pages(self._bounds, layer, self._qkv, self._scores)
        wanted = self._kernels.top_k_indices(self._scores, self._counts, self._num_selected)
        self._selected.copy_(self._kernels.swap_in(self._hot, layer, wanted))
        # A page whose KV overflowed scores NaN, and so may not have been selected. The output must
        # still be NaN, so that the request fails as it would with dense attention.
        overflowed = self._scores.sum(1, keepdim=True).isnan()
        attended = self._attention.attend(layer, self._qkv, 0)
        return attended.masked_fill_(overflowed, torch.nan).view(len(queries), -1)
