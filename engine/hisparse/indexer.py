"""The HiSparse selector for a model with sparse attention of its own, such as DeepSeek V3.2.

HiSparse keeps all KV in host memory. At each layer a *selector* picks the tokens to attend to, by
scoring a small *summary* of each. The picked tokens are copied into the request's *hot buffer* on
the device. A *span* is one request's tokens in a step, and a *row* is one of those tokens.
"""

import torch
from torch import Tensor

from kvrelay.common.model.config import LatentConfig
from kvrelay.common.model.hisparse import HiSparseConfig
from kvrelay.engine.device.copies import upload_padded
from kvrelay.engine.hisparse.slot_table import HotSlotTable, hot_buffer_of
from kvrelay.engine.kernels.base import Attention, AttentionInputs, Kernels
from kvrelay.engine.kernels.reference.sparse import item_offsets
from kvrelay.engine.layers.attention.latent import LatentAttention, write_items
from kvrelay.engine.layers.paged_kv import PagedKV
from kvrelay.engine.step import RequestSpan, Step


class IndexerSelector:
    """Selects the tokens that the model's own indexer ranks highest, so it changes no output.

    A token's summary is its indexer key, which stays on the device.
    """

    def __init__(
        self,
        latent: LatentConfig,
        kernels: Kernels,
        sparsity: HiSparseConfig,
        device: PagedKV,
        host: PagedKV,
        num_rows: int,
    ) -> None:
        self.latent = latent
        self.kernels = kernels.sparse
        self.sparsity = sparsity
        self.pool = device.pool
        self._host = host
        num_slots = min(sparsity.buffer_size, len(self.pool.tensor) * sparsity.slots_per_page)
        self.slot_table = HotSlotTable(
            self.pool, host.pool, num_rows, num_slots, latent.key_width, 1
        )

    def summarize(self, span: RequestSpan, start: int, stop: int) -> None:
        size, per_page = self.sparsity.page_size, self.sparsity.summaries_per_page
        width, tokens = self.latent.index_head_dim, range(start, stop)
        # Both pools are viewed as [page][layer][token][index key].
        host = torch.unflatten(self._host.pool.tensor[:, 0, :, 0], -1, (size, -1))[..., -width:]
        device = torch.unflatten(
            self.pool.tensor[:, 0, :, 0, : per_page * width], -1, (per_page, width)
        )
        keys = host[[span.pages[t // size] for t in tokens], :, [t % size for t in tokens]]
        pages = [hot_buffer_of(span).summaries[t // per_page] for t in tokens]
        device[pages, :, [t % per_page for t in tokens]] = keys

    def begin(self, step: Step) -> Attention:
        return _IndexerAttention(self, step, self._host.inputs(step))


class _IndexerAttention:
    """One step's attention.

    Each span has one row. Only a lossy selector recomputes several earlier outputs in one step, and
    this selector is exact.
    """

    def __init__(self, indexer: IndexerSelector, step: Step, on_host: AttentionInputs) -> None:
        latent, sparsity, group = indexer.latent, indexer.sparsity, indexer.pool.group
        self._indexer = indexer
        self._on_host = LatentAttention(latent, indexer.kernels, on_host)

        def offsets(lists: list[list[int]], per_page: int, width: int) -> Tensor:
            page_items = group.num_layers * group.block_items
            return item_offsets(
                upload_padded(lists, on_host.pool.device), page_items, per_page, width
            )

        slots, summaries = (
            [hot_buffer_of(s).slots for s in step],
            [hot_buffer_of(s).summaries for s in step],
        )
        self._index_keys = offsets(summaries, sparsity.summaries_per_page, latent.index_head_dim)
        self._new_index_keys = self._index_keys[
            self._on_host.row_sequences, self._on_host.lengths - 1
        ]
        self._hot = indexer.slot_table.for_step(
            step,
            sources=self._on_host.offsets,
            slots=offsets(slots, sparsity.slots_per_page, latent.key_width),
            num_slots=[len(pages) * sparsity.slots_per_page for pages in slots],
            unfinished=[-1] * len(step),
        )

    def store(self, layer: int, qkv: Tensor) -> None:
        self._on_host.store(layer, qkv)
        index_keys = self._on_host.rows.cached[:, self._indexer.latent.key_width :]
        write_items(self._device_layer(layer), self._new_index_keys, index_keys)

    def attend(self, layer: int, qkv: Tensor, window: int, sinks: Tensor | None = None) -> Tensor:
        wanted = self._on_host.select(self._device_layer(layer), self._index_keys)
        keys = self._indexer.kernels.swap_in(self._hot, layer, wanted)
        return self._on_host.attend_to(self._device_layer(layer), keys)

    def _device_layer(self, layer: int) -> Tensor:
        """The flattened device pool, starting at the layer's first element."""
        return self._hot.device[layer * self._hot.layer_items :]
