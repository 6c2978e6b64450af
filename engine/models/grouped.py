"""The grouped-query attention of every family but DeepSeek."""

from collections.abc import Callable

from torch import Tensor

from kvrelay.common.families import GEMMA
from kvrelay.engine.models.parts import Parts, columns_of


class GroupedProjections:
    def __init__(self, parts: Parts) -> None:
        config, share, dim = parts.config, parts.share, parts.config.head_dim
        q = config.num_heads * dim, columns_of(share.heads, dim)
        kv = config.num_kv_heads * dim, columns_of(share.kv_heads, dim)
        self._head_dim = dim
        self._queries, self._query_scale = slice(len(q[1])), config.scales.query
        self._qkv = parts.fan_out(config.hidden_size, {"q_proj": q, "k_proj": kv, "v_proj": kv})
        self._head_norms: list[tuple[slice, Callable[[Tensor], Tensor]]] = []
        if config.family in ("qwen3", GEMMA):
            keys = slice(len(q[1]), len(q[1]) + len(kv[1]))
            self._head_norms = [
                (slice(keys.start), parts.norm("q_norm", dim)),
                (keys, parts.norm("k_norm", dim)),
            ]
        self._out = parts.fan_in("o_proj", *q)

    def before(self, x: Tensor) -> Tensor:
        qkv = self._qkv(x)
        for columns, norm in self._head_norms:
            heads = qkv[:, columns].contiguous().view(-1, self._head_dim)
            qkv[:, columns] = norm(heads).view(len(qkv), -1)
        if self._query_scale != 1:
            qkv[:, self._queries] *= self._query_scale
        return qkv

    def after(self, attended: Tensor, residual: Tensor | None) -> Tensor:
        return self._out(attended, residual)
