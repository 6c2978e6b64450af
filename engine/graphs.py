"""Decode steps as CUDA graphs: one launch in place of hundreds."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from kvrelay.cache.layout import pages_for
from kvrelay.common.model_config import ModelConfig
from kvrelay.common.settings import EngineSettings
from kvrelay.engine.engine import EngineInfo
from kvrelay.engine.paging import integers
from kvrelay.engine.stage import Prepared, Stage
from kvrelay.engine.step import Span

Run = Callable[[], Tensor]
# Takes the runs, largest first. Gives for each one that does the same to the same tensors.
Capture = Callable[[list[Run]], list[Run]]

_SIZES = (1, 2, 4, *range(8, 64, 8), *range(64, 257, 32))


def can_capture(config: ModelConfig, settings: EngineSettings) -> bool:
    """Experts, selectors and the scan decide on the host what to launch, and ranks wait there."""
    return not (
        settings.disable_cuda_graph
        or settings.num_ranks > 1
        or settings.enable_hisparse
        or config.latent
        or config.mamba
    )


def capture_on_cuda(runs: list[Run]) -> list[Run]:
    def replay(graph: torch.cuda.CUDAGraph, out: Tensor) -> Tensor:
        graph.replay()
        return out

    memory, replays = torch.cuda.graph_pool_handle(), list[Run]()
    for run in runs:
        run()  # Triton compiles, and cuBLAS picks its kernels.
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), pool=memory):
            out = run()
        replays.append(partial(replay, graph, out))
    return replays


class DecodeGraphs:
    """A batch is padded to the next size with copies of its last row, which store the same KV."""

    @torch.inference_mode()
    def __init__(
        self,
        stage: Stage,
        embed: Callable[[Tensor], Tensor],
        info: EngineInfo,
        max_running: int,
        capture: Capture,
    ) -> None:
        """Page 0 of each pool must be free."""
        self._stage = stage
        self._sizes = _SIZES[: bisect_left(_SIZES, max_running) + 1]
        self._max_pages = pages_for(info.context_length, info.groups[0].page_size)
        span = Span("capture", 0, 1, [0], samples=True, sides={g.name: [0] for g in info.groups})
        self._inputs = [self._widened(stage.prepare([span] * size)) for size in self._sizes]
        self._embedded = [embed(integers([0] * size, stage.device)) for size in self._sizes]
        pairs = zip(self._inputs, self._embedded, strict=True)
        runs: list[Run] = [partial(stage.compute, *pair) for pair in pairs]
        self._replays = capture(runs[::-1])[::-1]
        stage.pulse.rest()

    def compute(self, prepared: Prepared, embedded: Tensor) -> Tensor:
        """As the stage's. The result lasts until the next call."""
        count = len(prepared.step)
        if count > self._sizes[-1] or not all(span.samples for span in prepared.step):
            return self._stage.compute(prepared, embedded)
        at = bisect_left(self._sizes, count)
        _fill(self._embedded[at], embedded)
        for kind, given in prepared.attention.items():
            fixed = self._inputs[at].attention[kind]
            _fill(fixed.lengths, given.lengths)
            _fill(fixed.page_tables[:, : given.page_tables.shape[1]], given.page_tables)
            _fill(fixed.cos, given.cos)
            _fill(fixed.sin, given.sin)
        return self._replays[at]()[:count]

    def _widened(self, prepared: Prepared) -> Prepared:
        shape = len(prepared.step), self._max_pages
        attention = {
            kind: replace(inputs, page_tables=inputs.page_tables.new_zeros(shape))
            for kind, inputs in prepared.attention.items()
        }
        return replace(prepared, attention=attention)


def _fill(fixed: Tensor, rows: Tensor) -> None:
    fixed[: len(rows)] = rows
    if len(rows) < len(fixed):
        fixed[len(rows) :] = rows[-1]
