"""Log-probabilities under the model's own distribution."""

from collections.abc import Callable

from torch import Tensor

from kvrelay.engine.scheduler.batch import ScheduledRequest
from kvrelay.engine.scheduler.request import Logprob

_SCORED_AT_ONCE = 64  # Rows of a prompt. Each becomes two copies of the vocabulary.


def log_probabilities(logits: Tensor) -> Tensor:
    """A copy in float32, each of whose rows depends on its own logits alone."""
    return logits.float().log_softmax(-1)


def score(logprobs: Tensor, tokens: list[int], num_top_logprobs: int) -> list[Logprob]:
    """One for each row and its token."""
    own = logprobs[range(len(tokens)), tokens].tolist()
    if not num_top_logprobs:
        return [Logprob(logprob, [], []) for logprob in own]
    best = logprobs.topk(num_top_logprobs)
    return list(map(Logprob, own, best.indices.tolist(), best.values.tolist()))


def score_prompt(
    logits_of: Callable[[Tensor], Tensor], hidden: Tensor, entry: ScheduledRequest
) -> None:
    """Adds to the request's `prompt_scores`. Row i of `hidden` predicts token start + i + 1."""
    request, params = entry.request, entry.request.generation
    assert params is not None
    assert params.prompt_logprobs is not None
    assert entry.start <= request.num_prompt_logprobs or not request.needs_prompt_logprobs
    # Skip the tokens that were scored before a retraction, and the rows past the prompt's end.
    stop = min(entry.stop, request.num_prompt_tokens - 1)
    for first in range(request.num_prompt_logprobs, stop, _SCORED_AT_ONCE):
        end = min(first + _SCORED_AT_ONCE, stop)
        logits = logits_of(hidden[first - entry.start : end - entry.start])
        tokens = request.tokens[first + 1 : end + 1]
        request.prompt_scores += score(log_probabilities(logits), tokens, params.prompt_logprobs)
        request.num_prompt_logprobs = end
