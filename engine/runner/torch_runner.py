"""The `Runner` for torch, on a worker's first rank.

On a GPU, `launch` only queues kernels, and the host waits for the tokens in `collect`. The
overlapped loop gives the GPU this order of work:

    layers of batch 1 | sampling of batch 1 | layers of batch 2 | sampling of batch 2 | ...

Batch 2 takes its input tokens from batch 1's sampler on the device. While batch 2's layers run, the
host receives batch 1's tokens and advances the grammars, in time to queue batch 2's sampling.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from kvrelay.cache.tier_moves import FollowerMovers
from kvrelay.common.model.config import ModelConfig
from kvrelay.engine.device.copies import mark_queue, upload, upload_int32
from kvrelay.engine.layers.decoder import EmbeddingAndHead
from kvrelay.engine.runner.stage import PipelineStage
from kvrelay.engine.sampling.base import SampledTokens, Sampler
from kvrelay.engine.sampling.logprobs import score_prompt
from kvrelay.engine.scheduler.batch import Batch, ScheduledRequest
from kvrelay.engine.scheduler.request import NO_TOKEN, Request
from kvrelay.engine.scheduler.slots import RequestSlots
from kvrelay.engine.step import HotBuffer, RequestSpan, StagingPages, Step


class FollowerRanks(FollowerMovers, Protocol):
    """The worker's other ranks."""

    def announce(self, step: Step) -> None: ...

    def pop_result(self) -> bytes | None:
        """The oldest step's hidden states from the last pipeline stage, once they have come."""


@dataclass
class _LaunchedBatch:
    batch: Batch
    hidden: Tensor | None  # The rows that need logits. None until another rank has sent them.
    # The rest is set when the batch's sampling is queued.
    wait: Callable[[], None] | None = None
    sampled: SampledTokens | None = None
    rows: dict[Request, int] = field(default_factory=dict)  # Each request's row in `sampled`.


class TorchRunner:
    def __init__(
        self,
        config: ModelConfig,
        embedding_and_head: EmbeddingAndHead,
        sampler: Sampler,
        stage: PipelineStage,
        followers: FollowerRanks | None,
        max_batch: int,
    ) -> None:
        self._head_flops = 2 * config.hidden_size * config.vocab_size
        self._embedding_and_head = embedding_and_head
        self._sampler = sampler
        self._stage = stage
        self._followers = followers
        self._slots = RequestSlots(max_batch)
        self._launched: deque[_LaunchedBatch] = deque()

    @torch.inference_mode()
    def launch(self, batch: Batch) -> None:
        if self._launched and self._stage.has_results:
            self._queue_sampling(self._launched[-1])
        slots, _ = self._slots.assign([entry.request for entry in batch])
        step = list(map(span_of, batch, slots))
        if self._followers:
            self._followers.announce(step)
        hidden = self._stage.launch(step, self._embedding_and_head.embed(self._token_ids(batch)))
        self._launched.append(_LaunchedBatch(batch, hidden if self._stage.has_results else None))

    @torch.inference_mode()
    def collect(self) -> list[int] | None:
        oldest = self._launched[0]
        if oldest.hidden is None:
            assert self._followers
            if (data := self._followers.pop_result()) is None:
                return None
            oldest.hidden = self._stage.unpack(data)
        self._queue_sampling(oldest)()
        self._launched.popleft()
        tokens, rows = oldest.sampled.read() if oldest.sampled else [], oldest.rows
        if len(tokens) == len(oldest.batch):
            return tokens
        requests = [entry.request for entry in oldest.batch if entry.samples]
        return [tokens[rows[request]] if request in rows else NO_TOKEN for request in requests]

    def settle(self) -> None:
        """Waits until no launched batch can still read or write a page."""
        if self._launched:
            self._stage.watchdog.beat(self._stage.queued_allowance_s())
            mark_queue(self._stage.device)()

    def _token_ids(self, batch: Batch) -> Tensor:
        """int32, for each row. Tokens that are still being sampled are filled in on the device."""
        known: list[int] = []
        unknown_rows, sampled_rows = [], []
        for entry in batch:
            tokens = entry.request.tokens
            if entry.stop <= len(tokens):
                known += tokens[entry.start : entry.stop]
            else:
                unknown_rows.append(len(known))
                sampled_rows.append(self._launched[-1].rows[entry.request])
                known.append(0)
        token_ids = upload_int32(known, self._stage.device)
        if unknown_rows:
            sampled = self._launched[-1].sampled
            assert sampled is not None
            targets, sources = upload(np.array([unknown_rows, sampled_rows]), token_ids.device)
            # A request that gets `NO_TOKEN` ends, so any valid token will do for its row.
            token_ids.index_copy_(0, targets, sampled.tokens.index_select(0, sources).clamp_(min=0))
        return token_ids

    def _queue_sampling(self, launched: _LaunchedBatch) -> Callable[[], None]:
        """Queues the batch's sampling unless it is queued. Returns a function that waits for it."""
        stage, hidden = self._stage, launched.hidden
        assert hidden is not None
        head_s = stage.allowance_s(len(hidden) * self._head_flops)
        stage.watchdog.beat(head_s + stage.queued_allowance_s())
        if launched.wait:
            return launched.wait
        at, hidden_rows = 0, list[int]()
        for entry in launched.batch:
            if entry.needs_prompt_logprobs:
                if not entry.is_stale:
                    score_prompt(self._embedding_and_head.logits, hidden[at:], entry)
                at += entry.stop - entry.start
            elif entry.samples:
                if not entry.is_stale:
                    launched.rows[entry.request] = len(hidden_rows)
                    hidden_rows.append(at)
                at += 1
        if hidden_rows:
            if len(hidden_rows) < at:
                hidden = hidden.index_select(0, upload_int32(hidden_rows, stage.device))
            launched.sampled = self._sampler.sample(
                self._embedding_and_head.logits(hidden), list(launched.rows)
            )
        launched.wait = mark_queue(stage.device)
        return launched.wait


def span_of(entry: ScheduledRequest, slot: int) -> RequestSpan:
    request, place = entry.request, entry.hisparse_pages
    return RequestSpan(
        request.id,
        entry.start,
        entry.stop,
        request.table.pages,
        entry.samples,
        place if isinstance(place, StagingPages) else None,
        place if isinstance(place, HotBuffer) else None,
        entry.needs_prompt_logprobs,
        request.table.aux_groups,
        slot,
    )
