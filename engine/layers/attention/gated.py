"""The projections of Qwen3.5's attention, whose output is gated and whose RoPE is partial."""

from functools import partial

import torch
from torch import Tensor

from kvrelay.engine.layers.attention.mixer import OutputProjection
from kvrelay.engine.layers.rope import partial_rope_order
from kvrelay.engine.weights.loader import Projection, WeightLoader, head_columns


class GatedProjections:
    """The `AttentionProjections` of this rank's heads, with an RMSNorm on each query and key.

    `q_proj` gives each head a query and then a gate. The head's output is multiplied by the gate's
    sigmoid.
    """

    def __init__(self, loader: WeightLoader) -> None:
        config, shard, dim = loader.config, loader.shard, loader.config.head_dim
        num_heads, num_kv_heads = len(shard.heads), len(shard.kv_heads)
        kv_size, own_kv = config.num_kv_heads * dim, head_columns(shard.kv_heads, dim)
        self._kernels, self._eps = loader.kernels, config.norm_eps
        self._in_proj = loader.column_parallel(
            config.hidden_size,
            Projection("q_proj", config.num_heads * 2 * dim, head_columns(shard.heads, 2 * dim)),
            Projection("k_proj", kv_size, own_kv),
            Projection("v_proj", kv_size, own_kv),
        )
        query_norm, key_norm = (loader.norm_weight(name, dim) for name in ("q_norm", "k_norm"))
        norms = torch.cat([query_norm.expand(num_heads, dim), key_norm.expand(num_kv_heads, dim)])
        order = partial_rope_order(config.rope, dim).to(norms.device)
        self._norm_weights = norms[:, order].contiguous()
        # The columns of `_in_proj`'s output, as [head][dim]. Queries and keys get RoPE's order.
        columns = torch.arange(2 * (num_heads + num_kv_heads) * dim, device=norms.device)
        gated, keys, values = columns.view(-1, dim).split_with_sizes(
            [2 * num_heads, num_kv_heads, num_kv_heads]
        )
        self._qkv_columns = torch.cat([gated[::2, order], keys[:, order], values]).flatten()
        self._gate_columns = gated[1::2].flatten()
        own_inputs = head_columns(shard.heads, dim)
        self._out_proj = loader.row_parallel("o_proj", config.num_heads * dim, own_inputs)

    def __call__(self, x: Tensor) -> tuple[Tensor, OutputProjection]:
        projected = self._in_proj(x)
        qkv = self._kernels.take_columns(projected, self._qkv_columns)
        self._kernels.norm_heads(qkv, self._norm_weights, self._eps)
        return qkv, partial(self._project_output, projected)

    def _project_output(
        self, projected: Tensor, attended: Tensor, residual: Tensor | None
    ) -> Tensor:
        gates = self._kernels.take_columns(projected, self._gate_columns)
        return self._out_proj(self._kernels.sigmoid_mul(attended, gates), residual)
