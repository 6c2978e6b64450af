"""Log-probabilities under the model's own distribution."""

from torch import Tensor

from kvrelay.engine.request import Score


def log_probabilities(logits: Tensor) -> Tensor:
    """A copy in float32, each of whose rows depends on its own logits alone."""
    return logits.float().log_softmax(-1)


def score(logprobs: Tensor, tokens: list[int], num_rivals: int) -> list[Score]:
    """One for each row and its token."""
    own = logprobs[range(len(tokens)), tokens].tolist()
    if not num_rivals:
        return [Score(logprob, [], []) for logprob in own]
    best = logprobs.topk(num_rivals)
    return list(map(Score, own, best.indices.tolist(), best.values.tolist()))
