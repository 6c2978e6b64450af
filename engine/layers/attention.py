"""The grouped-query attention of every family but DeepSeek."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from kvrelay.common.model.registry import GEMMA
from kvrelay.engine.weights.loader import WeightLoader, head_columns


class GroupedQueryProjections:
    def __init__(self, parts: WeightLoader) -> None:
        config, shard, dim = parts.config, parts.shard, parts.config.head_dim
        q = config.num_heads * dim, head_columns(shard.heads, dim)
        kv = config.num_kv_heads * dim, head_columns(shard.kv_heads, dim)
        self._queries, self._query_scale = slice(len(q[1])), config.scales.query
        self._qkv = parts.fan_out(config.hidden_size, {"q_proj": q, "k_proj": kv, "v_proj": kv})
        self._norm_heads: Callable[[Tensor], None] | None = None
        if config.family in ("qwen3", GEMMA):
            query_weights = parts.norm_weight("q_norm", dim).expand(len(shard.heads), dim)
            key_weights = parts.norm_weight("k_norm", dim).expand(len(shard.kv_heads), dim)
            weight = torch.cat([query_weights, key_weights])
            self._norm_heads = partial(parts.kernels.norm_heads, weight=weight, eps=config.norm_eps)
        self._out = parts.fan_in("o_proj", *q)

    def before(self, x: Tensor) -> Tensor:
        qkv = self._qkv(x)
        if self._norm_heads:
            self._norm_heads(qkv)
        if self._query_scale != 1:
            qkv[:, self._queries] *= self._query_scale
        return qkv

    def after(self, attended: Tensor, residual: Tensor | None) -> Tensor:
        return self._out(attended, residual)
