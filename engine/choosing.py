"""From the last layer's rows to what requests get: tokens, and their scores."""

from collections.abc import Callable

from torch import Tensor

from kvrelay.engine.batch import Entry
from kvrelay.engine.penalties import penalize
from kvrelay.engine.sampler import sample


class Chooser:
    def __init__(self, logits: Callable[[Tensor], Tensor]) -> None:
        self._logits = logits

    def choose(self, hidden: Tensor, entries: list[Entry]) -> list[int]:
        """A token for each entry, from its row. The entry's request has every token before it."""
        generations = [e.request.generation for e in entries if e.request.generation]
        logits = penalize(self._logits(hidden), [entry.request for entry in entries])
        return sample(logits, generations, [entry.stop for entry in entries])

    def score_prompt(self, hidden: Tensor, entry: Entry) -> None:
        """`hidden` has a row for each token of the entry. Row i predicts token start + i + 1."""
