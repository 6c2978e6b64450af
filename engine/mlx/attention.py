"""The attention of one run of the model: MLX's fused kernel, once for each request and layer.

A *span* is one request's tokens in a step. A *copy* is a request's KV in MLX: see `kv_copies.py`.
"""

from typing import NamedTuple

import mlx.core as mx

from kvrelay.engine.memory.pool import HostPool
from kvrelay.engine.mlx.kv_copies import GroupCopy, NewKV
from kvrelay.engine.step import Step


class LayerCache(NamedTuple):
    """Where a layer keeps its KV, and how far back it attends."""

    pool: HostPool
    index_in_pool: int
    window: int  # In tokens, or 0 for no window.


class StepAttention:
    """The `Attend` function of `MlxModel.forward` for some spans. It collects their new KV."""

    def __init__(
        self, layers: list[LayerCache], copies: list[dict[str, GroupCopy]], spans: Step
    ) -> None:
        self._layers, self._copies, self._spans = layers, copies, spans
        self._new: dict[HostPool, list[mx.array]] = {layer.pool: [] for layer in layers}

    def __call__(self, layer: int, queries: mx.array, keys: mx.array, values: mx.array) -> mx.array:
        pool, index, window = self._layers[layer]
        # `_mark_overflow` costs a dozen kernels. Dtypes with a wider range than float16 need it
        # only if a span has several rows, where a later row's NaN could reach an earlier row.
        if keys.dtype == mx.float16 or keys.shape[0] > len(self._spans):
            keys, values = _mark_overflow(keys, values)
        self._new[pool] += keys, values
        by_head = [rows.transpose(1, 0, 2)[None] for rows in (queries, keys, values)]
        attended, row = [], 0
        for span, copies in zip(self._spans, self._copies, strict=True):
            own_queries, *new = (rows[:, :, row : row + span.num_rows] for rows in by_head)
            all_keys, all_values = copies[pool.group.name].append(index, span, new)
            attended.append(
                mx.fast.scaled_dot_product_attention(
                    own_queries,
                    all_keys,
                    all_values,
                    scale=pool.group.head_dim**-0.5,
                    mask="causal",
                    window_size=window if 0 < window < all_keys.shape[2] else -1,
                )
            )
            row += span.num_rows
        return mx.concatenate(attended, axis=2)[0].transpose(1, 0, 2)

    def new_kv(self) -> list[NewKV]:
        """The spans' KV in each cache group. Call it after the last layer."""
        return [NewKV(pool, self._spans, by_layer) for pool, by_layer in self._new.items()]

    def copy_arrays(self) -> list[list[list[mx.array]]]:
        """The arrays of the spans' copies, for `mx.async_eval`."""
        return [copy.arrays for copies in self._copies for copy in copies.values()]


def _mark_overflow(keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
    """Where a head's K or V has overflowed, make K NaN and V zeros, as `Attention.store` does.

    Only the tokens that attend to the overflowed token become NaN. Earlier tokens stay correct.
    """
    is_finite = (mx.isfinite(keys) & mx.isfinite(values)).all(axis=-1, keepdims=True)
    return mx.where(is_finite, keys, float("nan")), mx.where(is_finite, values, 0)
