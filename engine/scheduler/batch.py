"""A step's batch, and the one function that says what each entry of it is."""

from dataclasses import dataclass
from enum import Enum, auto

from kvrelay.engine.scheduler.request import Phase, Request
from kvrelay.engine.step import HiSparsePages


class ForwardMode(Enum):
    PREFILL = auto()  # Computes KV, and never samples.
    REPLAY = auto()  # Tokens that are known, attending as they did when they were decoded.
    CONTINUATION = auto()  # The token that prefill left out. It samples.
    DECODE = auto()  # The token that the last step sampled. It samples.


_SAMPLING_KINDS = (ForwardMode.DECODE, ForwardMode.CONTINUATION)


def classify(request: Request) -> ForwardMode:
    """Goes by state, never by length: a prompt's last chunk may be one token long."""
    match request.phase:
        case Phase.DECODING:
            return ForwardMode.DECODE
        case Phase.ADMITTED:
            return ForwardMode.CONTINUATION
        case Phase.PREFILLING:
            return ForwardMode.PREFILL
        case Phase.REPLAYING:
            return ForwardMode.REPLAY
    raise RuntimeError(f"request {request.id} cannot run while it is {request.phase.name}")


@dataclass(eq=False, slots=True)  # Not frozen, which would make one five times as slow to build.
class ScheduledRequest:
    """The tokens from `start` up to `stop` of one request."""

    request: Request
    kind: ForwardMode
    start: int
    stop: int
    epoch: int = 0
    place: HiSparsePages = None
    needs_prompt_logprobs: bool = False  # A chunk of prefill whose logits are wanted.

    @property
    def is_stale(self) -> bool:
        """Whether its request has ended or been retracted since."""
        return self.epoch != self.request.epoch

    @property
    def samples(self) -> bool:
        return self.kind in _SAMPLING_KINDS


Batch = list[ScheduledRequest]
