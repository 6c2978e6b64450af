"""The `Sampler` for a CPU, which works through the batch row by row."""

from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor

from kvrelay.engine.sampling.draw import sample
from kvrelay.engine.sampling.logprobs import log_probabilities, score
from kvrelay.engine.sampling.masks import forbid
from kvrelay.engine.sampling.penalties import CpuPenalties
from kvrelay.engine.scheduler.request import Logprob, Request


@dataclass(frozen=True)
class CpuTokens:
    token_ids: list[int]
    scores: dict[Request, Logprob]

    @property
    def tokens(self) -> Tensor:
        return torch.tensor(self.token_ids, dtype=torch.int32)

    def read(self) -> list[int]:
        for request, each in self.scores.items():
            request.score = each
        return self.token_ids


class CpuSampler:
    def __init__(self) -> None:
        self._penalties = CpuPenalties()

    def sample(self, logits: Tensor, requests: list[Request]) -> CpuTokens:
        generations = [request.generation for request in requests if request.generation]
        # Rows that want different `top_logprobs` stay apart, or ties would depend on the batch.
        scored = defaultdict(list)
        for row, params in enumerate(generations):
            if params.top_logprobs is not None:
                scored[params.top_logprobs].append(row)
        logprobs = {count: log_probabilities(logits[rows]) for count, rows in scored.items()}
        logits = self._penalties.apply(logits, requests)
        forbid(logits, requests)
        tokens = sample(logits, generations, [len(request.tokens) for request in requests])
        scores: dict[Request, Logprob] = {}
        for count, rows in scored.items():
            row_scores = score(logprobs[count], [tokens[row] for row in rows], count)
            scores |= {requests[row]: each for row, each in zip(rows, row_scores, strict=True)}
        return CpuTokens(tokens, scores)
