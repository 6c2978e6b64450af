"""DeepSeek's mixture of experts. Under TP each rank has a part of every expert."""

import torch
from torch import Tensor

from kvrelay.common.model.config import ExpertsConfig
from kvrelay.engine.weights.loader import WeightLoader


class MixtureOfExperts:
    def __init__(self, parts: WeightLoader, config: ExpertsConfig) -> None:
        self._config = config
        gate = parts.read("gate.weight", config.count, parts.config.hidden_size, exact=True)
        self._gate = parts.kernels.linear(gate, None)
        self._bias = parts.read("gate.e_score_correction_bias", config.count, exact=True).clone()
        self._routed = [parts.at(f"experts.{i}").mlp(config.width) for i in range(config.count)]
        self._shared = parts.at("shared_experts").mlp(config.width * config.shared)

    def __call__(self, x: Tensor, residual: Tensor | None) -> Tensor:
        chosen, weights = self._route(x)
        out = self._shared(x, residual)
        for expert in torch.bincount(chosen.flatten()).nonzero()[:, 0].tolist():
            rows, choice = torch.where(chosen == expert)
            weighted = self._routed[expert](x[rows], None) * weights[rows, choice, None]
            out.index_add_(0, rows, weighted.to(out.dtype))
        return out

    def _route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's experts, from its best groups only, and their weights."""
        config = self._config
        # A float32 sigmoid may differ in its last bit with a row's place in the batch.
        scores = self._gate(x).double().sigmoid().float()
        groups = (scores + self._bias).view(len(x), config.groups, -1)
        best = groups.topk(2).values.sum(-1).topk(config.groups_per_token).indices
        shut = torch.ones_like(groups[..., 0], dtype=torch.bool).scatter_(1, best, False)
        chosen = groups.masked_fill(shut[..., None], -torch.inf).flatten(1).topk(config.per_token)
        weights = scores.gather(1, chosen.indices).double()
        if config.normalize:
            weights /= weights.sum(-1, keepdim=True) + 1e-20
        return chosen.indices, (weights * config.scale).float()
