"""What a decode worker knows about each of its requests: one record, which is in one phase.

A request's KV either is computed on this worker, or comes from a prefill worker through a
*transfer*. Prefill starts a transfer with an *invitation*, a message that asks decode to reserve
pages for the KV.
"""

from concurrent.futures import Future
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from kvrelay.decode.stream import OutputStream
from kvrelay.engine.scheduler.request import Request
from kvrelay.engine.structured_output.matcher import GrammarMatcher
from kvrelay.transfer.ranks.transfer import Transfer
from kvrelay.worker.role import JobCall


class DecodePhase(Enum):
    """What the decode role has to do next for a request.

    A request goes down this list, and skips the phases that do not apply to it. The scheduler's
    own `Phase` is a separate matter: it says which pages a request holds, and what it computes.
    """

    COMPILING_GRAMMAR = auto()  # Waits for its grammar's matcher. Has no transfer and no page.
    CHECKING_STORAGE = auto()  # Waits to hear whether the storage tier still has its prefix.
    ACCEPTING = auto()  # The source of its KV is chosen, and the router has yet to be told.
    AWAITING_INVITATION = auto()  # Its transfer is open, and prefill has yet to invite it.
    AWAITING_KV = auto()  # Waits for the scheduler to reserve its pages, and then for the KV.
    SCHEDULED = auto()  # Left to the scheduler: queued, prefilling locally or decoding.
    # Waits for its grammar to consume its newest token, and to compute which tokens may follow.
    # Then the request is SCHEDULED again.
    AWAITING_MASK = auto()


class PendingMatcher(NamedTuple):
    """A grammar matcher that is being compiled in the background."""

    future: Future[GrammarMatcher]
    grammar_digest: bytes  # SHA-256 of the grammar's text, which is quick to compare in every step.
    since_s: float  # When the request began to wait.


@dataclass(eq=False)
class DecodeRecord:
    """All the decode role's state for one request."""

    call: JobCall
    request: Request
    output: OutputStream
    phase: DecodePhase = DecodePhase.ACCEPTING  # Only `DecodeRecords` sets this.
    pending_matcher: PendingMatcher | None = None  # Set while COMPILING_GRAMMAR.
    transfer: Transfer | None = None  # Set while the request awaits or receives KV from prefill.


class DecodeRecords:
    """A decode worker's records, indexed by call, by request and by phase.

    The index by phase lets a step visit only the requests that wait for something, so that the
    role's polling does not grow with the number of running streams.
    """

    def __init__(self) -> None:
        self._by_call: dict[JobCall, DecodeRecord] = {}
        self._by_request: dict[Request, DecodeRecord] = {}
        # Each inner dict is an ordered set.
        self._by_phase: dict[DecodePhase, dict[DecodeRecord, None]] = {
            phase: {} for phase in DecodePhase
        }

    def __len__(self) -> int:
        return len(self._by_call)

    def __getitem__(self, request: Request) -> DecodeRecord:
        return self._by_request[request]

    def find(self, call: JobCall) -> DecodeRecord | None:
        return self._by_call.get(call)

    def in_phase(self, *phases: DecodePhase) -> list[DecodeRecord]:
        """A new list of the records in these phases, in the order in which they entered each."""
        return [record for phase in phases for record in self._by_phase[phase]]

    def add(self, record: DecodeRecord, phase: DecodePhase) -> None:
        self._by_call[record.call] = self._by_request[record.request] = record
        record.phase = phase
        self._by_phase[phase][record] = None

    def set_phase(self, record: DecodeRecord, phase: DecodePhase) -> None:
        del self._by_phase[record.phase][record]
        record.phase = phase
        self._by_phase[phase][record] = None

    def remove(self, record: DecodeRecord) -> None:
        del self._by_call[record.call]
        del self._by_request[record.request]
        del self._by_phase[record.phase][record]
