"""How long a worker's steps take, as a formula.

A *step* is one run of the model on one batch. It computes one token of each *stream*, which is a
request that is generating, and some *chunks* of prompts. Each worker fits these costs to its own
steps (see engine/scheduler/policy/), and reports them to its routers.
"""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class StepCosts:
    """Five unit costs in seconds, which predict a step's time. A cost is 0 until it is measured."""

    step_s: float = 0.0  # For each step, whatever it computes: mostly the reading of the weights.
    stream_s: float = 0.0  # For each stream.
    context_token_s: float = 0.0  # For each token of KV that the streams read.
    prefill_token_s: float = 0.0  # For each prompt token that is computed.
    attention_s: float = 0.0  # For each pair of a computed prompt token and an earlier token.

    @property
    def has_prefill(self) -> bool:
        """Whether the worker has measured what prompts cost."""
        return bool(self.prefill_token_s or self.attention_s)

    def times(self, factor: float) -> "StepCosts":
        """The costs on a machine that is `factor` times as slow."""
        return StepCosts(*[cost_s * factor for cost_s in vars(self).values()])

    def decode_step_s(self, num_streams: float, context_tokens: float) -> float:
        """The time of a step without chunks. `context_tokens` is summed over the streams."""
        return self.step_s + self.stream_s * num_streams + self.context_token_s * context_tokens

    def prefill_s(self, start: int, stop: int) -> float:
        """The time that a prompt's tokens from position `start` up to `stop` add to steps."""
        return self.prefill_token_s * (stop - start) + self.attention_s * num_pairs(start, stop)

    def prefill_tokens_within(self, start: int, time_s: float) -> float:
        """The inverse of `prefill_s`: how many tokens from position `start` add `time_s`."""
        # `prefill_s` is quadratic in the tokens. This form of its root allows `attention_s` == 0.
        first_token_s = self.prefill_token_s + self.attention_s * start
        root = math.sqrt(first_token_s**2 + 2 * self.attention_s * max(time_s, 0))
        return 2 * max(time_s, 0) / (first_token_s + root) if first_token_s + root else math.inf


def num_pairs(start: int, stop: int) -> float:
    """The pairs of tokens that attention scores for a chunk from position `start` up to `stop`."""
    return (stop**2 - start**2) / 2
