"""DeepSeek-V3.2's sparse multi-head latent attention.

The cache holds one *latent* vector for each token, which all heads read. A small attention module,
the *indexer*, scores the earlier tokens, and each row attends only to the best `index_topk`. The
heads' key and value projections are folded into the query and the output, so the latent vectors are
never expanded. A *row* is one token that a step computes.
"""

import math
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kvrelay.common.model.config import LatentConfig, ModelConfig
from kvrelay.engine.kernels.base import AttentionInputs, SparseKernels
from kvrelay.engine.kernels.reference.rope import rotate
from kvrelay.engine.weights.loader import Projection, WeightLoader, head_columns

_INNER_NORM_EPS = 1e-6  # The norms inside attention ignore the model's `rms_norm_eps`.
_SCORES_AT_ONCE = 1 << 24  # Bounds the indexer's [rows][tokens] scores for a long prefill.


class LatentProjections:
    """The `AttentionProjections` of latent attention. Every rank holds the whole indexer."""

    def __init__(self, loader: WeightLoader, latent: LatentConfig) -> None:
        config, heads, hidden = loader.config, loader.shard.heads, loader.config.hidden_size
        self._latent, self._num_heads = latent, len(heads)
        self._scale = _softmax_scale(config, latent)

        def size_and_own(head_width: int) -> tuple[int, range]:
            """The width of all heads together, and this rank's part of that."""
            return config.num_heads * head_width, head_columns(heads, head_width)

        self._down_proj = loader.column_parallel(
            hidden,
            Projection("q_a_proj", latent.q_lora_rank),
            Projection("kv_a_proj_with_mqa", latent.key_width),
        )
        self._query_norm = loader.rms_norm("q_a_layernorm", latent.q_lora_rank, _INNER_NORM_EPS)
        self._latent_norm = loader.rms_norm("kv_a_layernorm", latent.kv_lora_rank, _INNER_NORM_EPS)
        self._query_proj = loader.column_parallel(
            latent.q_lora_rank,
            Projection(
                "q_b_proj", *size_and_own(latent.qk_nope_head_dim + latent.qk_rope_head_dim)
            ),
            Projection("indexer.wq_b", latent.index_n_heads * latent.index_head_dim),
        )
        self._index_proj = loader.at("indexer").column_parallel(
            hidden,
            Projection("wk", latent.index_head_dim),
            Projection("weights_proj", latent.index_n_heads),
        )
        weight, bias = [
            loader.read(f"indexer.k_norm.{name}", latent.index_head_dim, as_float32=True).clone()
            for name in ("weight", "bias")
        ]
        self._index_norm = partial(
            F.layer_norm, normalized_shape=bias.shape, weight=weight, bias=bias, eps=_INNER_NORM_EPS
        )
        # `kv_b_proj` would expand a latent vector into each head's key and value. Its key half,
        # transposed, takes queries into the latent space, and its value half takes results back.
        nope_dim = latent.qk_nope_head_dim
        size, rows = size_and_own(nope_dim + latent.v_head_dim)
        expansion = loader.read("kv_b_proj.weight", size, latent.kv_lora_rank, rows=rows)
        expansion = expansion.view(len(heads), -1, latent.kv_lora_rank)
        self._into_latent = loader.kernels.head_linear(expansion[:, :nope_dim].mT)
        self._from_latent = loader.kernels.head_linear(expansion[:, nope_dim:])
        self._out_proj = loader.row_parallel("o_proj", *size_and_own(latent.v_head_dim))

    def project_input(self, x: Tensor) -> Tensor:
        """Return the fields of `LatentRows` side by side, in float32 and before RoPE."""
        latent, rope_dim = self._latent, self._latent.qk_rope_head_dim
        compressed_query, kv, key_rope = self._down_proj(x).split_with_sizes(
            [latent.q_lora_rank, latent.kv_lora_rank, rope_dim], 1
        )
        all_queries = self._query_proj(self._query_norm(compressed_query.contiguous()))
        query_width = self._num_heads * (latent.qk_nope_head_dim + rope_dim)
        heads = all_queries[:, :query_width].view(len(x), self._num_heads, -1)
        index_queries = all_queries[:, query_width:]
        queries = [self._into_latent(heads[..., :-rope_dim]), _deinterleave(heads[..., -rope_dim:])]
        index_key, weights = self._index_proj(x).float().tensor_split([latent.index_head_dim], 1)
        fields = [
            self._latent_norm(kv.contiguous()),
            _deinterleave(key_rope),
            self._index_norm(index_key),
            torch.cat(queries, -1).flatten(1).float() * self._scale,
            index_queries,
            weights,  # Left unscaled: a constant factor would not change which tokens score best.
        ]
        return torch.cat([field.float() for field in fields], 1)

    def project_output(self, attended: Tensor, residual: Tensor | None) -> Tensor:
        values = self._from_latent(attended.view(len(attended), self._num_heads, -1))
        return self._out_proj(values.flatten(1), residual)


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
        # [sequences][tokens]: each token's offset in the pool's first layer.
        self.offsets = item_offsets(
            inputs.page_tables,
            group.num_layers * group.block_items,
            group.page_size,
            group.head_dim,
        )
        self._row_offsets = self.offsets[self.row_sequences, self.lengths - 1]
        self._index_key_offsets = self.offsets + latent.key_width
        self.rows: LatentRows  # Set by `store`, for the layer that is being computed.

    def store(self, layer: int, qkv: Tensor) -> None:
        self.rows = self._unpack(qkv)
        write_items(self._layer_memory(layer), self._row_offsets, self.rows.cached)

    def attend(self, layer: int, qkv: Tensor, window: int) -> Tensor:
        memory = self._layer_memory(layer)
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
        cached = torch.cat([with_rope(key, *main), with_rope(index_key, *index)], -1)[:, 0]
        return LatentRows(
            cached, with_rope(queries, *main), with_rope(index_queries, *index), weights
        )


def item_offsets(tables: Tensor, page_items: int, per_page: int, width: int) -> Tensor:
    """Return the pool offset of every vector in the page `tables`, as [sequences][vectors].

    A page is `page_items` long, and starts with `per_page` vectors of `width` items each.
    """
    within = torch.arange(per_page, device=tables.device) * width
    return (tables.long()[:, :, None] * page_items + within).flatten(1)


def write_items(memory: Tensor, offsets: Tensor, vectors: Tensor) -> None:
    """Write each vector at its offset. A vector that overflows the dtype is stored as all NaN."""
    at = offsets[:, None] + torch.arange(vectors.shape[1], device=offsets.device)
    stored = vectors.to(memory.dtype)
    memory[at] = stored.where(stored.isfinite().all(1, keepdim=True), torch.nan)


def _deinterleave(x: Tensor) -> Tensor:
    """Reorder for our RoPE, which pairs the two halves. The checkpoint pairs adjacent items."""
    return torch.cat([x[..., 0::2], x[..., 1::2]], -1)


def _softmax_scale(config: ModelConfig, latent: LatentConfig) -> float:
    """The factor on the queries: 1 / sqrt(head size), with YaRN's correction for long contexts."""
    rope, magnitude = config.rope, 1.0
    if rope["rope_type"] != "default":
        magnitude += rope.get("mscale_all_dim", 0) * math.log(max(rope["factor"], 1)) / 10
    return magnitude**2 / math.sqrt(latent.qk_nope_head_dim + latent.qk_rope_head_dim)
