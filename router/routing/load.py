"""What a routing policy knows of a worker, and the load that each request puts on it.

A worker's *turnover* is the tokens of the cache misses that this router has sent to it, divided by
its cache's size. A cache with a higher turnover than the others evicts its pages sooner.
"""

from dataclasses import dataclass, field
from itertools import count

from kvrelay.common.pacing import WorkerPacing
from kvrelay.router.routing.kv_index import TIER_CREDITS, KVIndex
from kvrelay.router.routing.prompt import HashedPrompt, PageHashing
from kvrelay.router.routing.prompt_queue import PromptQueue, QueuedPrompt

# A stream's fixed cost in a decode step equals that of about this many tokens of context.
STREAM_TOKENS = 512
# The baseline of turnovers is at most this far below the highest turnover.
_MAX_TURNOVER_LEAD = 4.0

_turns = count()  # Numbers the picks of workers in order, for `WorkerLoad.last_turn`.


@dataclass(eq=False)
class WorkerLoad:
    """One worker as a routing policy sees it: its load and its cached pages.

    Load is in tokens. On a prefill worker it counts the tokens still to compute, and on a decode
    worker the tokens of context that each step reads.
    """

    id: str
    role: str
    hashing: PageHashing = field(default_factory=PageHashing)
    capacity_tokens: int = 1  # The size of its cache.
    index: KVIndex = field(default_factory=KVIndex)
    num_requests: int = 0
    own_tokens: int = 0  # The load from this router.
    other_tokens: int = 0  # The load from other routers, as the worker last reported it.
    last_turn: int = -1  # Highest for the worker that was picked most recently.
    # How many times over this router's cache misses have filled the worker's cache.
    # None until the worker has been a candidate.
    turnover: float | None = None
    pacing: WorkerPacing = field(default_factory=WorkerPacing)  # As the worker last reported it.
    prompt_queue: PromptQueue = field(default_factory=PromptQueue)

    @property
    def load_tokens(self) -> int:
        return self.own_tokens + self.other_tokens

    def missing_tokens(self, prompt: HashedPrompt) -> int:
        """The prompt's uncached tokens. A token in a slower tier counts as partly missing."""
        overlap = self.index.overlap(prompt.hashes(self.hashing))
        saved_pages = sum(TIER_CREDITS[medium] * pages for medium, pages in overlap.items())
        return max(prompt.num_tokens - int(saved_pages * self.hashing.page_size), 0)


def turnover_floor(workers: list[WorkerLoad]) -> float:
    """The baseline against which these workers' turnovers are compared.

    A new worker starts at the baseline, so that it does not draw all traffic until it catches up.
    """
    known = [worker.turnover for worker in workers if worker.turnover is not None] or [0.0]
    return max(min(known), max(known) - _MAX_TURNOVER_LEAD)


class LoadClaim:
    """One request's load on one worker, counted from the moment that the worker is picked.

    Only claims change a worker's `num_requests` and `own_tokens`. A claim also makes the worker's
    index count the prompt's pages as cached, so that requests with the same prefix go to the same
    worker.
    """

    def __init__(
        self, worker: WorkerLoad, prompt: HashedPrompt, candidates: list[WorkerLoad]
    ) -> None:
        """`candidates` are the workers from which `worker` was picked."""
        self.worker = worker
        self.missing_tokens = worker.missing_tokens(prompt)
        self.tokens = 0
        self._is_active = True
        self._prompt_tokens = prompt.num_tokens
        self._queued_prompt: QueuedPrompt | None = None
        # Remember the index itself, because a restart gives the worker a new index, in which these
        # pages were never counted.
        self._index, self.page_hashes = worker.index, prompt.hashes(worker.hashing)
        self._index.expect(self.page_hashes)
        worker.num_requests += 1
        worker.last_turn = next(_turns)
        floor = turnover_floor(candidates)
        for candidate in candidates:
            candidate.turnover = max(candidate.turnover or 0, floor)
        self._add_turnover(self.missing_tokens)
        is_prefill = worker.role == "prefill"
        self.resize(self.missing_tokens if is_prefill else prompt.num_tokens + STREAM_TOKENS)

    def resize(self, tokens: int) -> None:
        """Set the claim's load, as a prefill advances or a stream grows."""
        if self._is_active:
            self.worker.own_tokens += tokens - self.tokens
            self.tokens = tokens

    def queue_prompt(self, priority: int, now_s: float) -> None:
        """Record that this worker is to compute the prompt's missing tokens."""
        stop = self._prompt_tokens
        self._queued_prompt = QueuedPrompt(stop - self.missing_tokens, stop, priority, now_s)
        self.worker.prompt_queue.add(self._queued_prompt)

    def note_prompt_progress(self, tokens_to_go: int, now_s: float) -> None:
        """Record how much of the prompt is left, if this worker computes the prompt."""
        if self._queued_prompt:
            self.worker.prompt_queue.note_progress(self._queued_prompt, tokens_to_go, now_s)

    def unqueue_prompt(self) -> None:
        """Undo `queue_prompt`."""
        if self._queued_prompt:
            self.worker.prompt_queue.remove(self._queued_prompt)
            self._queued_prompt = None

    def release(self) -> None:
        """Take the load off the worker. A second call does nothing."""
        if self._is_active:
            self.resize(0)
            self.unqueue_prompt()
            self.worker.num_requests -= 1
            self._is_active = False

    def stop_expecting_pages(self) -> None:
        """Stop assuming that the worker has the prompt's pages. Only its KV events count now."""
        self._index.stop_expecting(self.page_hashes)
        self.page_hashes = []

    def withdraw(self) -> None:
        """Undo the whole claim, for a worker that was picked but never got the job."""
        if self._is_active:
            self._add_turnover(-self.missing_tokens)
        self.release()
        self.stop_expecting_pages()

    def _add_turnover(self, tokens: int) -> None:
        self.worker.turnover = (self.worker.turnover or 0) + tokens / self.worker.capacity_tokens
