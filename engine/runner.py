"""Runs a batch on the model. The scheduler's side knows only `Runner`."""

from functools import partial
from itertools import accumulate
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from kvrelay.common.pulse import Pulse
from kvrelay.engine.batch import Batch
from kvrelay.engine.kernels.base import AttentionInputs, Kernels
from kvrelay.engine.model import Transformer
from kvrelay.engine.penalties import penalize
from kvrelay.engine.pool import KVPool
from kvrelay.engine.rope import Rope
from kvrelay.engine.sampler import sample

# Operations per second that even a slow or crowded device reaches.
_SLOWEST_FLOPS = {"cpu": 5e9, "cuda": 5e12}


class Runner(Protocol):
    def forward(self, batch: Batch) -> list[int]:
        """Writes the batch's KV into its pages. Returns a token for each entry that samples."""


class TorchRunner:
    def __init__(self, model: Transformer, kernels: Kernels, pool: KVPool, pulse: Pulse) -> None:
        self._pulse = pulse
        self._model = model
        self._kernels = kernels
        self._pool = pool
        self._device = pool.tensor.device
        self._rope = Rope(model.config.rope, model.config.head_dim, self._device)

    @torch.inference_mode()
    def forward(self, batch: Batch) -> list[int]:
        starts = [0, *accumulate(entry.stop - entry.start for entry in batch)]
        token_ids = [token for e in batch for token in e.request.tokens[e.start : e.stop]]
        rows = [end - 1 for entry, end in zip(batch, starts[1:], strict=True) if entry.samples]
        beat = partial(self._pulse.beat, self._allowance_s(batch))
        beat()
        attention = self._kernels.attention(self._attention_inputs(batch, starts))
        logits = self._model.forward(self._integers(token_ids), attention, rows, beat)
        if logits is None:
            return []
        sampling = [entry for entry in batch if entry.samples]
        generations = [e.request.generation for e in sampling if e.request.generation]
        logits = penalize(logits, [entry.request for entry in sampling])
        return sample(logits, generations, [entry.stop for entry in sampling])

    def _allowance_s(self, batch: Batch) -> float:
        """How long one layer of this batch and the output head may honestly take."""
        config = self._model.config
        width = config.num_heads * config.head_dim
        weights = config.hidden_size * (4 * width + 3 * config.intermediate_size)
        flops = sum((e.stop - e.start) * (2 * weights + 4 * width * e.stop) for e in batch)
        if self._device.type == "cuda":
            flops *= config.num_layers  # Layers are only queued. The wait for all comes at the end.
        flops += sum(e.samples for e in batch) * 2 * config.hidden_size * config.vocab_size
        return flops / _SLOWEST_FLOPS[self._device.type]

    def _attention_inputs(self, batch: Batch, starts: list[int]) -> AttentionInputs:
        tables = [entry.request.table.pages for entry in batch]
        page_tables = np.zeros((len(tables), max(map(len, tables))), dtype=np.int32)
        for row, pages in zip(page_tables, tables, strict=True):
            row[: len(pages)] = pages
        self._pool.prepare(int(page_tables.max()))
        cos, sin = self._rope(self._integers([p for e in batch for p in range(e.start, e.stop)]))
        return AttentionInputs(
            pool=self._pool.tensor,
            group=self._pool.group,
            num_heads=self._model.config.num_heads,
            query_starts=self._integers(starts),
            lengths=self._integers([entry.stop for entry in batch]),
            page_tables=torch.from_numpy(page_tables).to(self._device),
            cos=cos,
            sin=sin,
            max_query_rows=max(entry.stop - entry.start for entry in batch),
        )

    def _integers(self, values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self._device)
