"""Runs batches on the model, from its first rank. The scheduler's side knows only `Runner`."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from kvrelay.common.background import Background
from kvrelay.common.model_config import ModelConfig
from kvrelay.engine.batch import Batch, Entry
from kvrelay.engine.choosing import Chooser
from kvrelay.engine.models.decoder import Ends
from kvrelay.engine.paging import integers
from kvrelay.engine.request import NO_TOKEN
from kvrelay.engine.stage import Prepared, Stage
from kvrelay.engine.step import HotBuffer, Span, Staging, Step
from kvrelay.engine.tiers.crew import OtherMovers


class Runner(Protocol):
    def launch(self, batch: Batch) -> None:
        """Has the batch's KV written into its pages."""

    def collect(self) -> list[int] | None:
        """Once the oldest batch is through every stage, a token for each entry that samples."""


class Followers(OtherMovers, Protocol):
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
        compute: Callable[[Prepared, Tensor], Tensor],
        *,
        overlaps: bool,
    ) -> None:
        """`compute` is the stage's, or one that replays graphs of it.

        If it `overlaps`, a batch runs on a thread of its own, and `collect` waits for it.
        """
        self._head_flops = 2 * config.hidden_size * config.vocab_size
        self._ends = ends
        self._chooser = chooser
        self._stage = stage
        self._followers = followers
        self._compute = compute
        self._thread = Background("kv-step") if overlaps else None
        self._prepared: Prepared | None = None
        self._launched: deque[Batch] = deque()
        self._own_results: deque[Callable[[], Tensor]] = deque()

    def prepare(self, batch: Batch) -> None:
        """All of the next launch that does not need the tokens."""
        self._prepared = self._stage.prepare(list(map(_span_of, batch)))

    def launch(self, batch: Batch) -> None:
        if not self._thread:
            self.prepare(batch)
        assert self._prepared
        if self._followers:
            self._followers.announce(self._prepared.step)
        run = partial(self._run, self._prepared, [t for entry in batch for t in _tokens_of(entry)])
        self._launched.append(batch)
        if self._thread:
            self._own_results.append(self._thread.submit(run).result)
            return
        hidden = run()
        if self._stage.has_results:
            self._own_results.append(lambda: hidden)

    def settle(self) -> None:
        """Waits until no batch runs beside the loop. The pulse is that wait's deadline."""
        for result in self._own_results:
            result()

    @torch.inference_mode()
    def _run(self, prepared: Prepared, token_ids: list[int]) -> Tensor:
        hidden = self._compute(prepared, self._ends.embed(integers(token_ids, self._stage.device)))
        if hidden.is_cuda:  # A transfer that is ordered next must not overtake these kernels.
            torch.cuda.current_stream().synchronize()
        return hidden

    @torch.inference_mode()
    def collect(self) -> list[int] | None:
        if self._own_results:
            hidden = self._own_results.popleft()()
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


def _tokens_of(entry: Entry) -> list[int]:
    """An entry that was prepared ahead may have lost its request, and never get its token."""
    return entry.request.tokens[entry.start : entry.stop] or [0]


def _span_of(entry: Entry) -> Span:
    request, place = entry.request, entry.place
    return Span(
        request.id,
        entry.start,
        entry.stop,
        list(request.table.pages),
        entry.samples,
        staging=place if isinstance(place, Staging) else None,
        hot=place if isinstance(place, HotBuffer) else None,
        scores=entry.scores,
        sides={name: list(pages) for name, pages in request.table.sides.items()},
    )
