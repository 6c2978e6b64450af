"""Replays small CPU steps with one call into C++ in place of hundreds, like a CUDA graph.

A *row* is one token that a step computes.
"""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from kvrelay.engine.kernels.cpu.kernels import CpuAttention, CpuKernels
from kvrelay.engine.kernels.cpu.recording import Recording
from kvrelay.engine.kernels.cpu.recurrence import CpuRecurrence
from kvrelay.engine.layers.mixer import StepCaches

# A recording keeps every layer's activations. With more rows, Python's overhead matters little.
_MAX_ROWS = 8
# A replay sends the watchdog no heartbeat and cannot yield cores to other ranks, so it must be
# short. This bounds the step's time on the slowest CPU, as `PipelineStage` estimates it.
_MAX_WORST_CASE_S = 1.0


@dataclass(frozen=True)
class _RecordedStep:
    """A recording, and the inputs whose addresses its calls hold."""

    recording: Recording
    x: Tensor
    attention: dict[str, CpuAttention]
    recurrence: CpuRecurrence | None


class LayerReplay:
    """Records a pipeline stage's layers once for each small number of rows, and replays them.

    Layers that compute anything with torch, as Gemma's do, keep running in Python.
    """

    def __init__(self, kernels: CpuKernels) -> None:
        self._kernels = kernels
        self._steps: dict[int, _RecordedStep] = {}  # By the number of rows.
        self._is_replayable = True

    def can_run(self, x: Tensor, caches: StepCaches, worst_case_s: float) -> bool:
        return (
            self._is_replayable
            and x.shape[0] <= _MAX_ROWS
            and worst_case_s <= _MAX_WORST_CASE_S
            and len(_plain_attention(caches)) == len(caches.attention)
        )

    def run(
        self, layers: Callable[[Tensor, StepCaches], Tensor], x: Tensor, caches: StepCaches
    ) -> Tensor:
        """Return `layers(x, caches)`. `layers` must call the same kernels every time."""
        attention, recurrence = _plain_attention(caches), caches.recurrence
        assert recurrence is None or isinstance(recurrence, CpuRecurrence)
        if step := self._steps.get(x.shape[0]):
            step.x.copy_(x)
            for kind, recorded in step.attention.items():
                recorded.take_inputs_of(attention[kind])
            if step.recurrence and recurrence:
                step.recurrence.take_inputs_of(recurrence)
            step.recording.replay()
            return step.recording.output.clone()
        x = x.clone()
        recording = Recording(self._kernels, lambda: layers(x, caches))
        self._is_replayable = recording.is_complete
        if recording.is_complete:
            self._steps[x.shape[0]] = _RecordedStep(recording, x, attention, recurrence)
        return recording.output.clone()


def _plain_attention(caches: StepCaches) -> dict[str, CpuAttention]:
    """Leave out sparse and latent attention, which decide in Python what each step reads."""
    return {kind: each for kind, each in caches.attention.items() if isinstance(each, CpuAttention)}
