"""A snapshot of a worker's step costs and step sizes, from which it and its routers predict TTFT.

A *stream* is a request that is generating. A *step* computes one token of each stream, and some
*chunks* of prompts.
"""

import math
from dataclasses import dataclass, field

from kvrelay.common.step_costs import StepCosts


@dataclass(frozen=True)
class WorkerPacing:
    """A worker's step costs, targets and step sizes. The fields mirror `Pacing` in worker.proto."""

    costs: StepCosts = field(default_factory=StepCosts)  # As the worker has measured them.
    # The targets in force: those of the flags, or else the defaults that follow from `costs`.
    ttft_target_s: float = 0.0
    itl_target_s: float = 0.0
    streams_s: float = 0.0  # The time of a step of the running streams alone. 0 without streams.
    chunks_s: float = (
        0.0  # The time that chunks may add to `streams_s`, if their size is not fixed.
    )
    chunk_size: int = 0  # The most prompt tokens in a step.
    chunk_size_is_fixed: bool = False  # The worker was given --chunked-prefill-size.
    local_prefill_is_fixed: bool = False  # The worker was given --max-local-prefill-tokens.
    # An id that is the same on CPU workers that share one machine's cores. Empty on other workers.
    shared_cores: str = ""

    @property
    def first_token_step_s(self) -> float:
        """The time of the step that samples a first token, with other prompts' chunks in it."""
        return self.streams_s + self.chunks_s

    def prompt_s(self, start: int, stop: int) -> float:
        """The time to prefill positions `start` to `stop`, with no other prompt on the worker.

        The time includes the running streams' part of each step that holds one of the chunks.
        """
        compute_s = self.costs.prefill_s(start, stop)
        num_steps: float = math.ceil((stop - start) / max(self.chunk_size, 1))
        if self.streams_s and not self.chunk_size_is_fixed:
            num_steps = max(num_steps, compute_s / self.chunks_s)
        return compute_s + num_steps * (self.streams_s or self.costs.step_s)
