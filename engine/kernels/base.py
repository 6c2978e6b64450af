"""What a model needs from a set of kernels. `reference.py` defines the right results."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from kvrelay.cache.layout import KVCacheSpec
from kvrelay.common.model.config import MambaConfig


@dataclass(frozen=True)
class AttentionInputs:
    """One step's sequences. A row is a token that the step computes; a sequence's are adjacent."""

    pool: Tensor  # [page][kv head][layer][K, V][page_size * head_dim]
    group: KVCacheSpec
    num_heads: int
    query_starts: Tensor  # int32 [sequences + 1]: each sequence's first row.
    lengths: Tensor  # int32 [sequences]: its tokens, this step's included.
    page_tables: Tensor  # int32 [sequences][max pages]
    cos: Tensor  # float32 [rows][head_dim / 2]
    sin: Tensor
    max_query_rows: int
    num_single_rows: int = 0  # Leading sequences known to have one row each, as in decode.


class Attention(Protocol):
    """Attention for one step. `qkv` is [rows][(heads + 2 * kv heads) * head_dim], before RoPE."""

    def store(self, layer: int, qkv: Tensor) -> None:
        """Writes the rows' K and V into their pages.

        If a head's K or V does not fit the pool's dtype, K is stored as NaN and V as zeros. So
        exactly the rows that see that token become NaN, now and when the page is used again.
        """

    def attend(self, layer: int, qkv: Tensor, window: int) -> Tensor:
        """[rows][heads * head_dim], after `store`. A row sees `window` tokens, or all if 0."""


@dataclass(frozen=True)
class RecurrenceInputs:
    """One step's sequences, for the recurrent layers. Two may share a source, but no target."""

    pool: Tensor  # float32 [page][layer][state items]
    query_starts: Tensor  # int32 [sequences + 1]: each sequence's first row.
    sources: Tensor  # int32 [sequences]: the page of its state, or `NO_PAGE` for zeros.
    targets: Tensor  # int32 [sequences]: where the new state goes. It may be the source.
    row_counts: tuple[int, ...]  # By sequence.


@dataclass(frozen=True)
class MambaWeights:
    """All float32."""

    shape: MambaConfig
    taps: Tensor  # [taps][channels], the oldest first.
    tap_bias: Tensor  # [channels]
    step_bias: Tensor  # [heads]
    rates: Tensor  # [heads]: A, which is negative.
    skips: Tensor  # [heads]: D.


class Recurrence(Protocol):
    """Mamba-2's convolution and scan, for one step."""

    def __call__(self, layer: int, weights: MambaWeights, projected: Tensor) -> Tensor:
        """Stores the new states, and returns the gated output as float32 [rows][width].

        `projected` is [rows][gates: width, inputs: channels, time steps: heads].
        """


class Linear(Protocol):
    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """The product plus `residual`, whose memory the result may take over."""

    def rows(self, indices: Tensor) -> Tensor:
        """Rows of the weight: a tied embedding then needs no second copy."""


@dataclass(frozen=True)
class HotSlots:
    """One step's hot buffers. A *line* is one KV head of a request; a *unit* is a page or a token.

    Integers are int64. Offsets count `stride` of a pool's items, in its first layer.
    """

    host: Tensor  # Both pools, flat.
    device: Tensor
    layer_items: int  # From one layer to the next.
    unit_items: int
    stride: int
    sources: Tensor  # [lines][units]: where each unit is in the host pool.
    slots: Tensor  # [lines][slots]: where each slot is in the device pool.
    num_slots: Tensor  # [lines]
    unfinished: Tensor  # [lines]: a unit that is fetched but not kept nor counted, or -1.
    table_rows: Tensor  # [lines]: each one's row in the next two, which outlive the step.
    resident: Tensor  # [layers][rows][slots]: the unit in each slot, or -1.
    used: Tensor  # [layers][rows][slots]: `clock` at its last selection, or 0.
    clock: int
    counts: Tensor  # [2]: hits and misses so far.


class SparseKernels(Protocol):
    """Scoring, selection, swap-in and attention to chosen tokens. Queries are float32."""

    def score_pages(self, bounds: AttentionInputs, layer: int, qkv: Tensor, out: Tensor) -> None:
        """Quest. Each sequence is one row and one KV head, and its "tokens" are pages' bounds.

        K holds their minima and V their maxima, both as [dim][page]. A page's score is the sum over
        the query heads of its softmaxed bound. Sets `out[row, 1:length]`.
        """

    def score_tokens(
        self,
        queries: Tensor,
        weights: Tensor,
        memory: Tensor,
        keys: Tensor,
        owners: Tensor,
        lengths: Tensor,
    ) -> Tensor:
        """[rows][tokens]: over the heads, the sum of weight * relu(query . key), up to `lengths`.

        `queries` is [rows][heads][dim]. A row's keys are at the offsets `keys[owners[row]]`.
        """

    def top(self, scores: Tensor, lengths: Tensor, count: int) -> Tensor:
        """[rows][count]: the best of a row's first `length`, in order of place, then -1s.

        A tie goes to the earlier place.
        """

    def swap_in(self, hot: HotSlots, layer: int, wanted: Tensor) -> Tensor:
        """Each wanted unit's offset in the device pool, or -1 for -1.

        A miss takes the slot that was least recently used, the first of several.
        """

    def attend_tokens(self, queries: Tensor, memory: Tensor, keys: Tensor, width: int) -> Tensor:
        """[rows][heads][width]: attention to the keys at the offsets `keys[row]`, but for -1s.

        `queries` is [rows][heads][dim], already scaled. A value is a key's first `width` items.
        """


class Kernels(Protocol):
    @property
    def sparse(self) -> SparseKernels: ...

    @property
    def name(self) -> str: ...

    @property
    def activation_dtype(self) -> torch.dtype: ...

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        """Takes over `weight`, which is [outputs][inputs]."""

    def head_linear(self, weight: Tensor) -> Callable[[Tensor], Tensor]:
        """`weight` is [heads][outputs][inputs], for an input of [rows][heads][inputs]."""

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """`x` is [rows][width]; `weight` is float32."""

    def norm_heads(self, qkv: Tensor, weight: Tensor, eps: float) -> None:
        """RMSNorm of each row's leading heads, in place. `weight` is float32 [heads][head_dim]."""

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        """`gate_up` is [rows][2 * width]: the gates, then the ups."""

    def gelu_mul(self, gate_up: Tensor) -> Tensor:
        """The same with GELU, in its approximation by tanh."""

    def attention(self, inputs: AttentionInputs) -> Attention: ...

    def recurrence(self, inputs: RecurrenceInputs) -> Recurrence: ...
