"""The recurrent layers on CUDA: launches `delta_net_kernels.py`. Mamba-2 runs in plain torch.

A *row* is one token that the step computes. A *chunk* is a run of one sequence's rows.
"""

from functools import cached_property
from itertools import takewhile

import torch
import triton
from torch import Tensor

from kvrelay.common.model.config import RecurrentConfig
from kvrelay.engine.kernels.base import DeltaNetWeights, MambaWeights, RecurrenceInputs
from kvrelay.engine.kernels.reference.recurrence import TorchRecurrence
from kvrelay.engine.kernels.triton import delta_net_kernels
from kvrelay.engine.kernels.triton.launching import dot_precision, dot_size

_CHUNK_ROWS = 32
_CONVOLVED_ROWS = 16  # The rows that one program of `convolve` takes in a prefill.
_STATE_COLUMNS = 32  # The columns of a head's state that one program advances.
_NORMED_HEADS = 8  # The heads that one program of `norm_and_gate` takes.


class TritonRecurrence:
    """The `Recurrence` of one step. DeltaNet reads nothing back, so a CUDA graph can hold it.

    The sequences at the start of the batch that have one token each use the recurrent form of the
    delta rule. All later sequences use the chunked form.
    """

    def __init__(self, inputs: RecurrenceInputs) -> None:
        self._inputs, self._most_rows = inputs, max(inputs.row_counts)
        self._num_single = len(list(takewhile(lambda count: count == 1, inputs.row_counts)))
        self._num_chunked = len(inputs.row_counts) - self._num_single

    def mamba(self, layer: int, weights: MambaWeights, projected: Tensor) -> Tensor:
        return self._in_torch.mamba(layer, weights, projected)

    def delta_net(
        self, layer: int, weights: DeltaNetWeights, projected: Tensor, controls: Tensor
    ) -> Tensor:
        shape, states, num_rows = weights.shape, self._inputs.pool[:, layer], len(projected)
        projected, controls = projected.contiguous(), controls.contiguous()
        mixed = self._convolve(weights, states, projected)
        scanned = projected.new_empty(num_rows, shape.width, dtype=torch.float32)
        if self._num_single:
            self._advance_one_token(weights, states, mixed, controls, scanned)
        if self._num_chunked:
            self._advance_chunks(weights, states, mixed, controls, scanned)
        out = projected.new_empty(num_rows, shape.width)
        delta_net_kernels.norm_and_gate[num_rows, triton.cdiv(shape.heads, _NORMED_HEADS)](
            *(scanned, projected, weights.norm_weight, out),
            *(self._inputs.query_starts, self._last_sequence, weights.norm_eps),
            *(projected.shape[1], shape.heads, shape.head_dim),
            *(_NORMED_HEADS, triton.next_power_of_2(shape.head_dim)),
        )
        return out

    @cached_property
    def _in_torch(self) -> TorchRecurrence:
        return TorchRecurrence(self._inputs)

    @cached_property
    def _last_sequence(self) -> Tensor:
        """The index of the last real sequence, as a tensor on the device.

        Any later sequences are copies that pad a CUDA graph's batch, and have its target page.
        """
        targets = self._inputs.targets
        return (targets != targets[-1:]).sum()

    def _convolve(self, weights: DeltaNetWeights, states: Tensor, projected: Tensor) -> Tensor:
        inputs, shape = self._inputs, weights.shape
        mixed = projected.new_empty(len(projected), shape.channels)
        block_taps = triton.next_power_of_2(shape.taps)
        for first, count, most_rows, block_rows in (
            (0, self._num_single, 1, 1),
            (
                self._num_single,
                self._num_chunked,
                self._most_rows,
                max(_CONVOLVED_ROWS, block_taps),
            ),
        ):
            if count:
                grid = triton.cdiv(most_rows, block_rows), 2 * shape.groups + shape.heads, count
                delta_net_kernels.convolve[grid](
                    *(projected, weights.taps, mixed, states, inputs.query_starts),
                    *(inputs.sources, inputs.targets, self._last_sequence, first),
                    *(states.stride(0), shape.taps, shape.heads, shape.groups),
                    *(shape.state_size, shape.head_dim, block_rows, block_taps),
                    triton.next_power_of_2(max(shape.state_size, shape.head_dim)),
                )
        return mixed

    def _advance_one_token(
        self, weights: DeltaNetWeights, states: Tensor, mixed: Tensor, controls: Tensor, out: Tensor
    ) -> None:
        inputs, shape = self._inputs, weights.shape
        grid = triton.cdiv(shape.head_dim, _STATE_COLUMNS), shape.heads, self._num_single
        delta_net_kernels.advance_one_token[grid](
            *(mixed, controls, weights.step_bias, weights.rates, out, states),
            *(inputs.sources, inputs.targets, self._last_sequence, states.stride(0), shape.taps),
            **_head_constants(shape),
            BLOCK_VALUE=_STATE_COLUMNS,
        )

    def _advance_chunks(
        self, weights: DeltaNetWeights, states: Tensor, mixed: Tensor, controls: Tensor, out: Tensor
    ) -> None:
        inputs, shape, first = self._inputs, weights.shape, self._num_single
        matrices = out.new_empty(len(out), shape.heads, 2, _CHUNK_ROWS)
        decays = out.new_empty(len(out), shape.heads, 2)
        constants = {"CHUNK": _CHUNK_ROWS, "PRECISION": dot_precision(mixed.dtype), "num_warps": 8}
        grid = triton.cdiv(self._most_rows, _CHUNK_ROWS), shape.heads, self._num_chunked
        delta_net_kernels.prepare_chunks[grid](
            *(mixed, controls, weights.step_bias, weights.rates, matrices, decays),
            *(inputs.query_starts, first),
            **_head_constants(shape),
            **constants,
        )
        grid = triton.cdiv(shape.head_dim, _STATE_COLUMNS), shape.heads, self._num_chunked
        delta_net_kernels.advance_chunks[grid](
            *(mixed, matrices, decays, out, states, inputs.query_starts),
            *(inputs.sources, inputs.targets, first, states.stride(0), shape.taps),
            **_head_constants(shape),
            **constants,
            BLOCK_VALUE=_STATE_COLUMNS,
            num_stages=1 if torch.version.hip or mixed.dtype == torch.float32 else 2,
        )


def _head_constants(shape: RecurrentConfig) -> dict[str, int]:
    """The compile-time arguments that describe the heads."""
    return {
        "HEADS": shape.heads,
        "GROUPS": shape.groups,
        "KEY": shape.state_size,
        "VALUE": shape.head_dim,
        "INTERLEAVED": shape.has_interleaved_groups,
        "BLOCK_KEY": dot_size(shape.state_size),
    }
