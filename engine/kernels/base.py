"""The `Kernels` protocol: what layers need from a device. `reference/` defines the right results.

A *row* is one token that a step computes. An *item* is one element of a tensor. A *pool* is the
paged KV cache of a group of layers, and a *page* is what vLLM calls a block.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from kvrelay.cache.layout import KVCacheSpec
from kvrelay.common.model.config import ExpertsConfig, RecurrentConfig


@dataclass(frozen=True)
class AttentionInputs:
    """Describes one step's sequences to the attention kernels. A sequence's rows are adjacent."""

    # [page][kv head][layer][K, V][page_size * head_dim]. For int8, see `reference/int8_kv.py`.
    pool: Tensor
    group: KVCacheSpec
    num_heads: int
    query_starts: Tensor  # int32 [sequences + 1]: each sequence's first row.
    lengths: Tensor  # int32 [sequences]: each sequence's tokens, including this step's.
    page_tables: Tensor  # int32 [sequences][max pages]
    cos: Tensor  # float32 [rows][head_dim / 2]
    sin: Tensor
    max_query_rows: int  # The most rows that any one sequence has.
    num_single_rows: int = 0  # How many leading sequences have one row each, as in decode.


class Attention(Protocol):
    """Attention for one step. `qkv` is [rows][(heads + 2 * kv heads) * head_dim], before RoPE."""

    def store(self, layer: int, qkv: Tensor) -> None:
        """Write the rows' K and V into their pages.

        If a head's K or V overflows the pool's dtype, K is stored as NaN and V as zeros. So exactly
        the rows that attend to that token become NaN, in this step and in any later one.
        """

    def attend(self, layer: int, qkv: Tensor, window: int, sinks: Tensor | None = None) -> Tensor:
        """Return [rows][heads * head_dim], from the queries in `qkv`. Call `store` first.

        A row sees its last `window` tokens, or all earlier tokens if `window` is 0. `sinks` is
        float32 [heads]: one more score in each head's softmax, whose value is zero.
        """


@dataclass(frozen=True)
class RecurrenceInputs:
    """Describes one step's sequences to the recurrent layers.

    A page of the pool holds one sequence's state. Sequences may share a source, but not a target.
    The one exception pads a CUDA graph: a step of single rows may end in copies of a sequence.
    """

    pool: Tensor  # float32 [page][layer][state items]
    query_starts: Tensor  # int32 [sequences + 1]: each sequence's first row.
    sources: Tensor  # int32 [sequences]: the page to read the state from, or `NO_PAGE` for zeros.
    targets: Tensor  # int32 [sequences]: the page for the new state, which may be the source.
    row_counts: tuple[int, ...]  # The number of rows of each sequence.


@dataclass(frozen=True)
class MambaWeights:
    """The float32 weights of one Mamba-2 layer's convolution and scan."""

    shape: RecurrentConfig
    taps: Tensor  # [taps][channels]: the convolution's kernel, with the oldest token first.
    tap_bias: Tensor  # [channels]
    step_bias: Tensor  # [heads]: the checkpoint's `dt_bias`.
    rates: Tensor  # [heads]: the paper's A, a negative rate of decay.
    skips: Tensor  # [heads]: the paper's D, which adds a head's input to its output.


@dataclass(frozen=True, eq=False)
class DeltaNetWeights:
    """The float32 weights of one Gated DeltaNet layer, between its projections."""

    shape: RecurrentConfig
    taps: Tensor  # [taps][channels]: the convolution's kernel, with the oldest token first.
    step_bias: Tensor  # [heads]: the checkpoint's `dt_bias`.
    rates: Tensor  # [heads]: a negative rate of decay.
    norm_weight: Tensor  # [head_dim]: of the RMSNorm on each head's output.
    norm_eps: float


