"""DeepSeek's multi-head latent attention, on the KV pool.

The cache holds one *latent* vector for each token, which all heads read. In DeepSeek-V3.2 a small
attention module, the *indexer*, scores the earlier tokens, and each row attends only to the best
`index_topk`. A *row* is one token that a step computes. `latent_projections.py` has the weights.
"""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from kvrelay.common.model.config import LatentConfig
from kvrelay.engine.kernels.base import AttentionInputs, LatentPages, SparseKernels
from kvrelay.engine.kernels.reference.rope import rotate
from kvrelay.engine.kernels.reference.sparse import item_offsets

_SCORES_AT_ONCE = 1 << 24  # Bounds the [rows][tokens] scores and offsets of a long prefill.


class LatentRows(NamedTuple):
    """The inputs of one layer's latent attention, for each row of a step, after RoPE."""

    cached: Tensor  # [rows][latent, rope, index key]
    queries: Tensor  # [rows][heads][latent, rope]
    index_queries: Tensor  # [rows][index heads][index key]
    index_weights: Tensor  # [rows][index heads]


class LatentAttention:
    """The `Attention` of one step, for a model with latent attention.

    `attend` reads the KV pool in place. HiSparse, which keeps the KV in host memory, calls
    `select`, copies the selected tokens to the device, and then calls `attend_to`. An *offset* is
    an index into the flattened pool.
    """

    def __init__(
        self, latent: LatentConfig, kernels: SparseKernels, inputs: AttentionInputs
    ) -> None:
        self._latent = latent
        self._kernels = kernels
        self._inputs = inputs
        self._memory = inputs.pool.view(-1)
        group, device, starts = inputs.group, inputs.pool.device, inputs.query_starts.long()
        rows = torch.arange(len(inputs.cos), device=device)
        # For each row: the sequence that it belongs to, and how many tokens it can see.
        self.row_sequences = torch.searchsorted(starts[1:], rows, right=True)
        self.lengths = (
            inputs.lengths[self.row_sequences] - (starts[self.row_sequences + 1] - rows) + 1
        )
        self._page_items, positions = group.num_layers * group.block_items, self.lengths - 1
        pages = inputs.page_tables[self.row_sequences, positions // group.page_size].long()
        self._row_offsets = pages * self._page_items + positions % group.page_size * group.head_dim
        self.rows: LatentRows  # Set by `store`, for the layer that is being computed.

    @cached_property
    def offsets(self) -> Tensor:
        """[sequences][tokens]: each token's offset in the pool's first layer."""
        tables, group = self._inputs.page_tables, self._inputs.group
        return item_offsets(tables, self._page_items, group.page_size, group.head_dim)

    @cached_property
    def _index_key_offsets(self) -> Tensor:
        return self.offsets + self._latent.key_width

    def store(self, layer: int, qkv: Tensor) -> None:
        self.rows = self._unpack(qkv)
        write_items(self._layer_memory(layer), self._row_offsets, self.rows.cached)

    def attend(self, layer: int, qkv: Tensor, window: int, sinks: Tensor | None = None) -> Tensor:
        memory = self._layer_memory(layer)
        if not self._latent.has_indexer:
            group, tables = self._inputs.group, self._inputs.page_tables
            pages = LatentPages(memory, group, tables, self.row_sequences, self.lengths)
            queries, width = self.rows.queries, self._latent.kv_lora_rank
            return self._kernels.attend_pages(queries, pages, width).flatten(1)
        rows_at_once = max(_SCORES_AT_ONCE // self.offsets.shape[1], 1)
        attended = []
        for first in range(0, len(qkv), rows_at_once):
            rows = slice(first, first + rows_at_once)
            chosen = self.select(memory, self._index_key_offsets, rows)
            key_offsets = self.offsets[self.row_sequences[rows, None], chosen].masked_fill(
                chosen < 0, -1
            )
            attended.append(self.attend_to(memory, key_offsets, rows))
        return torch.cat(attended)

    def select(self, memory: Tensor, index_keys: Tensor, rows: slice = slice(None)) -> Tensor:
        """Run the indexer, and return the positions that each of `rows` attends to.

        `index_keys` is [sequences][tokens]: the offset of each token's indexer key in `memory`.
        """
        queries, weights = self.rows.index_queries[rows], self.rows.index_weights[rows]
        lengths = self.lengths[rows]
        scores = self._kernels.score_tokens(
            queries, weights, memory, index_keys, self.row_sequences[rows], lengths
        )
        # A token whose KV overflowed scores NaN. Selecting it lets the request end with an error.
        scores.nan_to_num_(nan=torch.inf)
        return self._kernels.top_k_indices(
            scores, lengths, min(self._latent.index_topk, scores.shape[1])
        )

    def attend_to(self, memory: Tensor, key_offsets: Tensor, rows: slice = slice(None)) -> Tensor:
        """Attend to the tokens at `key_offsets` in `memory`. An offset of -1 is skipped."""
        queries, width = self.rows.queries[rows], self._latent.kv_lora_rank
        return self._kernels.attend_tokens(queries, memory, key_offsets, width).flatten(1)

    def _layer_memory(self, layer: int) -> Tensor:
        return self._memory[layer * self._inputs.group.block_items :]

    def _unpack(self, qkv: Tensor) -> LatentRows:
        latent, inputs = self._latent, self._inputs
        index_width = latent.index_n_heads * latent.index_head_dim
        widths = [latent.key_width, latent.index_head_dim, inputs.num_heads * latent.key_width]
        key, index_key, queries, index_queries, weights = qkv.split_with_sizes(
            [*widths, index_width, latent.index_n_heads], 1
        )

        def with_rope(flat: Tensor, width: int, first: int) -> Tensor:
            """Split `flat` into heads of `width`, and rotate each head's items from `first` on."""
            heads, stop = flat.reshape(len(flat), -1, width), first + latent.qk_rope_head_dim
            middle = rotate(heads[..., first:stop], inputs.cos, inputs.sin)
            return torch.cat([heads[..., :first], middle, heads[..., stop:]], -1)

        main, index = (latent.key_width, latent.kv_lora_rank), (latent.index_head_dim, 0)
        if not latent.has_indexer:  # The indexer's fields have no columns.
            return LatentRows(
                with_rope(key, *main)[:, 0], with_rope(queries, *main), index_queries, weights
            )
        cached = torch.cat([with_rope(key, *main), with_rope(index_key, *index)], -1)[:, 0]
        return LatentRows(
            cached, with_rope(queries, *main), with_rope(index_queries, *index), weights
        )


def write_items(memory: Tensor, offsets: Tensor, vectors: Tensor) -> None:
    """Write each vector at its offset. A vector that overflows the dtype is stored as all NaN."""
    at = offsets[:, None] + torch.arange(vectors.shape[1], device=offsets.device)
    stored = vectors.to(memory.dtype)
    memory[at] = stored.where(stored.isfinite().all(1, keepdim=True), torch.nan)
