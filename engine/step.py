"""A batch as every rank sees it: plain data, with no requests and no tokens."""

from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass(frozen=True)
class StagingPages:
    """Device pages in which a HiSparse worker prefills."""

    pages: list[int]
    is_new: bool  # They do not hold the cached prefix yet.


@dataclass(frozen=True)
class HotBuffer:
    """A request's pages in the device pool of a HiSparse worker."""

    row: int  # No two buffers have the same at one time.
    serial: int  # New at each admission, so that no rank trusts what the slots held before.
    slots: list[int]
    summaries: list[int]


HiSparsePages = StagingPages | HotBuffer | None


@dataclass(slots=True)
class RequestSpan:
    """One request's rows in a step. Its lists are the scheduler's: read them during the launch."""

    request_id: str
    start: int
    stop: int
    pages: list[int]  # Of the group that keeps every page. Without one, they are mere numbers.
    samples: bool = False
    staging: StagingPages | None = None
    hot: HotBuffer | None = None
    needs_prompt_logprobs: bool = False  # Every row needs its logits, for the logprobs of a prompt.
    # By side group, a page for each of the sequence's up to `stop`, or `NO_PAGE`. A recurrent span
    # reads its state from the page of token `start - 1`, and leaves it in that of `stop - 1`.
    aux_groups: dict[str, list[int]] = field(default_factory=dict)
    slot: int = 0  # The request's row in the device's page tables. Unique within a step.

    @property
    def num_rows(self) -> int:
        return self.stop - self.start


Step = list[RequestSpan]


class SwapStats(NamedTuple):
    """Bytes of selected KV that were in a hot buffer, and that had to be swapped in."""

    hit_bytes: int = 0
    swapped_bytes: int = 0
