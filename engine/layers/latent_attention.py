"""DeepSeek-V3.2's attention: all heads read one latent vector for each token that an indexer picks.

The heads' key and value projections are folded into the query and the output, so the latent is
never expanded.
"""

import math
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kvrelay.common.model.config import LatentConfig, ModelConfig
from kvrelay.engine.kernels.base import AttentionInputs, SparseKernels
from kvrelay.engine.layers.rope import rotate
from kvrelay.engine.weights.loader import WeightLoader, head_columns

_INNER_NORM_EPS = 1e-6  # Whatever `rms_norm_eps` says.
_SCORES_AT_ONCE = 1 << 24


class LatentProjections:
    def __init__(self, parts: WeightLoader, latent: LatentConfig) -> None:
        config, heads, hidden = parts.config, parts.shard.heads, parts.config.hidden_size
        self._latent, self._num_heads = latent, len(heads)
        self._scale = _softmax_scale(config, latent)

        def of_heads(width: int) -> tuple[int, range]:
            return config.num_heads * width, head_columns(heads, width)

        down = {"q_a_proj": latent.q_lora_rank, "kv_a_proj_with_mqa": latent.key_width}
        self._down = parts.fan_out(hidden, {name: (size, None) for name, size in down.items()})
        self._query_norm = parts.norm("q_a_layernorm", latent.q_lora_rank, _INNER_NORM_EPS)
        self._latent_norm = parts.norm("kv_a_layernorm", latent.kv_lora_rank, _INNER_NORM_EPS)
        self._up = parts.fan_out(
            latent.q_lora_rank,
            {
                "q_b_proj": of_heads(latent.qk_nope_head_dim + latent.qk_rope_head_dim),
                "indexer.wq_b": (latent.index_n_heads * latent.index_head_dim, None),
            },
        )
        index = {"wk": latent.index_head_dim, "weights_proj": latent.index_n_heads}
        self._index = parts.at("indexer").fan_out(hidden, {k: (n, None) for k, n in index.items()})
        weight, bias = [
            parts.read(f"indexer.k_norm.{name}", latent.index_head_dim, exact=True).clone()
            for name in ("weight", "bias")
        ]
        self._index_norm = partial(
            F.layer_norm, normalized_shape=bias.shape, weight=weight, bias=bias, eps=_INNER_NORM_EPS
        )
        size, rows = of_heads(latent.qk_nope_head_dim + latent.v_head_dim)
        expansion = parts.read("kv_b_proj.weight", size, latent.kv_lora_rank, rows=rows)
        expansion = expansion.view(len(heads), -1, latent.kv_lora_rank)
        self._into_latent = parts.kernels.head_linear(expansion[:, : latent.qk_nope_head_dim].mT)
        self._from_latent = parts.kernels.head_linear(expansion[:, latent.qk_nope_head_dim :])
        self._out = parts.fan_in("o_proj", *of_heads(latent.v_head_dim))

    def before(self, x: Tensor) -> Tensor:
        """The fields of `LatentRows`, side by side and before RoPE."""
        latent, rope = self._latent, self._latent.qk_rope_head_dim
        low, kv, key_rope = self._down(x).split_with_sizes(
            [latent.q_lora_rank, latent.kv_lora_rank, rope], 1
        )
        up = self._up(self._query_norm(low.contiguous()))
        cut = self._num_heads * (latent.qk_nope_head_dim + rope)
        heads, index_queries = up[:, :cut].view(len(x), self._num_heads, -1), up[:, cut:]
        queries = [self._into_latent(heads[..., :-rope]), _pairs_apart(heads[..., -rope:])]
        index_key, weights = self._index(x).float().tensor_split([latent.index_head_dim], 1)
        fields = [
            self._latent_norm(kv.contiguous()),
            _pairs_apart(key_rope),
            self._index_norm(index_key),
            torch.cat(queries, -1).flatten(1).float() * self._scale,
            index_queries,
            weights,  # Their constant factors would not change which tokens are best.
        ]
        return torch.cat([field.float() for field in fields], 1)

    def after(self, attended: Tensor, residual: Tensor | None) -> Tensor:
        values = self._from_latent(attended.view(len(attended), self._num_heads, -1))
        return self._out(values.flatten(1), residual)


class LatentRows(NamedTuple):
    """What a step's rows bring to one layer's attention, after RoPE."""

    cached: Tensor  # [rows][latent, rope, index key]
    queries: Tensor  # [rows][heads][latent, rope]
    index_queries: Tensor  # [rows][index heads][index key]
    index_weights: Tensor  # [rows][index heads]


