"""Passes the recurrent layers' states and weights to the C++ kernels in `csrc/recurrent/`."""

import ctypes
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from kvrelay.common.model.config import RecurrentConfig
from kvrelay.engine.kernels.base import DeltaNetWeights, MambaWeights, RecurrenceInputs
from kvrelay.engine.kernels.cpu.library import (
    DeltaNetWeightsArgs,
    KernelCaller,
    MambaWeightsArgs,
    RecurrentBatchArgs,
    float32_pointer,
)

# A recorded call holds its struct's address, so each layer keeps one struct for all of its steps.
_DELTA_NET_ARGS = WeakKeyDictionary[DeltaNetWeights, DeltaNetWeightsArgs]()


class CpuRecurrence:
    """The `Recurrence` of one step."""

    def __init__(self, kernels: KernelCaller, inputs: RecurrenceInputs) -> None:
        self._kernels = kernels
        self._inputs = inputs  # Keeps alive the tensors that `_batch` points to.
        self._batch = RecurrentBatchArgs(
            float32_pointer(inputs.pool),
            *(x.data_ptr() for x in (inputs.query_starts, inputs.sources, inputs.targets)),
            len(inputs.row_counts),
            *inputs.pool.stride()[:2],
        )
        self._address = ctypes.addressof(self._batch)

    def take_inputs_of(self, other: "CpuRecurrence") -> None:
        """Work on the step of `other` from now on, also in calls that have been recorded."""
        self._inputs = other._inputs
        ctypes.memmove(self._address, other._address, ctypes.sizeof(self._batch))

    def mamba(self, layer: int, weights: MambaWeights, projected: Tensor) -> Tensor:
        vectors = weights.taps, weights.tap_bias, weights.step_bias, weights.rates, weights.skips
        shape, kernels = weights.shape, self._kernels
        args = MambaWeightsArgs(
            *map(float32_pointer, vectors), *_sizes(shape), *shape.time_step_limit
        )
        out = torch.empty(projected.shape[0], shape.width)
        pointers = ctypes.addressof(args), float32_pointer(projected), out.data_ptr()
        kernels.library.kv_mamba(kernels.threads, self._address, layer, *pointers)
        return out

    def delta_net(
        self, layer: int, weights: DeltaNetWeights, projected: Tensor, controls: Tensor
    ) -> Tensor:
        shape, kernels = weights.shape, self._kernels
        if weights not in _DELTA_NET_ARGS:
            vectors = weights.taps, weights.step_bias, weights.rates, weights.norm_weight
            _DELTA_NET_ARGS[weights] = DeltaNetWeightsArgs(
                *map(float32_pointer, vectors),
                *(*_sizes(shape), shape.has_interleaved_groups, weights.norm_eps),
            )
        out = torch.empty(projected.shape[0], shape.width)
        args = ctypes.addressof(_DELTA_NET_ARGS[weights])
        pointers = map(float32_pointer, (projected, controls, out))
        kernels.library.kv_delta_net(kernels.threads, self._address, layer, args, *pointers)
        return out


def _sizes(shape: RecurrentConfig) -> tuple[int, ...]:
    return shape.heads, shape.head_dim, shape.groups, shape.state_size, shape.taps
