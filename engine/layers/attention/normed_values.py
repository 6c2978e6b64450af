"""The projections of Gemma 4's attention, which normalizes values as well as queries and keys."""

import math

import torch
from torch import Tensor

from kvrelay.engine.layers.attention.mixer import OutputProjection
from kvrelay.engine.weights.loader import Projection, WeightLoader, head_columns


class NormedValueProjections:
    """The `AttentionProjections` of this rank's heads.

    A layer may lack `v_proj`, and then normalizes its projected keys to get values. A layer that
    shares an earlier layer's KV lacks `k_proj` too.
    """

    def __init__(self, loader: WeightLoader, layer: int) -> None:
        config, shard, kind = loader.config, loader.shard, loader.config.layer_kinds[layer]
        (num_kv_heads, dim), kv_heads = config.head_shape(kind), shard.kv_heads_of(kind)
        q_size, own_q = config.num_heads * dim, head_columns(shard.heads, dim)
        kv_size, own_kv = num_kv_heads * dim, head_columns(kv_heads, dim)
        self._kernels, self._eps = loader.kernels, config.norm_eps
        projections = [Projection("q_proj", q_size, own_q)]
        # The factor cancels the kernels' 1 / sqrt(head_dim), which this attention does not have.
        norms = [(loader.norm_weight("q_norm", dim) * math.sqrt(dim)).expand(len(shard.heads), dim)]
        if config.kv_source(layer) == layer:
            names = (
                ["k_proj"] if kind == "full" and config.keys_are_values else ["k_proj", "v_proj"]
            )
            projections += [Projection(name, kv_size, own_kv) for name in names]
            key_norm = loader.norm_weight("k_norm", dim).expand(len(kv_heads), dim)
            norms += [key_norm, torch.ones_like(key_norm)]
        self._in_proj = loader.column_parallel(config.hidden_size, *projections)
        self._norm_weights = torch.cat(norms)
        # The attention kernels need Q, K and V columns. A layer without `v_proj` copies its K into
        # V. A layer that shares an earlier layer's KV fills K and V with query columns, which are
        # never stored.
        self._qkv_columns: Tensor | None = None
        if num_missing := 3 - len(projections):
            width = len(own_q) + (len(projections) - 1) * len(own_kv)
            columns = torch.arange(width, device=self._norm_weights.device)
            self._qkv_columns = torch.cat([columns, *[columns[-len(own_kv) :]] * num_missing])
        self._out_proj = loader.row_parallel("o_proj", q_size, own_q)

    def __call__(self, x: Tensor) -> tuple[Tensor, OutputProjection]:
        qkv = self._in_proj(x)
        if self._qkv_columns is not None:
            qkv = self._kernels.take_columns(qkv, self._qkv_columns)
        self._kernels.norm_heads(qkv, self._norm_weights, self._eps)
        return qkv, self._out_proj
