"""The integers that describe a step to its kernels, sent to the device in one copy."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvrelay.engine.device.copies import upload, upload_source
from kvrelay.engine.step import Step

# In int32s. Every array is aligned to 16 bytes, because Triton recompiles a kernel when a pointer's
# alignment changes.
_ALIGNMENT = 4


@dataclass(frozen=True)
class StepInputs:
    """A step's lengths, positions and slots on the device.

    All tensors are int32 views of `buffer`. A *sequence* is one request in the step, and a *row* is
    a token that the step computes.
    """

    buffer: Tensor
    query_starts: Tensor  # [sequences + 1]: each sequence's first row.
    lengths: Tensor  # [sequences]: each sequence's tokens, this step's included.
    slots: Tensor  # [sequences]: each sequence's row in the device's page tables.
    positions: Tensor  # [rows]
    logit_rows: Tensor  # The rows whose logits are needed.
    row_counts: tuple[int, ...]  # Each sequence's number of rows.
    max_length: int  # The largest of `lengths`.
    max_query_rows: int  # The most rows that one sequence has.
    num_single_rows: int  # How many leading sequences have one row each.

    @staticmethod
    def of(step: Step, device: torch.device) -> "StepInputs":
        arrays = _describe(step)
        flat, offsets = _concatenate(arrays)
        buffer = upload(flat, device)
        query_starts, lengths, slots, positions, logit_rows = (
            buffer[at : at + len(array)] for at, array in zip(offsets, arrays, strict=True)
        )
        row_counts = np.diff(arrays[0])
        longer = np.flatnonzero(row_counts > 1)
        return StepInputs(
            *(buffer, query_starts, lengths, slots, positions, logit_rows),
            row_counts=tuple(row_counts.tolist()),
            max_length=int(arrays[1].max()),
            max_query_rows=int(row_counts.max()),
            num_single_rows=int(longer[0]) if len(longer) else len(step),
        )

    def refill(self, step: Step) -> None:
        """Overwrites the tensors in place, for a step with as many sequences, rows and logits."""
        flat, _ = _concatenate(_describe(step))
        self.buffer.copy_(upload_source(flat, self.buffer.device), non_blocking=True)


def _describe(step: Step) -> list[NDArray[np.int64]]:
    """The step's arrays, in the order of the fields of `StepInputs`."""
    starts = np.array([span.start for span in step])
    stops = np.array([span.stop for span in step])
    slots = np.array([span.slot for span in step])
    first_logits = np.array(
        [
            s.start if s.needs_prompt_logprobs else s.stop - s.samples - s.num_draft_tokens
            for s in step
        ]
    )
    row_counts = stops - starts
    query_starts = np.concatenate([[0], row_counts.cumsum()])
    positions = np.arange(query_starts[-1]) + (starts - query_starts[:-1]).repeat(row_counts)
    logit_rows = np.flatnonzero(positions >= first_logits.repeat(row_counts))
    return [query_starts, stops, slots, positions, logit_rows]


def _concatenate(arrays: list[NDArray[np.int64]]) -> tuple[NDArray[np.int32], list[int]]:
    """One array that holds all of `arrays`, each aligned, and the offset of each."""
    flat = np.zeros(sum(len(array) + _ALIGNMENT for array in arrays), np.int32)
    offsets, at = [], 0
    for array in arrays:
        offsets.append(at)
        flat[at : at + len(array)] = array
        at += -(-len(array) // _ALIGNMENT) * _ALIGNMENT
    return flat, offsets
