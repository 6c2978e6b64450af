"""A step's batch, and the one function that says what each entry of it is."""

from dataclasses import dataclass
from enum import Enum, auto

from kvrelay.engine.request import Phase, Request
from kvrelay.engine.step import Place


class Kind(Enum):
    PREFILL = auto()  # Computes KV, and never samples.
    REPLAY = auto()  # Tokens that are known, attending as they did when they were decoded.
    CONTINUATION = auto()  # The token that prefill left out. It samples.
    DECODE = auto()  # The token that the last step sampled. It samples.


_SAMPLING_KINDS = (Kind.DECODE, Kind.CONTINUATION)


def classify(request: Request) -> Kind:
    """Goes by state, never by length: a prompt's last chunk may be one token long."""
    match request.phase:
        case Phase.DECODING:
            return Kind.DECODE
        case Phase.ADMITTED:
            return Kind.CONTINUATION
        case Phase.PREFILLING:
            return Kind.PREFILL
        case Phase.REPLAYING:
            return Kind.REPLAY
    raise RuntimeError(f"request {request.id} cannot run while it is {request.phase.name}")


@dataclass(eq=False, slots=True)  # Not frozen, which would make one five times as slow to build.
class Entry:
    """The tokens from `start` up to `stop` of one request."""

    request: Request
    kind: Kind
    start: int
    stop: int
    epoch: int = 0
    place: Place = None
    scores: bool = False  # A chunk of prefill whose logits are wanted.

    @property
    def is_void(self) -> bool:
        """Whether its request has ended or been retracted since."""
        return self.epoch != self.request.epoch

    @property
    def samples(self) -> bool:
        return self.kind in _SAMPLING_KINDS


Batch = list[Entry]
