"""Reads one rank's share of a layer's routed experts, in whichever layout the checkpoint has.

A checkpoint has either tensors for each expert, or *stacks*: one tensor for all experts. A stack
may *fuse* each expert's gate and up matrices. The reader holds only one stack at a time, or the
gate stack and the up stack together where those are separate.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from kvrelay.common.errors import ConfigError
from kvrelay.engine.kernels.base import Linear
from kvrelay.engine.quantization.matrix import Matrix, take_rows
from kvrelay.engine.weights.loader import Projection, WeightLoader


@dataclass(frozen=True)
class ExpertLayout:
    """A family's names for its experts' tensors, under the prefix of the layer's MoE module."""

    # The names of one expert's matrices, as in "experts.3.gate_proj". For every family, a GGUF
    # file has the stacks "experts.gate_proj", "experts.up_proj" and "experts.down_proj" instead.
    gate: str = "gate_proj"
    up: str = "up_proj"
    down: str = "down_proj"
    gate_up_stack: str = "experts.gate_up_proj"
    down_stack: str = "experts.down_proj"
    is_interleaved: bool = False  # Whether the fused stack alternates gate and up rows.
    is_transposed: bool = False  # Whether unquantized stacks are [experts][inputs][outputs].


class ExpertReader:
    """Makes the `Linear`s of the experts that a rank holds, each cut to the rank's slice."""

    def __init__(self, loader: WeightLoader, layout: ExpertLayout, count: int, width: int) -> None:
        self._loader, self._layout = loader, layout
        self._count, self._width, self._hidden = count, width, loader.config.hidden_size
        self.own_experts = loader.shard.expert_range(count)
        self.own_width = loader.shard.expert_slice(width)

    def gate_ups(self) -> list[Linear]:
        loader, layout, width, own = self._loader, self._layout, self._width, self.own_width
        if loader.has(layout.gate_up_stack):
            rows = range(2 * width)
            halves = (
                (rows[::2], rows[1::2]) if layout.is_interleaved else (rows[:width], rows[width:])
            )
            stack = self._read_stack(layout.gate_up_stack, 2 * width, self._hidden)
            return self._fuse([(stack, half[own.start : own.stop]) for half in halves])
        if loader.has("experts.gate_proj"):
            names = "experts.gate_proj", "experts.up_proj"
            return self._fuse(
                [(self._read_stack(name, width, self._hidden), own) for name in names]
            )
        if loader.has(f"{layout.gate_up_stack}_bias"):
            raise ConfigError(
                f"{loader.prefix} has stacked biases but no stacked weights, which is not supported"
            )
        pair = Projection(layout.gate, width, own), Projection(layout.up, width, own)
        return [
            loader.at(f"experts.{n}").column_parallel(self._hidden, *pair) for n in self.own_experts
        ]

    def downs(self) -> list[Linear]:
        loader, layout, own = self._loader, self._layout, self.own_width
        make, shape = loader.linear_method.row_parallel_linear, (self._hidden, self._width)
        adds_bias = own.start == 0  # An expert's slices are summed, so only the first adds it.

        def unstacked(name: str) -> Linear:
            has_bias = adds_bias and loader.has_bias(name)
            bias = loader.read(f"{name}.bias", self._hidden) if has_bias else None
            return make(loader.matrix(name, *shape), own, bias)

        if not loader.has(layout.down_stack):
            return [unstacked(f"experts.{n}.{layout.down}") for n in self.own_experts]
        stack = self._read_stack(layout.down_stack, *shape)
        return [
            make(stack.matrix(n), own, stack.bias(n) if adds_bias else None)
            for n in self.own_experts
        ]

    def _fuse(self, parts: list[tuple["_Stack", range]]) -> list[Linear]:
        """For each expert, join the given rows of the gate's stack and of the up matrix's stack."""
        linears = []
        for n in self.own_experts:
            matrices = [stack.matrix(n, rows) for stack, rows in parts]
            biases = [bias for stack, rows in parts if (bias := stack.bias(n, rows)) is not None]
            bias = torch.cat(biases) if biases else None
            linears.append(self._loader.linear_method.linear(matrices, bias))
        return linears

    def _read_stack(self, name: str, outputs: int, inputs: int) -> "_Stack":
        loader, has_bias = self._loader, self._loader.has(f"{name}_bias")
        matrices = loader.checkpoint.read_stack(
            f"{loader.prefix}.{name}",
            *(self._count, outputs, inputs),
            transposed=self._layout.is_transposed,
        )
        biases = loader.read(f"{name}_bias", self._count, outputs) if has_bias else None
        return _Stack(matrices, biases)


@dataclass(frozen=True)
class _Stack:
    """All experts' matrices. Dense ones are copied out, as a view would keep the whole stack."""

    matrices: Sequence[Matrix]
    biases: Tensor | None  # [experts][outputs]

    def matrix(self, expert: int, rows: range | None = None) -> Matrix:
        matrix = self.matrices[expert] if rows is None else take_rows(self.matrices[expert], rows)
        if isinstance(matrix, Tensor):
            return matrix.clone(memory_format=torch.contiguous_format)
        return matrix

    def bias(self, expert: int, rows: range | None = None) -> Tensor | None:
        if self.biases is None:
            return None
        own = slice(None) if rows is None else slice(rows.start, rows.stop, rows.step)
        return self.biases[expert, own].clone()
