"""Passes a layer's routed experts to the C++ kernel in `csrc/experts/`."""

import ctypes
from collections.abc import Sequence
from typing import Protocol, cast

import torch
from torch import Tensor

from kvrelay.engine.kernels.base import ExpertRouting, Linear
from kvrelay.engine.kernels.cpu.library import (
    ExpertMatrixArgs,
    ExpertsArgs,
    KernelCaller,
    RoutingArgs,
    float32_pointer,
    optional_pointer,
)

_ACTIVATIONS = "silu", "gelu", "clamped_swiglu"  # In the order of `Activation` in experts.cpp.


class _CpuLinear(Protocol):
    """Every `Linear` of the C++ kernels, dense or quantized, can be one of an expert's matrices."""

    as_expert: ExpertMatrixArgs


class CpuExperts:
    """The `Experts` of one layer. Each matrix may have a format of its own."""

    def __init__(
        self,
        kernels: KernelCaller,
        routing: ExpertRouting,
        gate_ups: Sequence[Linear],
        downs: Sequence[Linear],
    ) -> None:
        config = routing.config
        rule = RoutingArgs(
            *map(optional_pointer, (routing.choice_bias, routing.expert_scales)),
            *(config.count, config.per_token, config.groups, config.groups_per_token),
            *(config.scoring == "sigmoid", config.normalize, config.scale),
        )
        structs = rule, _matrix_array(gate_ups), _matrix_array(downs)
        self._args = ExpertsArgs(
            *map(ctypes.addressof, structs),
            *(routing.own.start, len(routing.own), routing.hidden_size, routing.width),
            *(_ACTIVATIONS.index(config.activation), config.swiglu_alpha, config.swiglu_limit),
        )
        self._kernels, self._address = kernels, ctypes.addressof(self._args)
        self._pointed_to = structs, routing, gate_ups, downs  # Keeps their memory allocated.

    def __call__(self, x: Tensor, logits: Tensor, residual: Tensor | None) -> Tensor:
        out, kernels = torch.empty_like(x), self._kernels
        inputs = float32_pointer(x), float32_pointer(logits), x.shape[0], optional_pointer(residual)
        kernels.library.kv_experts(kernels.threads, self._address, *inputs, out.data_ptr())
        return out


def _matrix_array(linears: Sequence[Linear]) -> ctypes.Array[ExpertMatrixArgs]:
    matrices = [cast(_CpuLinear, linear).as_expert for linear in linears]
    return (ExpertMatrixArgs * len(matrices))(*matrices)
