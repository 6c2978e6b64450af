"""Log-probabilities under the model's own distribution, before any penalty or temperature."""

from collections.abc import Callable

from torch import Tensor

from kvrelay.engine.sampling.params import Logprob, SamplingState

_PROMPT_ROWS_AT_ONCE = 64  # Bounds the memory: each row takes two floats for every possible token.


def log_probabilities(logits: Tensor) -> Tensor:
    """A copy in float32, each of whose rows depends on its own logits alone."""
    return logits.float().log_softmax(-1)


def gather_logprobs(logprobs: Tensor, tokens: list[int], num_top_logprobs: int) -> list[Logprob]:
    """For each row of `logprobs`, the `Logprob` of that row's token."""
    own = logprobs[range(len(tokens)), tokens].tolist()
    if not num_top_logprobs:
        return [Logprob(logprob, [], []) for logprob in own]
    best = logprobs.topk(num_top_logprobs)
    return list(map(Logprob, own, best.indices.tolist(), best.values.tolist()))


def prompt_logprobs(
    logits_of: Callable[[Tensor], Tensor], hidden: Tensor, request: SamplingState, start: int
) -> list[Logprob]:
    """The logprobs of the prompt tokens that `hidden` predicts. Its row 0 is position `start`.

    Rows that predict an output token are skipped. They occur when a request is prefilled again.
    """
    num_top = request.params.prompt_logprobs
    assert num_top is not None
    stop = min(start + len(hidden), request.num_prompt_tokens - 1)
    found: list[Logprob] = []
    for first in range(start, stop, _PROMPT_ROWS_AT_ONCE):
        end = min(first + _PROMPT_ROWS_AT_ONCE, stop)
        logprobs = log_probabilities(logits_of(hidden[first - start : end - start]))
        found += gather_logprobs(logprobs, request.tokens[first + 1 : end + 1], num_top)
    return found
