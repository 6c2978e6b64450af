"""What a model needs from a set of kernels. `reference.py` defines the right results."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from kvrelay.cache.layout import CacheGroup


@dataclass(frozen=True)
class AttentionInputs:
    """One step's sequences. A row is a token that the step computes; a sequence's are adjacent."""

    pool: Tensor  # [page][kv head][layer][K, V][page_size * head_dim]
    group: CacheGroup
    num_heads: int
    query_starts: Tensor  # int32 [sequences + 1]: each sequence's first row.
    lengths: Tensor  # int32 [sequences]: its tokens, this step's included.
    page_tables: Tensor  # int32 [sequences][max pages]
    cos: Tensor  # float32 [rows][head_dim / 2]
    sin: Tensor
    max_query_rows: int


class Attention(Protocol):
    """Attention for one step. `qkv` is [rows][(heads + 2 * kv heads) * head_dim], before RoPE."""

    def store(self, layer: int, qkv: Tensor) -> None:
        """Writes the rows' K and V into their pages."""

    def attend(self, layer: int, qkv: Tensor, window: int) -> Tensor:
        """[rows][heads * head_dim], after `store`. A row sees `window` tokens, or all if 0."""


class Linear(Protocol):
    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor: ...

    def rows(self, indices: Tensor) -> Tensor:
        """Rows of the weight: a tied embedding then needs no second copy."""


class Kernels(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def activation_dtype(self) -> torch.dtype: ...

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        """Takes over `weight`, which is [outputs][inputs]."""

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """`x` is [rows][width]; `weight` is float32."""

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        """`gate_up` is [rows][2 * width]: the gates, then the ups."""

    def attention(self, inputs: AttentionInputs) -> Attention: ...
