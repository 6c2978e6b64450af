"""The scheduler's record of a step, and `classify`, which says what a request does in a step."""

from dataclasses import dataclass
from enum import Enum, auto

from kvrelay.engine.scheduler.request import Phase, Request
from kvrelay.engine.step import HiSparsePages


class ForwardMode(Enum):
    """What a step does for one request. One step may mix all the modes."""

    PREFILL = auto()  # Computes the KV of a chunk of known tokens. It never samples.
    # Recomputes the KV of earlier outputs, when a request resumes under HiSparse's lossy sparse
    # attention. A prefill attends to every token, and so would give different KV than decoding did.
    # It never samples.
    REPLAY = auto()
    CONTINUATION = auto()  # Computes the last known token, which prefill leaves out, and samples.
    DECODE = auto()  # Computes the token that the step before sampled, and samples.
    # Like DECODE, but also computes the request's draft tokens, and samples after each one that
    # turns out to be right.
    VERIFY = auto()


SAMPLING_MODES = (ForwardMode.DECODE, ForwardMode.CONTINUATION, ForwardMode.VERIFY)
# The commonest phase comes first. A dict would be slower, because hashing an enum runs Python code.
_MODE_OF_PHASE = (
    (Phase.DECODING, ForwardMode.DECODE),
    (Phase.ADMITTED, ForwardMode.CONTINUATION),
    (Phase.PREFILLING, ForwardMode.PREFILL),
    (Phase.REPLAYING, ForwardMode.REPLAY),
)


def classify(request: Request) -> ForwardMode:
    """The mode of the request's next step.

    The mode follows from the request's state and never from a number of tokens: the last chunk of
    a prompt may be one token long, and is still a prefill.
    """
    if request.draft:
        return ForwardMode.VERIFY
    for phase, mode in _MODE_OF_PHASE:
        if request.phase is phase:
            return mode
    raise RuntimeError(f"request {request.id} cannot run while it is {request.phase.name}")


@dataclass(eq=False, slots=True)  # A frozen dataclass would be five times as slow to build.
class ScheduledRequest:
    """One request's part of a step: its tokens from `start` up to `stop`.

    The scheduler keeps it while the step runs, and returns it to the worker's prefill or decode
    loop when the step has completed. The model runner never sees it.
    """

    request: Request
    mode: ForwardMode
    start: int
    stop: int
    samples: bool  # Whether the step samples a token for the request.
    epoch: int  # `Request.epoch` when the step was scheduled. See `is_stale`.
    hisparse_pages: HiSparsePages = None
    needs_prompt_logprobs: bool = False  # For a chunk of prefill whose logprobs are wanted.

    @property
    def is_stale(self) -> bool:
        """Whether the request has since ended or been retracted, so its result must be dropped."""
        return self.epoch != self.request.epoch


Batch = list[ScheduledRequest]
