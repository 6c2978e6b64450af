"""A request of the trace on its way through a simulated cluster, and its part on one worker."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from kvrelay.drills.load.traces import TraceRequest
from kvrelay.drills.simulator.worker.cache import HeldBlocks
from kvrelay.router.routing.load import LoadClaim
from kvrelay.router.routing.prompt import HashedPrompt


@dataclass(eq=False, slots=True)
class SimulatedRequest:
    """A request as the router follows it, and the times that are measured for it."""

    recorded: TraceRequest
    arrival_s: float
    # What a worker must have the KV of before it can generate. After a request has been handed
    # back, that includes the output so far.
    prompt: HashedPrompt
    # By role: the load that the router counts for this request on the worker that it chose.
    claims: dict[str, LoadClaim] = field(default_factory=dict)
    found_blocks: int | None = None  # Leading blocks that were cached where the prompt first ran.
    num_outputs: int = 0
    first_token_s: float = 0
    last_token_s: float = 0
    longest_gap_s: float = 0

    def end_claim(self, role: str) -> None:
        """Tell the router that the request's work on its worker of this role is over, if any."""
        if claim := self.claims.pop(role, None):
            claim.release()
            # From now on, the router learns of the prompt's cached pages only from KV events.
            claim.stop_expecting_pages()


@dataclass(eq=False, slots=True)
class SimulatedJob:
    """A request on one worker, with what the scheduling policy reads of it (`Schedulable`)."""

    request: SimulatedRequest
    arrival_s: float
    has_output: bool
    # The tokens that need pages when the job starts: the prompt, and on decode the output too.
    num_tokens_at_start: int
    prompt_tokens: int
    # The prompt's leading tokens that need no more compute here. Until the job starts, a guess.
    num_computed: int
    has_remote_kv: bool  # A prefill worker has computed the prompt.
    # The policy shares fairly between groups, which are API requests. Each job here is its own.
    group: Hashable = field(default_factory=object)
    team: str = ""
    priority: int = 0
    can_resume: bool = False  # The simulator does not retract.
    held: HeldBlocks | None = None  # On a decode worker, once the job has started.

    @property
    def prompt_left(self) -> tuple[int, int]:
        return self.num_computed, self.prompt_tokens

    @property
    def num_pages(self) -> int:
        return len(self.held.prompt) + self.held.num_spare if self.held else 0
