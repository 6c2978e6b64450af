"""What a runner needs from a sampler."""

from typing import Protocol

from torch import Tensor

from kvrelay.engine.scheduler.request import Request


class SampledTokens(Protocol):
    """One step's tokens. On a GPU, the kernels that choose them may only be queued."""

    @property
    def tokens(self) -> Tensor:
        """int32 [rows], on the device. `NO_TOKEN` for a NaN or an infinite best logit."""

    def read(self) -> list[int]:
        """The tokens. Also sets the `score` of the requests that want log-probabilities.

        The caller must first wait for the device's work that was queued when `sample` returned.
        """


class Sampler(Protocol):
    def sample(self, logits: Tensor, requests: list[Request]) -> SampledTokens:
        """Chooses each request's next token from its row of `logits`, which it may overwrite.

        Each request must hold every token before the one to choose.
        """
