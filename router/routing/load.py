"""What a policy knows of a worker, and the claims that requests make on it."""

from dataclasses import dataclass, field
from itertools import count

from kvrelay.router.routing.kv_index import TIER_CREDITS, KVIndex
from kvrelay.router.routing.prompt import HashedPrompt, PageHashing

# Apart from its context, a stream costs a decode step about as much as this many tokens of context.
STREAM_TOKENS = 512
_MAX_TURNOVER_LEAD = 4.0

_turns = count()


@dataclass(eq=False)
class WorkerLoad:
    """Load is in tokens: on prefill those still to compute, on decode those that a step reads."""

    id: str
    role: str
    paging: PageHashing = field(default_factory=PageHashing)
    capacity_tokens: int = 1
    index: KVIndex = field(default_factory=KVIndex)
    requests: int = 0
    own_tokens: int = 0
    other_tokens: int = 0  # From other routers, as the worker last reported.
    last_turn: int = -1
    turnover: float | None = None  # How many times over we have filled its cache.

    @property
    def load_tokens(self) -> int:
        return self.own_tokens + self.other_tokens

    def missing_tokens(self, prompt: HashedPrompt) -> int:
        """What is left of the prompt after the credit for each tier."""
        overlap = self.index.overlap(prompt.hashes(self.paging))
        saved = sum(TIER_CREDITS[medium] * pages for medium, pages in overlap.items())
        return max(prompt.num_tokens - int(saved * self.paging.page_size), 0)


def turnover_floor(workers: list[WorkerLoad]) -> float:
    """What the turnovers of these workers are measured from. A newcomer starts there."""
    known = [worker.turnover for worker in workers if worker.turnover is not None] or [0.0]
    return max(min(known), max(known) - _MAX_TURNOVER_LEAD)


class LoadClaim:
    """One request's load on one worker. Nothing else changes `requests` or `own_tokens`."""

    def __init__(self, worker: WorkerLoad, prompt: HashedPrompt, rivals: list[WorkerLoad]) -> None:
        """`rivals` are those that the worker was picked from."""
        self.worker = worker
        self.missing_tokens = worker.missing_tokens(prompt)
        self.tokens = 0
        self._open = True
        # A restarted worker has a new index, which never expected these pages.
        self._index, self._hashes = worker.index, prompt.hashes(worker.paging)
        self._index.expect(self._hashes)
        worker.requests += 1
        worker.last_turn = next(_turns)
        floor = turnover_floor(rivals)
        for rival in rivals:
            rival.turnover = max(rival.turnover or 0, floor)
        self._fill(self.missing_tokens)
        is_prefill = worker.role == "prefill"
        self.resize(self.missing_tokens if is_prefill else prompt.num_tokens + STREAM_TOKENS)

    def resize(self, tokens: int) -> None:
        if self._open:
            self.worker.own_tokens += tokens - self.tokens
            self.tokens = tokens

    def release(self) -> None:
        """Gives the load back. It is safe to call this twice."""
        if self._open:
            self.resize(0)
            self.worker.requests -= 1
            self._open = False

    def forget_pages(self) -> None:
        """From now on only the worker's events give it credit for this prompt."""
        self._index.stop_expecting(self._hashes)
        self._hashes = []

    def withdraw(self) -> None:
        """For a worker that was picked, and then not needed."""
        if self._open:
            self._fill(-self.missing_tokens)
        self.release()
        self.forget_pages()

    def _fill(self, tokens: int) -> None:
        self.worker.turnover = (self.worker.turnover or 0) + tokens / self.worker.capacity_tokens
