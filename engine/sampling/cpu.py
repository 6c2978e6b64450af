"""The `Sampler` for a CPU."""

from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor

from kvrelay.engine.sampling.draw import Draw, sample
from kvrelay.engine.sampling.logprobs import gather_logprobs, log_probabilities
from kvrelay.engine.sampling.masks import apply_masks
from kvrelay.engine.sampling.params import Logprob, SamplingState
from kvrelay.engine.sampling.penalties import CpuPenalties


@dataclass(frozen=True)
class CpuTokens:
    """`SampledTokens` that are ready as soon as `sample` returns."""

    token_ids: list[int]
    logprobs: dict[int, Logprob]

    @property
    def tokens(self) -> Tensor:
        return torch.tensor(self.token_ids, dtype=torch.int32)

    def read(self) -> tuple[list[int], dict[int, Logprob]]:
        return self.token_ids, self.logprobs


class CpuSampler:
    """Samples a batch with `draw`. Logprobs are taken before penalties and masks apply."""

    def __init__(self, draw: Draw = sample) -> None:
        self._draw = draw
        self._penalties = CpuPenalties()

    def sample(self, logits: Tensor, requests: list[SamplingState]) -> CpuTokens:
        all_params = [request.params for request in requests]
        # Rows are grouped by `top_logprobs`. With one top-k for all of them, the order of tied
        # tokens would depend on the rest of the batch.
        rows_by_count = defaultdict(list)
        for row, params in enumerate(all_params):
            if params.top_logprobs is not None:
                rows_by_count[params.top_logprobs].append(row)
        unpenalized = {n: log_probabilities(logits[rows]) for n, rows in rows_by_count.items()}
        logits = self._penalties.apply(logits, requests)
        apply_masks(logits, requests)
        tokens = self._draw(logits, all_params, [len(request.tokens) for request in requests])
        logprobs: dict[int, Logprob] = {}
        for count, rows in rows_by_count.items():
            found = gather_logprobs(unpenalized[count], [tokens[row] for row in rows], count)
            logprobs.update(zip(rows, found, strict=True))
        return CpuTokens(tokens, logprobs)
