"""The projections of grouped-query attention."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from kvrelay.engine.layers.attention.mixer import OutputProjection
from kvrelay.engine.weights.loader import Projection, WeightLoader, head_columns


class GroupedQueryProjections:
    """The `AttentionProjections` of this rank's heads, with Q, K and V fused into one matrix."""

    def __init__(self, loader: WeightLoader, *, qk_norm: bool = False) -> None:
        """With `qk_norm`, each query and key head passes through an RMSNorm before RoPE."""
        config, shard, dim = loader.config, loader.shard, loader.config.head_dim
        q_size, own_q = config.num_heads * dim, head_columns(shard.heads, dim)
        kv_size, own_kv = config.num_kv_heads * dim, head_columns(shard.kv_heads, dim)
        self._query_columns, self._query_scale = slice(len(own_q)), config.scales.query
        self._qkv_proj = loader.column_parallel(
            config.hidden_size,
            Projection("q_proj", q_size, own_q),
            Projection("k_proj", kv_size, own_kv),
            Projection("v_proj", kv_size, own_kv),
        )
        self._norm_heads: Callable[[Tensor], None] | None = None
        if qk_norm:
            query_weights = loader.norm_weight("q_norm", dim).expand(len(shard.heads), dim)
            key_weights = loader.norm_weight("k_norm", dim).expand(len(shard.kv_heads), dim)
            weight, eps = torch.cat([query_weights, key_weights]), config.norm_eps
            self._norm_heads = partial(loader.kernels.norm_heads, weight=weight, eps=eps)
        self._out_proj = loader.row_parallel("o_proj", q_size, own_q)

    def __call__(self, x: Tensor) -> tuple[Tensor, OutputProjection]:
        qkv = self._qkv_proj(x)
        if self._norm_heads:
            self._norm_heads(qkv)
        if self._query_scale != 1:
            qkv[:, self._query_columns] *= self._query_scale
        return qkv, self._out_proj
