"""Multiplies each choice of an expert by that expert's matrix, in one launch for all experts.

A *choice* is one token and one of the experts that the token chose. The experts' matrices stay
where they were loaded: the kernel finds each one through a table of addresses.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, cast

import torch
import triton
from torch import Tensor

from kvrelay.engine.kernels.base import Linear
from kvrelay.engine.kernels.triton.expert_kernels import dense_expert_matmul
from kvrelay.engine.kernels.triton.launching import dot_dtype, kernel_operand


class ExpertTile(NamedTuple):
    """The part of one expert's product that one program computes: a compiled kernel variant."""

    rows: int
    outputs: int
    inputs: int  # For each loop iteration.
    warps: int
    stages: int  # How many loop iterations have their loads in flight.


# Each table ascends by rows. The 16-bit tiles fit the 99 KiB of shared memory of the smallest GPUs.
_TILES = (
    ExpertTile(16, 64, 128, 4, 4),
    ExpertTile(64, 128, 64, 8, 3),
    ExpertTile(128, 128, 64, 8, 3),
)
_ROCM_TILES = ExpertTile(16, 64, 128, 4, 2), ExpertTile(64, 128, 64, 8, 2)
_FLOAT32_TILES = (ExpertTile(16, 64, 64, 4, 2),)


def expert_tiles(dtype: torch.dtype) -> Sequence[ExpertTile]:
    if dtype == torch.float32:
        return _FLOAT32_TILES
    return _ROCM_TILES if torch.version.hip else _TILES


class ExpertMatrix(NamedTuple):
    """What a `Linear` tells `ExpertMatmul`, so that it can be one expert's matrix."""

    format_name: str  # The matrices of one format share a launch.
    kernel: Any  # A Triton kernel that takes the arguments of `dense_expert_matmul`, up to INPUTS.
    options: Mapping[str, object]  # The kernel's further compile-time arguments.
    tensors: tuple[Tensor | None, ...]  # Those whose addresses the kernel reads, the weights first.


class _ExpertLinear(Protocol):
    """Every `Linear` on CUDA, dense or quantized, can be one of an expert's matrices."""

    def as_expert(self) -> ExpertMatrix: ...


def dense_expert(weight: Tensor, bias: Tensor | None) -> ExpertMatrix:
    dtype = weight.dtype
    tensors = kernel_operand(weight, dtype), None if bias is None else kernel_operand(bias, dtype)
    return ExpertMatrix("dense", dense_expert_matmul, {"DOT": dot_dtype(dtype)}, tensors)


@dataclass(frozen=True)
class GroupedChoices:
    """One step's choices of this rank's experts, listed by expert."""

    counts: Tensor  # int32 [own experts]
    choices: Tensor  # int32 [own experts][rows]: the first `count` of each list are valid.
    per_token: int


class ExpertMatmul:
    """One projection of all of a rank's experts. It takes one launch for each weight format."""

    def __init__(self, linears: Sequence[Linear], num_outputs: int) -> None:
        self._num_outputs = num_outputs
        # Keeps the memory allocated that the tables point to.
        self._matrices = [cast(_ExpertLinear, linear).as_expert() for linear in linears]
        self.device = cast(Tensor, self._matrices[0].tensors[0]).device
        examples = {matrix.format_name: matrix for matrix in self._matrices}
        self._launches = [(matrix, self._addresses(matrix)) for matrix in examples.values()]

    def __call__(self, x: Tensor, grouped: GroupedChoices, tile: ExpertTile) -> Tensor:
        """Return [choices][outputs]. `x` has a row for each token, or one for each choice.

        The results for choices of other ranks' experts are left unwritten.
        """
        num_own, num_rows = grouped.choices.shape
        num_choices = num_rows * grouped.per_token
        out = x.new_empty(num_choices, self._num_outputs)
        # Only an expert's last tile of rows can be partly filled.
        most_row_tiles = (num_choices + min(num_own, num_choices) * (tile.rows - 1)) // tile.rows
        grid = (most_row_tiles * triton.cdiv(self._num_outputs, tile.outputs),)
        for matrix, addresses in self._launches:
            matrix.kernel[grid](
                *(x, addresses, grouped.counts, grouped.choices, out, num_rows),
                *(self._num_outputs, x.shape[1], num_choices // len(x)),
                *(num_own, triton.next_power_of_2(num_own), tile.rows, tile.outputs, tile.inputs),
                **matrix.options,
                num_warps=tile.warps,
                num_stages=tile.stages,
            )
        return out

    def _addresses(self, example: ExpertMatrix) -> Tensor:
        """Return int64 [own experts][tensors], with zeros for the experts of other formats."""
        table = [
            [0 if tensor is None else tensor.data_ptr() for tensor in matrix.tensors]
            if matrix.format_name == example.format_name
            else [0] * len(example.tensors)
            for matrix in self._matrices
        ]
        return torch.tensor(table, dtype=torch.int64, device=self.device)
