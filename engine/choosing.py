"""From the last layer's rows to what requests get: tokens, and their scores."""

from collections import defaultdict
from collections.abc import Callable

from torch import Tensor

from kvrelay.engine.batch import Entry
from kvrelay.engine.masks import forbid
from kvrelay.engine.penalties import Penalties
from kvrelay.engine.sampler import sample
from kvrelay.engine.scores import log_probabilities, score

_SCORED_AT_ONCE = 64  # Rows of a prompt. Each becomes two copies of the vocabulary.


class Chooser:
    def __init__(self, logits: Callable[[Tensor], Tensor]) -> None:
        self._logits = logits
        self._penalties = Penalties()

    def choose(self, hidden: Tensor, entries: list[Entry]) -> list[int]:
        """A token for each entry, from its row. The entry's request has every token before it.

        Sets the `score` of the requests that want one.
        """
        requests = [entry.request for entry in entries]
        generations = [request.generation for request in requests if request.generation]
        logits = self._logits(hidden)
        # Rows that want different numbers of rivals stay apart, or ties would depend on the batch.
        scored = defaultdict(list)
        for row, how in enumerate(generations):
            if how.top_logprobs is not None:
                scored[how.top_logprobs].append(row)
        logprobs = {rivals: log_probabilities(logits[rows]) for rivals, rows in scored.items()}
        logits = self._penalties.apply(logits, requests)
        forbid(logits, requests)
        tokens = sample(logits, generations, [entry.stop for entry in entries])
        for rivals, rows in scored.items():
            scores = score(logprobs[rivals], [tokens[row] for row in rows], rivals)
            for row, each in zip(rows, scores, strict=True):
                requests[row].score = each
        return tokens

    def score_prompt(self, hidden: Tensor, entry: Entry) -> None:
        """`hidden` has a row for each token of the entry. Row i predicts token start + i + 1."""
        request, how = entry.request, entry.request.generation
        assert how is not None
        assert how.prompt_logprobs is not None
        assert entry.start <= request.num_scored or not request.scores_prompt
        # A retracted request comes by its scored tokens again, and outputs may follow the prompt.
        stop = min(entry.stop, request.num_prompt_tokens - 1)
        for first in range(request.num_scored, stop, _SCORED_AT_ONCE):
            end = min(first + _SCORED_AT_ONCE, stop)
            logits = self._logits(hidden[first - entry.start : end - entry.start])
            tokens = request.tokens[first + 1 : end + 1]
            request.prompt_scores += score(log_probabilities(logits), tokens, how.prompt_logprobs)
            request.num_scored = end
