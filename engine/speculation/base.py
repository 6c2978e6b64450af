"""The contract between the scheduler and a drafter. This module does not import torch.

A *draft* is a guess at the tokens that a request will sample next. A draft changes only how fast
the output comes, never the output, so a drafter may be wrong or propose nothing.
"""

from collections.abc import Sequence
from typing import Protocol

from kvrelay.engine.sampling.params import SamplingParams


class DraftRequest(Protocol):
    """What a drafter may read of a decoding request. A drafter may key its state by the object."""

    @property
    def tokens(self) -> list[int]:
        """The prompt, then the outputs. The list only grows, and a drafter must not change it."""

    @property
    def num_prompt_tokens(self) -> int: ...

    @property
    def sampling_params(self) -> SamplingParams | None:
        """Never None for a request that a drafter sees."""


class Drafter(Protocol):
    """Proposes drafts. The worker's loop calls it between steps, so every call must be short."""

    def catch_up(self, requests: Sequence[DraftRequest]) -> None:
        """Does a bounded amount of work towards drafting for `requests`, such as reading prompts.

        The `Speculator` calls this before `propose`, with the same requests, and does not count the
        time as a cost of drafting. So leave the few tokens of the latest steps for `propose` to
        read: that work recurs at every step, and must be counted.
        """

    def propose(self, requests: Sequence[DraftRequest], limits: Sequence[int]) -> list[list[int]]:
        """Returns for each request up to its limit of tokens, to follow the request's `tokens`.

        Every limit is at least 1. A request for which `catch_up` has more to do gets no tokens. A
        request may have gained any number of tokens since it was last passed. The time that this
        call takes is measured, and counts against longer drafts.
        """

    def release(self, request: DraftRequest) -> None:
        """Forgets a request that has ended or been retracted. The request may be unknown."""
