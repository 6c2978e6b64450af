"""The `echo` option of a completion, which repeats the prompt before each of its choices."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, islice

from kvrelay.router.output.delta import Delta
from kvrelay.router.output.logprobs import CompletionLogprobs
from kvrelay.router.workers.job import TokenLogprob


@dataclass(frozen=True)
class PromptEcho:
    """A prompt that the reply repeats, with its logprobs if the request asks for them."""

    text: str
    token_ids: Sequence[int]
    find_offsets: Callable[[], list[int]]  # Computes where each token begins in the text.
    logprobs_format: CompletionLogprobs | None

    def delta(self, prompt_logprobs: Iterable[TokenLogprob]) -> Delta:
        """The echo as a delta. This takes long for a long prompt, so call it in a thread."""
        if not self.logprobs_format:
            return Delta(self.text)
        # The first token has no logprob, because nothing comes before it.
        logprobs = islice(chain([None], prompt_logprobs), len(self.token_ids))
        tokens = zip(self.token_ids, logprobs, self.find_offsets(), strict=True)
        return Delta(self.text, logprobs=[self.logprobs_format.entry(*each) for each in tokens])
