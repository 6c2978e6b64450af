"""Routed experts in plain torch, one expert after another."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from kvrelay.common.model.config import ExpertsConfig
from kvrelay.engine.kernels.base import ExpertRouting, Linear


@dataclass(frozen=True)
class TorchExperts:
    """The `Experts` of one layer, for any kind of `Linear`."""

    routing: ExpertRouting
    gate_ups: Sequence[Linear]
    downs: Sequence[Linear]

    def __call__(self, x: Tensor, logits: Tensor, residual: Tensor | None) -> Tensor:
        chosen, weights = route(self.routing, logits)
        out = torch.zeros_like(x, dtype=torch.float32) if residual is None else residual.float()
        own = self.routing.own
        for expert in sorted(set(chosen.flatten().tolist()).intersection(own)):
            rows, choice = torch.where(chosen == expert)
            gate_up = self.gate_ups[expert - own.start](x[rows])
            result = self.downs[expert - own.start](_activate(self.routing.config, gate_up))
            out.index_add_(0, rows, result * weights[rows, choice, None])
        return out.to(x.dtype)


def route(routing: ExpertRouting, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return the chosen experts and their float32 weights, each [rows][experts per token]."""
    config = routing.config
    # In float32, torch's functions may differ in their last bit with a row's place in the batch.
    if config.scoring == "softmax":
        scores, choice_scores = logits.double().softmax(-1), logits
    else:
        scores = logits.double().sigmoid()
        choice_scores = scores.float() + (0 if routing.choice_bias is None else routing.choice_bias)
        choice_scores = _within_best_groups(config, choice_scores)
    chosen = _best(choice_scores, config.per_token)
    weights = scores.gather(1, chosen)
    if config.normalize:
        weights /= weights.sum(-1, keepdim=True) + 1e-20
    if routing.expert_scales is not None:
        weights *= routing.expert_scales[chosen]
    return chosen, (weights * config.scale).float()


def _within_best_groups(config: ExpertsConfig, choice_scores: Tensor) -> Tensor:
    groups = choice_scores.view(len(choice_scores), config.groups, -1)
    best_groups = _best(groups.topk(2).values.sum(-1), config.groups_per_token)
    excluded = torch.ones_like(groups[..., 0], dtype=torch.bool).scatter_(1, best_groups, False)
    return groups.masked_fill(excluded[..., None], -torch.inf).flatten(1)


def _best(choice_scores: Tensor, count: int) -> Tensor:
    return choice_scores.argsort(dim=-1, descending=True, stable=True)[:, :count]


def _activate(config: ExpertsConfig, gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    if config.activation == "clamped_swiglu":
        gate, limit = gate.clamp(max=config.swiglu_limit), config.swiglu_limit
        return gate * (gate * config.swiglu_alpha).sigmoid() * (up.clamp(-limit, limit) + 1)
    return (F.silu(gate) if config.activation == "silu" else F.gelu(gate, approximate="tanh")) * up
