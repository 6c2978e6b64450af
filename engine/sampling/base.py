"""The contract between a model runner and a sampler."""

from typing import Protocol

from torch import Tensor

from kvrelay.engine.sampling.params import Logprob, SamplingState


class SampledTokens(Protocol):
    """One step's tokens. On a GPU, the kernels that choose them may only be queued."""

    @property
    def tokens(self) -> Tensor:
        """int32 [rows], on the device. `NO_TOKEN` if a row's best logit is NaN or infinite."""

    def read(self) -> tuple[list[int], dict[int, Logprob]]:
        """Returns each row's token, and the logprobs, keyed by row, of requests that want them.

        The caller must first wait for the device's work that was queued when `sample` returned.
        """


class Sampler(Protocol):
    """Chooses the next token of each request in a step. It changes none of the requests."""

    def sample(self, logits: Tensor, requests: list[SamplingState]) -> SampledTokens:
        """`logits` has a row for each request, and may be overwritten.

        Each request's `tokens` must be complete up to the position that is being sampled.
        """
