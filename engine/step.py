"""A step as every rank of a worker sees it: plain data, with no tokens and no request objects.

The runner on the first rank makes a `Step` from the scheduler's output, and sends it to the other
ranks. The layers, the page tables and HiSparse read it.

A *step* is one run of the model on one batch, and a *row* is one token that it computes. Several
fields serve only *HiSparse*, which keeps all KV in host memory. At each layer its *selector* picks
the tokens to attend to, and their KV is swapped in to the request's hot buffer on the device.
"""

from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass(frozen=True)
class StagingPages:
    """The device pages in which a HiSparse worker prefills a request."""

    pages: list[int]
    is_new: bool  # If so, the request's cached prefix must first be copied in from the host pool.


@dataclass(frozen=True)
class HotBuffer:
    """The device pages of a request that a HiSparse worker is decoding."""

    row: int  # The buffer's row in the `HotSlotTable`. No other live buffer has the same row.
    serial: int  # New each time a request gets a buffer, so that a rank knows to clear the row.
    slots: list[int]  # Pages that cache recently selected KV.
    summaries: list[int]  # Pages that hold what the selector needs to score every earlier token.


HiSparsePages = StagingPages | HotBuffer | None


@dataclass(slots=True)
class RequestSpan:
    """One request's part of a step: its tokens from position `start` up to `stop`, a row each.

    Nobody changes a span's page tables. While a request's pages stay the same, its spans share
    the same list objects.
    """

    request_id: str
    start: int
    stop: int
    # Page table of the full-attention cache group. Placeholder ids if the model has no such group.
    pages: list[int]
    samples: bool = False  # Whether the last row before any draft tokens needs logits.
    # Page tables of the auxiliary (sliding-window and recurrent) cache groups, by name, with
    # `NO_PAGE` where a page is not kept. The recurrent layers read their state from the page of
    # token `start - 1`, and leave the new state in the page of token `stop - 1`.
    aux_groups: dict[str, list[int]] = field(default_factory=dict)
    slot: int = 0  # The request's row in the device's page tables. Unique within a step.
    needs_prompt_logprobs: bool = False  # Whether every row needs logits.
    staging: StagingPages | None = None  # Under HiSparse, for a prefill.
    hot_buffer: HotBuffer | None = None  # Under HiSparse, for a span that is not a prefill.
    num_draft_tokens: int = 0  # How many of the last rows are draft tokens. Each needs logits too.

    @property
    def num_rows(self) -> int:
        return self.stop - self.start


Step = list[RequestSpan]


class SwapStats(NamedTuple):
    """HiSparse's totals of selected KV: bytes found in a hot buffer, and bytes swapped in."""

    hit_bytes: int = 0
    swapped_bytes: int = 0
