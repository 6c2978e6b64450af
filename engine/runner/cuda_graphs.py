"""Decode steps as CUDA graphs: one launch in place of hundreds.

A *span* is one request's tokens in a step, and a *row* is one of those tokens.
"""

import gc
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from kvrelay.common.config.settings import EngineSettings
from kvrelay.common.model.config import ModelConfig
from kvrelay.engine.step import RequestSpan, Step
from kvrelay.engine.step_inputs import StepInputs

ForwardPass = Callable[[], Tensor]
# Takes forward passes, largest batch first, and returns for each a function that replays it.
GraphCapture = Callable[[list[ForwardPass]], list[ForwardPass]]

_BATCH_SIZES = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, 513, 64))


def can_capture(config: ModelConfig, settings: EngineSettings) -> bool:
    """Whether a worker's decode steps can be graphs.

    They cannot with sparse attention, whose tensors grow with the longest sequence, or with Mamba-2
    layers, which run in plain torch.
    """
    return not (
        settings.disable_cuda_graph
        or settings.enable_hisparse
        or (config.latent and config.latent.has_indexer)
        or (config.recurrent and config.recurrent.kind == "mamba2")
    )


def capture_on_cuda(runs: list[ForwardPass]) -> list[ForwardPass]:
    """The `GraphCapture` for CUDA.

    Under tensor parallelism all ranks call this together, because the graphs hold the all-reduces.
    """

    def replay(graph: torch.cuda.CUDAGraph, out: Tensor) -> Tensor:
        graph.replay()
        return out

    gc.collect()  # Freeing an earlier engine's graph during a capture would spoil the capture.
    memory, replays = torch.cuda.graph_pool_handle(), list[ForwardPass]()
    for run in runs:
        run()  # Before the capture, Triton must compile and cuBLAS must pick its kernels.
        graph = torch.cuda.CUDAGraph()
        # In the default mode, a CUDA call on another thread, such as NCCL's, would end the capture.
        with torch.cuda.graph(graph, pool=memory, capture_error_mode="thread_local"):
            out = run()
        replays.append(partial(replay, graph, out))
    return replays


class DecodeGraphs:
    """A graph of a stage's layers for each of a few batch sizes.

    A batch is padded to the next size with copies of its last row, which only write that row's KV
    again. The recurrent kernels recognize the copies, and advance the row's state only once.
    """

    def __init__(
        self,
        forward: Callable[[StepInputs, Tensor], Tensor],
        span: RequestSpan,
        new_hidden: Callable[[int], Tensor],
        max_batch: int,
        context_length: int,
        capture: GraphCapture,
    ) -> None:
        """Captures `forward` on copies of `span`. `new_hidden(n)` makes n rows of hidden states."""
        # The sizes up to and including the first that holds `max_batch` rows.
        self._sizes = _BATCH_SIZES[: bisect_left(_BATCH_SIZES, max_batch) + 1]
        self._hidden = [new_hidden(size) for size in self._sizes]
        self._inputs = [
            replace(StepInputs.of([span] * len(x), x.device), max_length=context_length)
            for x in self._hidden
        ]
        pairs = zip(self._inputs, self._hidden, strict=True)
        runs: list[ForwardPass] = [partial(forward, *pair) for pair in pairs]
        self._replays = capture(runs[::-1])[::-1]

    def release(self) -> None:
        """Frees the graphs."""
        self._replays.clear()

    def can_run(self, step: Step, num_rows: int) -> bool:
        """Whether a graph can run the step: every row is sampled, and there are not too many."""
        return num_rows <= self._sizes[-1] and num_rows == sum(
            [span.samples + span.num_draft_tokens for span in step]
        )

    def replay(self, step: Step, x: Tensor) -> Tensor:
        """Runs the step on the hidden states `x`, with the smallest graph that has enough rows."""
        count = len(x)
        if count > len(step):
            step = [single for span in step for single in _single_rows(span)]
        at = bisect_left(self._sizes, count)
        self._inputs[at].refill(step + step[-1:] * (self._sizes[at] - count))
        self._hidden[at][:count] = x
        if count < self._sizes[at]:
            self._hidden[at][count:] = x[-1]
        return self._replays[at]()[:count].clone()  # The next replay overwrites the graph's output.


def _single_rows(span: RequestSpan) -> Step:
    """Splits a span with draft tokens into spans of one row, which share its page table.

    A layer stores every row's KV before any row attends, so each row sees the rows before it.
    """
    return [
        RequestSpan(span.request_id, at, at + 1, span.pages, True, span.aux_groups, span.slot)
        for at in range(span.start, span.stop)
    ]
