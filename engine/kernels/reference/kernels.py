"""`TorchKernels`, with the matrix product and paged attention in plain torch."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from kvrelay.cache.layout import KVCacheSpec, pages_for
from kvrelay.engine.kernels.base import AttentionInputs, ExpertRouting, Linear, RecurrenceInputs
from kvrelay.engine.kernels.reference.experts import TorchExperts
from kvrelay.engine.kernels.reference.int8_kv import Int8Pages
from kvrelay.engine.kernels.reference.recurrence import TorchRecurrence
from kvrelay.engine.kernels.reference.rope import rotate
from kvrelay.engine.kernels.reference.sparse import TorchSparseKernels


class TorchLinear:
    """A `Linear` that multiplies in the weight's dtype, and returns `out_dtype`."""

    def __init__(self, weight: Tensor, bias: Tensor | None, out_dtype: torch.dtype) -> None:
        self._weight = weight
        self._bias = bias
        self._out_dtype = out_dtype

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        out = F.linear(x.to(self._weight.dtype), self._weight, self._bias).to(self._out_dtype)
        return out if residual is None else out.add_(residual)

    def rows(self, indices: Tensor) -> Tensor:
        return self._weight[indices].to(self._out_dtype)


class FloatPages:
    """One layer of a pool without scales. `Int8Pages` has the same methods."""

    def __init__(self, blocks: Tensor, group: KVCacheSpec) -> None:
        """`blocks` is [page][head][K, V][page_size * head_dim]."""
        keys, values = blocks.unbind(2)
        size, dim = group.page_size, group.head_dim
        self._keys = torch.unflatten(keys, -1, (dim, size)).permute(0, 3, 1, 2)
        self._values = torch.unflatten(values, -1, (size, dim)).permute(0, 2, 1, 3)

    def write(self, pages: Tensor, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        """Store float32 [rows][head][dim] keys and values, each row at its page and slot."""
        keys, values = keys.to(self._keys.dtype), values.to(self._keys.dtype)
        overflows = ~(keys.isfinite() & values.isfinite()).all(-1, keepdim=True)
        self._keys[pages, slots] = keys.masked_fill(overflows, torch.nan)
        self._values[pages, slots] = values.masked_fill(overflows, 0)

    def read(self, pages: Tensor) -> tuple[Tensor, Tensor]:
        """The keys and the values of whole pages, each [page][token][head][dim]."""
        return self._keys[pages], self._values[pages]


class TorchAttention:
    """The `Attention` of one step. It copies each sequence's pages, and calls torch's attention."""

    def __init__(self, inputs: AttentionInputs) -> None:
        self._inputs = inputs
        self._sequences = []  # For each sequence: its rows, their positions, and its pages.
        bounds = pairwise(inputs.query_starts.tolist())
        for (first, last), length, table in zip(
            bounds, inputs.lengths.tolist(), inputs.page_tables, strict=True
        ):
            positions = torch.arange(length - (last - first), length, device=table.device)
            pages = table[: pages_for(length, inputs.group.page_size)]
            self._sequences.append((slice(first, last), positions, pages))

    def store(self, layer: int, qkv: Tensor) -> None:
        _, keys, values = self._heads(qkv)
        keys, stored, size = self._rotate(keys), self._pages(layer), self._inputs.group.page_size
        for rows, positions, pages in self._sequences:
            stored.write(pages[positions // size], positions % size, keys[rows], values[rows])

    def attend(self, layer: int, qkv: Tensor, window: int, sinks: Tensor | None = None) -> Tensor:
        queries = self._rotate(self._heads(qkv)[0])
        out, stored = torch.empty_like(queries), self._pages(layer)
        for rows, positions, pages in self._sequences:
            length = int(positions[-1]) + 1
            oldest = max(int(positions[0]) + 1 - window, 0) if window else 0
            first_page, skipped = divmod(oldest, self._inputs.group.page_size)
            keys, values = (
                part.flatten(0, 1)[skipped:][: length - oldest]
                for part in stored.read(pages[first_page:])
            )
            q, k, v = (x.float().transpose(0, 1)[None] for x in (queries[rows], keys, values))
            age = positions[:, None] - torch.arange(oldest, length, device=positions.device)
            visible = (age >= 0) & (age < (window or length))
            attended = _attend(q, k, v, visible)
            if sinks is not None:
                attended *= _share_beside_sinks(q, k, visible, sinks)
            out[rows] = attended[0].transpose(0, 1)
        return out.flatten(1).to(qkv.dtype)

    def _heads(self, qkv: Tensor) -> tuple[Tensor, ...]:
        """Split `qkv` into queries, keys and values, each float32 [rows][head][dim]."""
        group = self._inputs.group
        heads = qkv.float().view(len(qkv), -1, group.head_dim)
        return heads.split_with_sizes(
            [self._inputs.num_heads, group.num_kv_heads, group.num_kv_heads], dim=1
        )

    def _rotate(self, heads: Tensor) -> Tensor:
        return rotate(heads, self._inputs.cos, self._inputs.sin)

    def _pages(self, layer: int) -> FloatPages | Int8Pages:
        group, blocks = self._inputs.group, self._inputs.pool[:, :, layer]
        return Int8Pages(blocks, group) if group.dtype == "int8" else FloatPages(blocks, group)


def _attend(q: Tensor, k: Tensor, v: Tensor, visible: Tensor) -> Tensor:
    """Attend so that a NaN key gives NaN only for the queries that may see that key.

    Torch's attention alone would give NaN even where `visible` masks the key out.
    """
    is_nan = k[..., 0].isnan()  # [1][kv head][key]
    if not is_nan.any():
        return F.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)
    sees_nan = (is_nan[:, :, None] & visible).any(-1, keepdim=True)
    sees_nan = sees_nan.repeat_interleave(q.shape[1] // k.shape[1], 1)
    return _attend(q, k.nan_to_num(), v, visible).masked_fill(sees_nan, torch.nan)


def _share_beside_sinks(q: Tensor, k: Tensor, visible: Tensor, sinks: Tensor) -> Tensor:
    """The part of each query's softmax that goes to the keys, and not to its head's sink."""
    scores = q @ k.repeat_interleave(q.shape[1] // k.shape[1], 1).mT * q.shape[-1] ** -0.5
    log_total = scores.masked_fill_(~visible, -torch.inf).logsumexp(-1, keepdim=True)
    return torch.sigmoid(log_total - sinks[:, None, None])


class TorchKernels:
    """The `Kernels` in plain torch."""

    name = "torch"

    def __init__(self, activation_dtype: torch.dtype) -> None:
        self.sparse = TorchSparseKernels()
        self.activation_dtype = activation_dtype

    def linear(self, weight: Tensor, bias: Tensor | None) -> TorchLinear:
        """A float32 weight gives float32 results in any model, as expert routing needs."""
        return TorchLinear(weight, bias, torch.promote_types(weight.dtype, self.activation_dtype))

    def head_linear(self, weight: Tensor) -> Callable[[Tensor], Tensor]:
        dtype = self.activation_dtype
        return lambda x: torch.einsum("rhi,hoi->rho", x.to(weight.dtype), weight).to(dtype)

    def experts(
        self, routing: ExpertRouting, gate_ups: Sequence[Linear], downs: Sequence[Linear]
    ) -> TorchExperts:
        return TorchExperts(routing, gate_ups, downs)

    def share_weights(self) -> None:
        """Do nothing: each process keeps its own torch tensors."""

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return F.rms_norm(x.float(), weight.shape, weight, eps).to(x.dtype)

    def norm_heads(self, qkv: Tensor, weight: Tensor, eps: float) -> None:
        heads = qkv[:, : weight.numel()].view(-1, *weight.shape)
        heads.copy_(F.rms_norm(heads.float(), weight.shape[1:], eps=eps) * weight)

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return F.silu(gate) * up

    def gelu_mul(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return F.gelu(gate, approximate="tanh") * up

    def sigmoid_mul(self, x: Tensor, gates: Tensor) -> Tensor:
        return (x * gates.float().sigmoid()).to(x.dtype)

    def take_columns(self, x: Tensor, columns: Tensor) -> Tensor:
        return x.index_select(1, columns)

    def attention(self, inputs: AttentionInputs) -> TorchAttention:
        return TorchAttention(inputs)

    def recurrence(self, inputs: RecurrenceInputs) -> TorchRecurrence:
        return TorchRecurrence(inputs)