class LatentAttention:
    """On pages that are all on the device."""

    def __init__(
        self, latent: LatentConfig, kernels: SparseKernels, inputs: AttentionInputs
    ) -> None:
        self._latent = latent
        self._kernels = kernels
        self._inputs = inputs
        self._memory = inputs.pool.view(-1)
        group, device, starts = inputs.group, inputs.pool.device, inputs.query_starts.long()
        rows = torch.arange(len(inputs.cos), device=device)
        self.owners = torch.searchsorted(starts[1:], rows, right=True)
        self.lengths = inputs.lengths[self.owners] - (starts[self.owners + 1] - rows) + 1
        # [sequences][tokens]: each token's offset in the pool's first layer.
        self.offsets = item_offsets(
            inputs.page_tables,
            group.num_layers * group.block_items,
            group.page_size,
            group.head_dim,
        )
        self._own = self.offsets[self.owners, self.lengths - 1]
        self._index_keys = self.offsets + latent.key_width
        self.rows: LatentRows  # Of the layer that was stored last.

    def store(self, layer: int, qkv: Tensor) -> None:
        self.rows = self._unpack(qkv)
        write_items(self._layer(layer), self._own, self.rows.cached)

    def attend(self, layer: int, qkv: Tensor, window: int) -> Tensor:
        memory, step = self._layer(layer), max(_SCORES_AT_ONCE // self.offsets.shape[1], 1)
        attended = []
        for first in range(0, len(qkv), step):
            rows = slice(first, first + step)
            chosen = self.select(memory, self._index_keys, rows)
            keys = self.offsets[self.owners[rows, None], chosen].masked_fill(chosen < 0, -1)
            attended.append(self.attend_to(memory, keys, rows))
        return torch.cat(attended)

    def select(self, memory: Tensor, index_keys: Tensor, rows: slice = slice(None)) -> Tensor:
        """The positions that those rows attend to, given the offsets of the indexer's keys."""
        queries, weights = self.rows.index_queries[rows], self.rows.index_weights[rows]
        lengths = self.lengths[rows]
        scores = self._kernels.score_tokens(
            queries, weights, memory, index_keys, self.owners[rows], lengths
        )
        scores.nan_to_num_(nan=torch.inf)  # A token whose KV overflowed must not be passed over.
        return self._kernels.top(scores, lengths, min(self._latent.index_topk, scores.shape[1]))

    def attend_to(self, memory: Tensor, keys: Tensor, rows: slice = slice(None)) -> Tensor:
        queries, width = self.rows.queries[rows], self._latent.kv_lora_rank
        return self._kernels.attend_tokens(queries, memory, keys, width).flatten(1)

    def _layer(self, layer: int) -> Tensor:
        return self._memory[layer * self._inputs.group.block_items :]

    def _unpack(self, qkv: Tensor) -> LatentRows:
        latent, inputs = self._latent, self._inputs
        index_width = latent.index_n_heads * latent.index_head_dim
        widths = [latent.key_width, latent.index_head_dim, inputs.num_heads * latent.key_width]
        key, index_key, queries, index_queries, weights = qkv.split_with_sizes(
            [*widths, index_width, latent.index_n_heads], 1
        )

        def turned(flat: Tensor, width: int, first: int) -> Tensor:
            heads, part = flat.reshape(len(flat), -1, width), first + latent.qk_rope_head_dim
            middle = rotate(heads[..., first:part], inputs.cos, inputs.sin)
            return torch.cat([heads[..., :first], middle, heads[..., part:]], -1)

        main, index = (latent.key_width, latent.kv_lora_rank), (latent.index_head_dim, 0)
        cached = torch.cat([turned(key, *main), turned(index_key, *index)], -1)[:, 0]
        return LatentRows(cached, turned(queries, *main), turned(index_queries, *index), weights)


def item_offsets(tables: Tensor, page_items: int, per_page: int, width: int) -> Tensor:
    """[sequences][pages * per_page]: where vectors of this width lie, in pages filled in order."""
    within = torch.arange(per_page, device=tables.device) * width
    return (tables.long()[:, :, None] * page_items + within).flatten(1)


def write_items(memory: Tensor, offsets: Tensor, vectors: Tensor) -> None:
    """A vector that does not fit the memory's dtype is stored as NaN throughout."""
    at = offsets[:, None] + torch.arange(vectors.shape[1], device=offsets.device)
    stored = vectors.to(memory.dtype)
    memory[at] = stored.where(stored.isfinite().all(1, keepdim=True), torch.nan)


def _pairs_apart(x: Tensor) -> Tensor:
    """The checkpoint turns neighbouring items together, and our RoPE the two halves."""
    return torch.cat([x[..., 0::2], x[..., 1::2]], -1)


def _softmax_scale(config: ModelConfig, latent: LatentConfig) -> float:
    rope, magnitude = config.rope, 1.0
    if rope["rope_type"] != "default":
        magnitude += rope.get("mscale_all_dim", 0) * math.log(max(rope["factor"], 1)) / 10
    return magnitude**2 / math.sqrt(latent.qk_nope_head_dim + latent.qk_rope_head_dim)
