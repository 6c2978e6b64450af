"""The projections of DeepSeek's latent attention, which `latent.py` describes.

The heads' key and value projections are folded into the query and the output, so the latent vectors
are never expanded.
"""

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from kvrelay.common.model.config import LatentConfig, ModelConfig
from kvrelay.engine.layers.attention.mixer import OutputProjection
from kvrelay.engine.weights.loader import Projection, WeightLoader, head_columns

_INNER_NORM_EPS = 1e-6  # The norms inside attention ignore the model's `rms_norm_eps`.


class LatentProjections:
    """The `AttentionProjections` of this rank's heads. Every rank holds the whole indexer."""

    def __init__(self, loader: WeightLoader, latent: LatentConfig) -> None:
        config, heads, hidden = loader.config, loader.shard.heads, loader.config.hidden_size
        self._latent, self._num_heads = latent, len(heads)
        self._scale = _softmax_scale(config, latent)

        def size_and_own(head_width: int) -> tuple[int, range]:
            """The width of all heads together, and this rank's part of that."""
            return config.num_heads * head_width, head_columns(heads, head_width)

        queries = size_and_own(latent.qk_nope_head_dim + latent.qk_rope_head_dim)
        first = Projection("q_proj", *queries)
        if rank := latent.q_lora_rank:  # The queries are compressed, normalized and expanded.
            first = Projection("q_a_proj", rank)
            self._query_norm = loader.rms_norm("q_a_layernorm", rank, _INNER_NORM_EPS)
            self._query_proj = loader.column_parallel(rank, Projection("q_b_proj", *queries))
        keys = Projection("kv_a_proj_with_mqa", latent.key_width)
        self._down_proj = loader.column_parallel(hidden, first, keys)
        self._latent_norm = loader.rms_norm("kv_a_layernorm", latent.kv_lora_rank, _INNER_NORM_EPS)
        self._indexer = _Indexer(loader.at("indexer"), latent) if latent.has_indexer else None
        # `kv_b_proj` would expand a latent vector into each head's key and value. Its key half,
        # transposed, takes queries into the latent space, and its value half takes results back.
        nope_dim = latent.qk_nope_head_dim
        size, rows = size_and_own(nope_dim + latent.v_head_dim)
        expansion = loader.read("kv_b_proj.weight", size, latent.kv_lora_rank, rows=rows)
        expansion = expansion.view(len(heads), -1, latent.kv_lora_rank)
        self._into_latent = loader.kernels.head_linear(expansion[:, :nope_dim].mT)
        self._from_latent = loader.kernels.head_linear(expansion[:, nope_dim:])
        self._out_proj = loader.row_parallel("o_proj", *size_and_own(latent.v_head_dim))

    def __call__(self, x: Tensor) -> tuple[Tensor, OutputProjection]:
        """`qkv` has the fields of `LatentRows` side by side, in float32 and before RoPE."""
        latent, rope_dim = self._latent, self._latent.qk_rope_head_dim
        queries, kv, key_rope = self._down_proj(x).tensor_split([-latent.key_width, -rope_dim], 1)
        key_fields = [self._latent_norm(kv.contiguous()), _deinterleave(key_rope)]
        index_fields: list[Tensor] = []
        if latent.q_lora_rank:
            compressed = self._query_norm(queries.contiguous())
            queries = self._query_proj(compressed)
            if self._indexer:
                index_key, *index_fields = self._indexer(x, compressed)
                key_fields.append(index_key)
        heads = queries.view(len(x), self._num_heads, -1)
        parts = [self._into_latent(heads[..., :-rope_dim]), _deinterleave(heads[..., -rope_dim:])]
        fields = [*key_fields, torch.cat(parts, -1).flatten(1).float() * self._scale, *index_fields]
        return torch.cat([field.float() for field in fields], 1), self._project_output

    def _project_output(self, attended: Tensor, residual: Tensor | None) -> Tensor:
        values = self._from_latent(attended.view(len(attended), self._num_heads, -1))
        return self._out_proj(values.flatten(1), residual)


class _Indexer:
    """The indexer's projections.

    The three matrices stay separate: FP8 checkpoints quantize only two of them, and fusing a
    quantized matrix with an unquantized one would dequantize it.
    """

    def __init__(self, loader: WeightLoader, latent: LatentConfig) -> None:
        hidden, heads, dim = loader.config.hidden_size, latent.index_n_heads, latent.index_head_dim
        self._queries = loader.column_parallel(latent.q_lora_rank, Projection("wq_b", heads * dim))
        self._key = loader.column_parallel(hidden, Projection("wk", dim))
        self._head_weights = loader.column_parallel(hidden, Projection("weights_proj", heads))
        weight, bias = [
            loader.read(f"k_norm.{name}", dim, as_float32=True).clone()
            for name in ("weight", "bias")
        ]
        self._key_norm = partial(
            F.layer_norm, normalized_shape=bias.shape, weight=weight, bias=bias, eps=_INNER_NORM_EPS
        )

    def __call__(self, x: Tensor, compressed_queries: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the key, the queries and the heads' weights.

        The weights are left unscaled: a constant factor would not change which tokens score best.
        """
        key = self._key_norm(self._key(x).float())
        return key, self._queries(compressed_queries), self._head_weights(x)


def _deinterleave(x: Tensor) -> Tensor:
    """Reorder for our RoPE, which pairs the two halves. The checkpoint pairs adjacent items."""
    return torch.cat([x[..., 0::2], x[..., 1::2]], -1)


def _softmax_scale(config: ModelConfig, latent: LatentConfig) -> float:
    """The factor on the queries: 1 / sqrt(head size), with YaRN's correction for long contexts."""
    rope, magnitude = config.rope, 1.0
    if rope["rope_type"] != "default":
        magnitude += rope.get("mscale_all_dim", 0) * math.log(max(rope["factor"], 1)) / 10
    return magnitude**2 / math.sqrt(latent.qk_nope_head_dim + latent.qk_rope_head_dim)
