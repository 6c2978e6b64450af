"""Runs batches on the model, from its first rank. The scheduler's side knows only `Runner`."""

from collections import deque
from typing import Protocol

import torch
from torch import Tensor

from kvrelay.common.model_config import ModelConfig
from kvrelay.engine.batch import Batch, Entry
from kvrelay.engine.choosing import Chooser
from kvrelay.engine.models.decoder import Ends
from kvrelay.engine.paging import integers
from kvrelay.engine.request import NO_TOKEN
from kvrelay.engine.stage import Stage
from kvrelay.engine.step import HotBuffer, Span, Staging, Step


class Runner(Protocol):
    def launch(self, batch: Batch) -> None:
        """Has the batch's KV written into its pages."""

    def collect(self) -> list[int] | None:
        """Once the oldest batch is through every stage, a token for each entry that samples."""


class Followers(Protocol):
    """The other ranks."""

    def announce(self, step: Step) -> None: ...

    def pop_result(self) -> bytes | None:
        """What the last stage made of the oldest step, if it is another rank and has finished."""


class TorchRunner:
    def __init__(
        self,
        config: ModelConfig,
        ends: Ends,
        chooser: Chooser,
        stage: Stage,
        followers: Followers | None,
    ) -> None:
        self._head_flops = 2 * config.hidden_size * config.vocab_size
        self._ends = ends
        self._chooser = chooser
        self._stage = stage
        self._followers = followers
        self._launched: deque[Batch] = deque()
        self._own_results: deque[Tensor] = deque()

    @torch.inference_mode()
    def launch(self, batch: Batch) -> None:
        step = list(map(_span_of, batch))
        if self._followers:
            self._followers.announce(step)
        token_ids = [token for e in batch for token in e.request.tokens[e.start : e.stop]]
        hidden = self._stage.run(step, self._ends.embed(integers(token_ids, self._stage.device)))
        self._launched.append(batch)
        if self._stage.has_results:
            self._own_results.append(hidden)

    @torch.inference_mode()
    def collect(self) -> list[int] | None:
        if self._own_results:
            hidden = self._own_results.popleft()
        elif self._followers and (data := self._followers.pop_result()) is not None:
            hidden = self._stage.unpack(data)
        else:
            return None
        self._stage.pulse.beat(self._stage.allowance_s(len(hidden) * self._head_flops))
        batch, at, rows = self._launched.popleft(), 0, {}
        for entry in batch:
            count = entry.stop - entry.start if entry.scores else entry.samples
            if entry.scores and not entry.is_void:
                self._chooser.score_prompt(hidden[at : at + count], entry)
            elif entry.samples and not entry.is_void:
                rows[entry] = at
            at += count
        if len(rows) < len(hidden):
            hidden = hidden[list(rows.values())]
        chosen = self._chooser.choose(hidden, list(rows)) if rows else []
        tokens = dict(zip(rows, chosen, strict=True))
        return [tokens.get(entry, NO_TOKEN) for entry in batch if entry.samples]


def _span_of(entry: Entry) -> Span:
    request, place = entry.request, entry.place
    return Span(
        request.id,
        entry.start,
        entry.stop,
        request.table.pages,
        entry.samples,
        staging=place if isinstance(place, Staging) else None,
        hot=place if isinstance(place, HotBuffer) else None,
        scores=entry.scores,
    )
