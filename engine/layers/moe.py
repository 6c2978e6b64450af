"""A mixture of experts, with DeepSeek's routing."""

import torch
from torch import Tensor

from kvrelay.common.model.config import ExpertsConfig
from kvrelay.engine.layers.mlp import load_gated_mlp
from kvrelay.engine.weights.loader import WeightLoader


class MixtureOfExperts:
    """An `Mlp` that sends each token through the shared experts and a few of the routed ones.

    Each tensor-parallel rank holds a slice of every expert.
    """

    def __init__(self, loader: WeightLoader, config: ExpertsConfig) -> None:
        self._config = config
        count, silu = config.count, loader.kernels.silu_mul
        gate = loader.read("gate.weight", count, loader.config.hidden_size, as_float32=True)
        self._gate = loader.kernels.linear(gate, None)
        # This bias affects which experts are chosen, but not their weights.
        self._bias = loader.read("gate.e_score_correction_bias", count, as_float32=True).clone()
        self._routed = [
            load_gated_mlp(loader.at(f"experts.{i}"), config.width, silu) for i in range(count)
        ]
        shared_width = config.width * config.shared
        self._shared = load_gated_mlp(loader.at("shared_experts"), shared_width, silu)

    def __call__(self, x: Tensor, residual: Tensor | None) -> Tensor:
        chosen, weights = self._route(x)
        out = self._shared(x, residual)
        for expert in torch.bincount(chosen.flatten()).nonzero()[:, 0].tolist():
            rows, choice = torch.where(chosen == expert)
            weighted = self._routed[expert](x[rows], None) * weights[rows, choice, None]
            out.index_add_(0, rows, weighted.to(out.dtype))
        return out

    def _route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the chosen experts and their weights, each [rows][experts per token].

        The experts are divided into groups, and a token chooses only within its best groups. A
        group's score is the sum of its two best experts' scores.
        """
        config = self._config
        # In float32, torch's sigmoid may differ in its last bit with a row's place in the batch.
        scores = self._gate(x).double().sigmoid().float()
        groups = (scores + self._bias).view(len(x), config.groups, -1)
        best_groups = groups.topk(2).values.sum(-1).topk(config.groups_per_token).indices
        excluded = torch.ones_like(groups[..., 0], dtype=torch.bool).scatter_(1, best_groups, False)
        candidates = groups.masked_fill(excluded[..., None], -torch.inf).flatten(1)
        chosen = candidates.topk(config.per_token).indices
        weights = scores.gather(1, chosen).double()
        if config.normalize:
            weights /= weights.sum(-1, keepdim=True) + 1e-20
        return chosen, (weights * config.scale).float()
