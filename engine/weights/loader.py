"""The pieces that layers are made of, read from a checkpoint and cut to a rank's share."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from kvrelay.common.model.config import ModelConfig
from kvrelay.common.model.registry import GEMMA
from kvrelay.common.model.sharding import ShardSpec
from kvrelay.engine.kernels.base import Kernels, Linear
from kvrelay.engine.quantization.base import LinearMethod
from kvrelay.engine.weights.checkpoint import Checkpoint

# From the input and the residual to this rank's term of their sum. One rank has the residual.
Mlp = Callable[[Tensor, Tensor | None], Tensor]


@dataclass(frozen=True)
class WeightLoader:
    config: ModelConfig
    shard: ShardSpec
    checkpoint: Checkpoint
    kernels: Kernels
    linear_method: LinearMethod  # For the layers' projections.
    prefix: str = "model"

    def at(self, name: object) -> "WeightLoader":
        return replace(self, prefix=f"{self.prefix}.{name}")

    def read(
        self, name: str, *shape: int, rows: range | None = None, exact: bool = False
    ) -> Tensor:
        part = () if rows in (None, range(shape[0])) else (_slice(rows),)
        return self.checkpoint.read(f"{self.prefix}.{name}", *shape, part=part, exact=exact)

    def norm(self, name: str, width: int, eps: float | None = None) -> Callable[[Tensor], Tensor]:
        weight = self.norm_weight(name, width)
        return partial(self.kernels.rms_norm, weight=weight, eps=eps or self.config.norm_eps)

    def norm_weight(self, name: str, width: int) -> Tensor:
        weight = self.read(f"{name}.weight", width).to(torch.float32, copy=True)
        return weight + 1 if self.config.family == GEMMA else weight

    def fan_out(self, inputs: int, outputs: dict[str, tuple[int, range | None]]) -> Linear:
        """Projections of one input, fused: each with its size, and this rank's part if not all."""
        weights = [
            self.read(f"{n}.weight", size, inputs, rows=r) for n, (size, r) in outputs.items()
        ]
        bias = None
        if any(self.has_bias(name) for name in outputs):
            bias = torch.cat([self.read(f"{n}.bias", s, rows=r) for n, (s, r) in outputs.items()])
        return self.linear_method.linear(torch.cat(weights), bias)

    def fan_in(self, name: str, inputs: int, own: range) -> Linear:
        """A projection back to the hidden size, from this rank's part of its inputs."""
        hidden = self.config.hidden_size

        def read(columns: range) -> Tensor:
            part = slice(None), _slice(columns)
            return self.checkpoint.read(f"{self.prefix}.{name}.weight", hidden, inputs, part=part)

        adds_bias = self.has_bias(name) and self.shard.tp_rank == 0
        bias = self.read(f"{name}.bias", hidden) if adds_bias else None
        return self.linear_method.input_shard(read, inputs, own, bias)

    def mlp(self, width: int) -> Mlp:
        own = width, self.shard.of(width)
        gate_up = self.fan_out(self.config.hidden_size, {"gate_proj": own, "up_proj": own})
        return self._gated(gate_up, self.fan_in("down_proj", *own))

    def fused_mlp(self, width: int) -> Mlp:
        """Granite's, which keeps the gates and the ups in one tensor."""
        own, shape = self.shard.of(width), (2 * width, self.config.hidden_size)
        halves = own, range(width + own.start, width + own.stop)
        weight = torch.cat([self.read("input_linear.weight", *shape, rows=rows) for rows in halves])
        down = self.fan_in("output_linear", width, own)
        return self._gated(self.linear_method.linear(weight, None), down)

    def has_bias(self, name: str) -> bool:
        return f"{self.prefix}.{name}.bias" in self.checkpoint

    def _gated(self, gate_up: Linear, down: Linear) -> Mlp:
        gated = self.kernels.gelu_mul if self.config.family == GEMMA else self.kernels.silu_mul
        return lambda x, residual: down(gated(gate_up(x)), residual)


def head_columns(heads: range, width: int) -> range:
    return range(heads.start * width, heads.stop * width)


def _slice(part: range | None) -> slice:
    return slice(None) if part is None else slice(part.start, part.stop)
