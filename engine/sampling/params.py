"""What a request asks of sampling, and what it gets back. This module does not import torch."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

NO_TOKEN = -1  # Sampled in place of a token when the logits hold NaN or infinity.


@dataclass(frozen=True)
class SamplingParams:
    """How a request's tokens are chosen, and when its output ends."""

    max_new_tokens: int
    temperature: float = 0.0
    top_k: int = 0  # 0 keeps every token.
    top_p: float = 1.0
    seed: int = 0
    # Which of an API request's `n` outputs this is. Each draws different random numbers.
    choice_index: int = 0
    stop_token_ids: frozenset[int] = frozenset()
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    min_p: float = 0.0
    min_tokens: int = 0  # No stop token is chosen until the output has this many tokens.
    logit_bias: tuple[tuple[int, float], ...] = ()  # Pairs of a token and what its logit gains.
    # If set, each output token gets a `Logprob` that lists this many of the likeliest tokens.
    top_logprobs: int | None = None
    prompt_logprobs: int | None = None  # The same for each prompt token but the first.


class GrammarMask(Protocol):
    """What a grammar allows as the next token of one output.

    A sampler only reads the mask. The runner advances it over the draft tokens that it accepts.
    """

    @property
    def allowed(self) -> NDArray[np.bool_]:
        """For each token of the vocabulary, whether the token may come next."""

    @property
    def accepts(self) -> bool:
        """Whether the output may end here."""

    @property
    def has_ended(self) -> bool:
        """Whether no token can follow, because the grammar is complete or has failed."""

    @property
    def is_slow(self) -> bool:
        """Whether a recent mask took long to compute."""

    def advance(self, tokens: list[int]) -> None:
        """Reads new output tokens, and computes the mask for the token after them."""


@dataclass(eq=False, repr=False, slots=True, weakref_slot=True)
class SamplingState:
    """A running request as a sampler sees it.

    The runner passes the same object at each step, so a sampler may key its own state by it.
    """

    # The request's index among the running requests. It is less than the sampler's `num_slots`, and
    # unique within a step.
    slot: int
    tokens: list[int]  # The prompt, then the outputs so far.
    num_prompt_tokens: int
    params: SamplingParams
    grammar_mask: GrammarMask | None = None


class Logprob(NamedTuple):
    """A token's log-probability, and the likeliest tokens at its position with theirs."""

    logprob: float
    top_ids: list[int]  # Likeliest first.
    top_logprobs: list[float]
