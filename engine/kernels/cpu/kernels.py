"""`CpuKernels`, which passes a model's tensors to the C++ kernels."""

import ctypes
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from kvrelay.engine.device.weight_arena import WeightArena
from kvrelay.engine.kernels.base import AttentionInputs, ExpertRouting, Linear, RecurrenceInputs
from kvrelay.engine.kernels.cpu.experts import CpuExperts
from kvrelay.engine.kernels.cpu.library import (
    DTYPES,
    ExpertMatrixArgs,
    PackedWeightsArgs,
    float32_pointer,
    int64_pointer,
    load_library,
    optional_pointer,
    paged_batch,
)
from kvrelay.engine.kernels.cpu.recurrence import CpuRecurrence
from kvrelay.engine.kernels.cpu.sparse import CpuSparseKernels
from kvrelay.engine.kernels.cpu.thread_pool import KernelThreadPool


class CpuKernels:
    """The `Kernels` in C++, for use by one thread at a time.

    Activations and sums are float32, whatever the dtype of the weights.
    """

    activation_dtype = torch.float32

    def __init__(self, name: str, library: Path, num_threads: int) -> None:
        self.name = name
        self.library = load_library(library)
        self.thread_pool = KernelThreadPool(self.library, num_threads)
        self.threads = self.thread_pool.handle
        self.arena = WeightArena()
        self.sparse = CpuSparseKernels(self.library, self.thread_pool)

    def linear(self, weight: Tensor, bias: Tensor | None) -> "PackedLinear":
        return PackedLinear(self, weight, bias)

    def head_linear(self, weight: Tensor) -> Callable[[Tensor], Tensor]:
        products = [self.linear(head_weight, None) for head_weight in weight]

        def apply(x: Tensor) -> Tensor:
            heads = x.transpose(0, 1).contiguous()
            return torch.stack([f(head) for f, head in zip(products, heads, strict=True)], 1)

        return apply

    def experts(
        self, routing: ExpertRouting, gate_ups: Sequence[Linear], downs: Sequence[Linear]
    ) -> CpuExperts:
        return CpuExperts(self, routing, gate_ups, downs)

    def share_weights(self) -> None:
        self.arena.share()

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        out = torch.empty_like(x)
        self.library.kv_rms_norm(
            self.threads, float32_pointer(x), float32_pointer(weight), out.data_ptr(), *x.shape, eps
        )
        return out

    def norm_heads(self, qkv: Tensor, weight: Tensor, eps: float) -> None:
        pointers = float32_pointer(qkv), float32_pointer(weight)
        self.library.kv_norm_heads(self.threads, *pointers, *qkv.shape, *weight.shape, eps)

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        return self._gated(self.library.kv_silu_mul, gate_up)

    def gelu_mul(self, gate_up: Tensor) -> Tensor:
        return self._gated(self.library.kv_gelu_mul, gate_up)

    def sigmoid_mul(self, x: Tensor, gates: Tensor) -> Tensor:
        out, pointers = torch.empty_like(x), (float32_pointer(x), float32_pointer(gates))
        self.library.kv_sigmoid_mul(
            self.threads, *pointers, out.data_ptr(), *x.shape, gates.shape[1]
        )
        return out

    def take_columns(self, x: Tensor, columns: Tensor) -> Tensor:
        out = torch.empty(x.shape[0], columns.shape[0])
        pointers = float32_pointer(x), int64_pointer(columns), out.data_ptr()
        self.library.kv_take_columns(self.threads, *pointers, *x.shape, columns.shape[0])
        return out

    def attention(self, inputs: AttentionInputs) -> "CpuAttention":
        return CpuAttention(self, inputs)

    def recurrence(self, inputs: RecurrenceInputs) -> CpuRecurrence:
        return CpuRecurrence(self, inputs)

    def _gated(self, kernel: Callable[..., None], gate_up: Tensor) -> Tensor:
        rows, width = gate_up.shape
        out = torch.empty(rows, width // 2)
        kernel(self.threads, float32_pointer(gate_up), out.data_ptr(), rows, width // 2)
        return out


class PackedLinear:
    """A `Linear` whose weight is repacked once into *panels*, each for a run of its outputs.

    linear.cpp describes the layout.
    """

    def __init__(self, kernels: CpuKernels, weight: Tensor, bias: Tensor | None) -> None:
        self._kernels = kernels
        self._outputs, self._inputs = weight.shape
        columns = kernels.library.kv_panel_columns()
        per_step = 2 if weight.dtype == torch.bfloat16 else 1
        shape = (-(-self._outputs // columns), -(-self._inputs // per_step), columns, per_step)
        self._panels = kernels.arena.zeros(shape, weight.dtype)  # [panel][step][column][input]
        for panel, rows in zip(self._panels, torch.split(weight, columns), strict=True):
            for first in range(per_step):
                inputs = rows[:, first::per_step].T
                panel[: len(inputs), : len(rows), first] = inputs
        self._bias = None if bias is None else bias.float().contiguous()
        self._weights = PackedWeightsArgs(
            self._panels.data_ptr(),
            None if self._bias is None else self._bias.data_ptr(),
            DTYPES.index(weight.dtype),
            self._inputs,
            self._outputs,
        )
        self._address = ctypes.addressof(self._weights)
        self.as_expert = ExpertMatrixArgs(self._address, False, self._inputs, 0)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        rows = x.shape[0]
        out = torch.empty(rows, self._outputs)
        added = optional_pointer(residual)
        kernels = self._kernels
        kernels.library.kv_linear(
            kernels.threads, self._address, float32_pointer(x), rows, added, out.data_ptr()
        )
        return out

    def rows(self, indices: Tensor) -> Tensor:
        columns = self._panels.shape[2]
        picked = self._panels[indices // columns, :, indices % columns]
        return picked.flatten(1)[:, : self._inputs].float().contiguous()


class CpuAttention:
    """The `Attention` of one step, from store.cpp and attention.cpp."""

    def __init__(self, kernels: CpuKernels, inputs: AttentionInputs) -> None:
        self._kernels = kernels
        self._inputs = inputs  # Keeps alive the tensors that `_batch` points to.
        self._width = inputs.num_heads * inputs.group.head_dim
        self._batch = paged_batch(inputs)
        self._address = ctypes.addressof(self._batch)

    def take_inputs_of(self, other: "CpuAttention") -> None:
        """Attend for the step of `other` from now on, also in calls that have been recorded."""
        self._inputs = other._inputs
        ctypes.memmove(self._address, other._address, ctypes.sizeof(self._batch))

    def store(self, layer: int, qkv: Tensor) -> None:
        self._kernels.library.kv_store(
            self._kernels.threads, self._address, layer, float32_pointer(qkv)
        )

    def attend(self, layer: int, qkv: Tensor, window: int, sinks: Tensor | None = None) -> Tensor:
        out = torch.empty(qkv.shape[0], self._width)
        self._kernels.library.kv_attend(
            self._kernels.threads,
            self._address,
            layer,
            window,
            optional_pointer(sinks),
            float32_pointer(qkv),
            out.data_ptr(),
        )
        return out
