"""Decides how many draft tokens each stream gets, from acceptance rates and `RowCost`.

A *stream* is a request that is decoding.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile

from kvrelay.engine.speculation.base import Drafter, DraftRequest
from kvrelay.engine.speculation.row_cost import RowCost, TimedStep

_DECAY = 0.8  # The weight that a request's earlier results keep with each new draft.
_TRIAL_TIME_SHARE = 0.01  # Trials may take this share of the steps' time.


@dataclass(slots=True)
class _Acceptance:
    """One request's recent counts of right and wrong draft tokens."""

    right: float = 1.0
    wrong: float = 0.5

    @property
    def rate(self) -> float:
        """A low estimate of the chance that a draft token is right, if the earlier ones are."""
        return self.right / (self.right + self.wrong + 0.5)

    def record(self, draft: list[int], sampled: list[int]) -> None:
        matches = [guess == token for guess, token in zip(draft, sampled, strict=False)]
        self.right = self.right * _DECAY + matches.count(True)
        self.wrong = self.wrong * _DECAY + matches.count(False)


def best_draft_length(acceptance_rate: float, row_cost: float, limit: int) -> int:
    """The draft length, up to `limit`, that gives the most tokens per second."""
    # A step's expected tokens; its time, where a step without drafts takes 1; and the chance that
    # one more draft token is accepted. That token is added only if it raises tokens / duration.
    tokens, duration, chance = 1.0, 1.0, acceptance_rate
    for length in range(limit):
        if chance * duration <= row_cost * tokens:
            return length
        tokens, duration, chance = tokens + chance, duration + row_cost, chance * acceptance_rate
    return limit


class Speculator:
    """Gets each step's drafts from a `Drafter`. The scheduler calls `plan`, and then `record`.

    A stream whose best draft length is 0 gets a *trial* now and then: a draft of one token, which
    no step verifies and which is only compared with the stream's next token. So drafting resumes
    when the text becomes predictable again.
    """

    def __init__(
        self,
        drafter: Drafter,
        max_draft_tokens: int,
        vocab_size: int,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self._drafter = drafter
        self._max_draft_tokens = max_draft_tokens
        self._vocab_size = vocab_size
        self._clock = clock
        self._row_cost = RowCost()
        self._acceptance = defaultdict[DraftRequest, _Acceptance](_Acceptance)
        # The last plan's drafts and trials, each with the position of its first token.
        self._guesses: dict[DraftRequest, tuple[int, list[int]]] = {}
        self._planned_at_s = 0.0
        self._trial_debt_s = 0.0  # Time that trials have taken beyond their share.

    def plan(self, requests: Sequence[DraftRequest], num_streams: int) -> list[list[int]]:
        """A draft, perhaps empty, for each of `requests`. The step has `num_streams` in all."""
        row_cost = self._row_cost.for_next_step(num_streams)
        lengths = {request: self._draft_length(request, row_cost) for request in requests}
        runs_trials = self._trial_debt_s <= 0 and not all(lengths.values())
        asked = [request for request in requests if lengths[request] or runs_trials]
        if asked:
            self._drafter.catch_up(asked)
        self._planned_at_s = self._clock()
        proposed = self._drafter.propose(asked, [lengths[r] or 1 for r in asked]) if asked else []
        if runs_trials:
            now_s = self._clock()
            self._trial_debt_s = now_s - self._planned_at_s
            if not any(lengths.values()):  # Trials alone must not make a plain step look slow.
                self._planned_at_s = now_s
        drafts = {r: draft for r, draft in zip(asked, proposed, strict=True) if draft}
        self._guesses = {request: (len(request.tokens), draft) for request, draft in drafts.items()}
        return [self._usable(r, drafts[r][: lengths[r]]) if r in drafts else [] for r in requests]

    def record(self, num_streams: int, num_draft_tokens: int, *, has_prefill: bool) -> None:
        """Updates the row cost and acceptance rates. Call once the requests have the new tokens."""
        seconds = self._clock() - self._planned_at_s
        self._trial_debt_s -= seconds * _TRIAL_TIME_SHARE
        if not has_prefill:
            self._row_cost.record(TimedStep(num_streams, num_draft_tokens, seconds))
        for request, (position, draft) in self._guesses.items():
            self._acceptance[request].record(draft, request.tokens[position:])
        self._guesses = {}

    def release(self, request: DraftRequest) -> None:
        """Forgets a request that has ended or been retracted."""
        self._acceptance.pop(request, None)
        self._guesses.pop(request, None)
        self._drafter.release(request)

    def _draft_length(self, request: DraftRequest, row_cost: float) -> int:
        assert request.sampling_params
        max_length = request.num_prompt_tokens + request.sampling_params.max_new_tokens
        # A step gives one token more than the draft tokens that it accepts.
        limit = min(self._max_draft_tokens, max_length - len(request.tokens) - 1)
        return best_draft_length(self._acceptance[request].rate, row_cost, limit)

    def _usable(self, request: DraftRequest, draft: list[int]) -> list[int]:
        """The draft, cut before its first stop token or token outside the model's vocabulary."""
        assert request.sampling_params
        stops = request.sampling_params.stop_token_ids
        return list(takewhile(lambda t: 0 <= t < self._vocab_size and t not in stops, draft))