class Recurrence(Protocol):
    """The recurrent layers' work on the states, for one step. Each call stores the new states."""

    def mamba(self, layer: int, weights: MambaWeights, projected: Tensor) -> Tensor:
        """Run Mamba-2's convolution and scan. Return the gated output as float32 [rows][width].

        `projected` is [rows][gates: width, inputs: channels, time steps: heads].
        """

    def delta_net(
        self, layer: int, weights: DeltaNetWeights, projected: Tensor, controls: Tensor
    ) -> Tensor:
        """Run a Gated DeltaNet layer's convolution and delta rule. Return [rows][width].

        `projected` is [rows][gates: width, queries and keys: groups * state_size each, values:
        width]. `controls` is [rows][write strengths: heads, time steps: heads]. The queries, keys
        and values pass through the convolution and SiLU, and queries and keys are then scaled to
        length 1. For each token and head:

            state *= exp(rate * softplus(time step + step_bias))
            state += outer(key, (value - key @ state) * sigmoid(write strength))
            out = rms_norm(query @ state / sqrt(state_size)) * silu(gate)
        """


class Linear(Protocol):
    """A matrix product with fixed weights and an optional bias."""

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """Return the product plus `residual`. The result may overwrite `residual`."""

    def rows(self, indices: Tensor) -> Tensor:
        """Look up rows of the weight, so that a tied embedding can share the head's matrix."""


@dataclass(frozen=True)
class ExpertRouting:
    """How one layer chooses among its routed experts, and which of those a rank holds."""

    config: ExpertsConfig
    own: range  # The experts that this rank holds. A choice of any other expert adds nothing.
    hidden_size: int
    width: int  # This rank's slice of each expert's intermediate size.
    # Float32 [experts], with sigmoid scoring: added to the scores to choose, but not to weigh.
    choice_bias: Tensor | None = None
    expert_scales: Tensor | None = None  # Float32 [experts]: multiplies the final routing weights.


class Experts(Protocol):
    """The routed experts of one layer. Each expert is read once for all the rows that chose it."""

    def __call__(self, x: Tensor, logits: Tensor, residual: Tensor | None) -> Tensor:
        """Return the weighted sum of each row's experts, plus `residual`, which it may overwrite.

        `logits` is the router's output, float32 [rows][experts]. A tie goes to the lower expert.
        """


@dataclass(frozen=True)
class HotSlots:
    """Describes HiSparse's hot buffers to the `swap_in` kernel, for one step.

    HiSparse keeps all KV in host memory. A request's *hot buffer* on the device caches the KV
    that it recently attended to.

    A *unit* is what gets selected and swapped in: a page for Quest, or a token for an indexer. A
    *slot* is a place for one unit in the device pool. A *line* is one KV head of one request, and
    has its own slots.

    Integer tensors are int64. An offset times `stride` is an index into a flat pool's first layer.
    """

    host: Tensor  # The host pool, flat.
    device: Tensor  # The device pool, flat.
    layer_items: int  # The items from one layer's start to the next one's, in a pool.
    unit_items: int
    stride: int
    sources: Tensor  # [lines][units]: each unit's offset in the host pool.
    slots: Tensor  # [lines][slots]: each slot's offset in the device pool.
    num_slots: Tensor  # [lines]
    # [lines]: the unit that is still being written, or -1. That unit is copied afresh at each
    # selection, and does not count as a miss.
    unfinished: Tensor
    table_rows: Tensor  # [lines]: each line's row in `resident` and `used`, which outlive the step.
    resident: Tensor  # [layers][rows][slots]: the unit in each slot, or -1.
    used: Tensor  # [layers][rows][slots]: the `clock` of the slot's last selection, or 0.
    clock: int  # Rises with every step.
    counts: Tensor  # [2]: the totals of hits and of misses, to which `swap_in` adds.


@dataclass(frozen=True)
class LatentPages:
    """Where the keys of one layer's latent attention are, for each row of a step."""

    flat_pool: Tensor  # The KV pool as one dimension, from the layer's first item on.
    group: KVCacheSpec
    tables: Tensor  # int32 [sequences][max pages]
    row_sequences: Tensor  # int64 [rows]: each row's sequence.
    lengths: Tensor  # int64 [rows]: how many of the sequence's tokens each row sees.


