"""Routed experts on CUDA: launches `expert_kernels.py`.

A *choice* is one token and one of the experts that the token chose. The host never learns the
routing. Every shape and grid depends only on the number of tokens, so a CUDA graph can hold a call.
"""

from collections.abc import Sequence

import torch
import triton
from torch import Tensor

from kvrelay.engine.kernels.base import ExpertRouting, Linear
from kvrelay.engine.kernels.triton import expert_kernels
from kvrelay.engine.kernels.triton.expert_matmul import (
    ExpertMatmul,
    ExpertTile,
    GroupedChoices,
    expert_tiles,
)
from kvrelay.engine.kernels.triton.launching import kernel_operand

# The least BLOCK_CHOICES of `route`. With fewer elements than a warp has threads, several threads
# would share one result of `tl.atomic_add`.
_WIDEST_WARP = 64
_ACTIVATED_CHOICES = 8  # The choices that one program of `activate_choices` takes.
_COLUMNS = 256  # The columns that one program of `activate_choices` or `sum_choices` takes.


class TritonExperts:
    """The `Experts` of one layer. A call takes six launches, whatever the number of experts."""

    def __init__(
        self,
        routing: ExpertRouting,
        gate_ups: Sequence[Linear],
        downs: Sequence[Linear],
        dtype: torch.dtype,
    ) -> None:
        self._routing, self._dtype, self._tiles = routing, dtype, expert_tiles(dtype)
        self._gate_up = ExpertMatmul(gate_ups, 2 * routing.width)
        self._down = ExpertMatmul(downs, routing.hidden_size)
        if self._down.device.type == "cuda":
            self.compile_variants()

    def __call__(self, x: Tensor, logits: Tensor, residual: Tensor | None) -> Tensor:
        config = self._routing.config
        mean_rows = len(x) * config.per_token / config.count
        # Routing is uneven, so a tile should hold twice the rows that an expert gets on average.
        tile = next((tile for tile in self._tiles if 2 * mean_rows <= tile.rows), self._tiles[-1])
        return self._run(x, logits, residual, tile)

    def compile_variants(self) -> None:
        """Run each tile once, so that Triton compiles nothing while the model serves."""
        x = torch.zeros(1, self._routing.hidden_size, device=self._down.device)
        for tile in self._tiles:
            self._run(x, x.new_zeros(1, self._routing.config.count), None, tile)

    def _run(self, x: Tensor, logits: Tensor, residual: Tensor | None, tile: ExpertTile) -> Tensor:
        x = kernel_operand(x, self._dtype)
        grouped, is_own, weights = self._route(kernel_operand(logits, torch.float32))
        activated = self._activate(self._gate_up(x, grouped, tile), is_own)
        results, out = self._down(activated, grouped, tile), torch.empty_like(x)
        # `out` is a dummy pointer for a missing residual, to avoid compiling another variant.
        expert_kernels.sum_choices[len(x), triton.cdiv(x.shape[1], _COLUMNS)](
            *(results, is_own, weights),
            out if residual is None else kernel_operand(residual, self._dtype),
            *(out, int(residual is not None), grouped.per_token, x.shape[1]),
            *(triton.next_power_of_2(grouped.per_token), _COLUMNS),
        )
        return out

    def _route(self, logits: Tensor) -> tuple[GroupedChoices, Tensor, Tensor]:
        """Choose each token's experts.

        Return the choices grouped by expert, a flag for each choice that says whether this rank
        holds its expert, and each choice's routing weight.
        """
        routing, config, num_rows = self._routing, self._routing.config, len(logits)
        weights = logits.new_empty(num_rows * config.per_token)
        is_own = torch.empty_like(weights, dtype=torch.int32)
        counts = is_own.new_zeros(len(routing.own))
        choices = is_own.new_empty(len(routing.own), num_rows)
        is_sigmoid = config.scoring == "sigmoid"
        groups = config.groups if is_sigmoid else 1
        expert_kernels.route[(num_rows,)](
            *(logits, routing.choice_bias, routing.expert_scales, is_own, weights, counts, choices),
            *(float(config.scale), config.count, routing.own.start, len(routing.own)),
            *(config.per_token, is_sigmoid, config.normalize, groups, config.groups_per_token),
            *map(triton.next_power_of_2, (groups, config.count // groups)),
            max(triton.next_power_of_2(config.per_token), _WIDEST_WARP),
            num_warps=1,
        )
        return GroupedChoices(counts, choices, config.per_token), is_own, weights

    def _activate(self, gate_up: Tensor, is_own: Tensor) -> Tensor:
        config, width = self._routing.config, self._routing.width
        out = gate_up.new_empty(len(gate_up), width)
        grid = triton.cdiv(len(out), _ACTIVATED_CHOICES), triton.cdiv(width, _COLUMNS)
        expert_kernels.activate_choices[grid](
            *(gate_up, is_own, out, len(out)),
            *(float(config.swiglu_alpha), float(config.swiglu_limit), config.activation),
            *(width, _ACTIVATED_CHOICES, _COLUMNS),
        )
        return out