class SparseKernels(Protocol):
    """The kernels of HiSparse and of DeepSeek's sparse attention. All queries are float32."""

    def score_pages(self, summaries: AttentionInputs, layer: int, qkv: Tensor, out: Tensor) -> None:
        """Score a request's pages for Quest, and set `out[row, 1:length]`.

        `summaries` presents the pages' summaries as if they were tokens: each sequence is one row
        and one KV head, with the keys' minima as K and maxima as V, both as [dim][page]. A page's
        bound is the most that any of its keys could score. Its score is the softmax of the bounds,
        summed over the query heads.
        """

    def score_tokens(
        self,
        queries: Tensor,
        weights: Tensor,
        flat_pool: Tensor,
        key_offsets: Tensor,
        row_sequences: Tensor,
        lengths: Tensor,
    ) -> Tensor:
        """Return the indexer's scores as [rows][tokens]. Only a row's first `length` are valid.

        A token's score is the sum over the heads of weight * relu(query . key). `queries` is
        [rows][heads][dim]. `flat_pool` is the KV pool as one dimension, and `row_sequences` has
        each row's sequence. A row's keys start at `key_offsets[row_sequences[row]]` in `flat_pool`.
        """

    def top_k_indices(self, scores: Tensor, lengths: Tensor, count: int) -> Tensor:
        """Return [rows][count]: the indices of the best among each row's first `length` scores.

        The indices ascend, and -1 pads a row that has too few. A tie goes to the lower index.
        """

    def swap_in(self, hot: HotSlots, layer: int, wanted: Tensor) -> Tensor:
        """Copy to the device those `wanted` units, [lines][count], that are not in a slot.

        Return each unit's offset in the device pool, or -1 where `wanted` has -1. A miss takes the
        least recently used slot, and the lowest such slot in a tie.
        """

    def attend_tokens(
        self, queries: Tensor, flat_pool: Tensor, key_offsets: Tensor, width: int
    ) -> Tensor:
        """Attend to the keys at `key_offsets[row]`, skipping -1. Return [rows][heads][width].

        `queries` is [rows][heads][dim], already scaled. A value is a key's first `width` items.
        """

    def attend_pages(self, queries: Tensor, pages: LatentPages, width: int) -> Tensor:
        """Like `attend_tokens`, for all the tokens that each row sees."""


class Kernels(Protocol):
    """All the operations of one kind of device. A `DeviceBackend` chooses them at start-up."""

    @property
    def sparse(self) -> SparseKernels: ...

    @property
    def name(self) -> str: ...

    @property
    def activation_dtype(self) -> torch.dtype: ...

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        """`weight` is [outputs][inputs]. The result may keep it, so do not change it later."""

    def head_linear(self, weight: Tensor) -> Callable[[Tensor], Tensor]:
        """Give each head its own matrix. `weight` is [heads][outputs][inputs].

        The result takes [rows][heads][inputs].
        """

    def experts(
        self, routing: ExpertRouting, gate_ups: Sequence[Linear], downs: Sequence[Linear]
    ) -> Experts:
        """Fuse the matrices of the experts `routing.own`, which these kernels' `linear` made."""

    def share_weights(self) -> None:
        """Let other processes use the same memory for the `Linear`s that have been made so far."""

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """`x` is [rows][width]; `weight` is float32."""

    def norm_heads(self, qkv: Tensor, weight: Tensor, eps: float) -> None:
        """RMSNorm of each row's leading heads, in place. `weight` is float32 [heads][head_dim]."""

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        """Return silu(gate) * up. `gate_up` is [rows][2 * width], with the gates first."""

    def gelu_mul(self, gate_up: Tensor) -> Tensor:
        """Like `silu_mul`, with the tanh approximation of GELU in place of SiLU."""

    def sigmoid_mul(self, x: Tensor, gates: Tensor) -> Tensor:
        """Return x * sigmoid(gates) in the dtype of `x`. `gates` has its shape, or one column."""

    def take_columns(self, x: Tensor, columns: Tensor) -> Tensor:
        """Return a contiguous `x[:, columns]`. `columns` is int64, and on the device."""

    def attention(self, inputs: AttentionInputs) -> Attention: ...

    def recurrence(self, inputs: RecurrenceInputs) -> Recurrence: ...
